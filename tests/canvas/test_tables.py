"""Each row of docs/reference/celery.md has a test, and its tables lack nothing of Celery."""

import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest
from celery import Celery, Task
from celery.app import autoretry
from celery.app.amqp import AMQP
from celery.app.task import extract_exec_options
from celery.canvas import Signature, _chain, _chord, group
from celery.contrib.django.task import DjangoTask

from tests.canvas import rows
from tests.canvas.rows import CALLING, TASK
from tests.site import app

ROOT = Path(__file__).parents[2]

# Celery's plumbing: what reads or copies a signature or a task, and starts nothing.
PLUMBING = {
    *("TYPES", "register_type", "from_dict", "reprcall", "items", "flatten_links", "partial"),
    *("append_to_list_option", "extend_list_option", "unchain_tasks", "prepare_steps", "run"),
    *("id", "task", "tasks", "body", "type", "app", "options", "subtask_type", "immutable"),
    *("AsyncResult", "MaxRetriesExceededError", "OperationalError", "from_config"),
    *("on_bound", "annotate", "add_around", "start_strategy", "subtask", "add_trail"),
    *("request_stack", "push_request", "pop_request"),
    *("signature_from_request", "subtask_from_request"),
}


def documented():
    """Each name in the first column, with its table and its status."""
    found, table = set(), None
    for line in (ROOT / "docs/reference/celery.md").read_text().splitlines():
        if line.startswith("## "):
            table = line.removeprefix("## ")
        elif line.startswith("| ") and not line.startswith("| Name |"):
            names, status = (cell.strip() for cell in line.split("|")[1:3])
            names = re.sub(r"`|\(\)", "", names)
            listed = names.split(", ") if line.startswith("| `") else [names]
            found |= {(table, name, status) for name in listed}
    return found


def names_in(*tables):
    return {name for table, name, _ in documented() if table in tables or not tables}


def parameters(*functions):
    named = (p for one in functions for p in inspect.signature(one).parameters.values())
    return {p.name for p in named if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def public(*classes):
    return {name for kind in classes for name in vars(kind) if not name.startswith("_")}


def test_each_row_has_a_test_and_each_test_a_row():
    for path in ROOT.glob("tests/**/test_*.py"):
        if "tests.canvas.rows" in path.read_text():
            import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    assert documented() == rows.tested


def test_every_calling_option_has_a_row():
    senders = [Task.apply_async, Task.apply, Celery.send_task, AMQP.as_task_v2]
    options = parameters(*senders, app.amqp.send_task_message, Signature.apply_async)
    assert options - {"self", "name", "message", "callbacks", "errbacks"} <= names_in(CALLING)


def test_every_task_option_has_a_row():
    of_autoretry = re.findall(r"options\.get\(\s*['\"](\w+)", inspect.getsource(autoretry))
    settings = {
        name
        for name in public(Task)
        if not hasattr(vars(Task)[name], "__get__") and name not in PLUMBING
    }
    options = {*settings, *of_autoretry, *extract_exec_options(None), *dict(Task.from_config)}
    options |= parameters(Celery._task_from_fun) - {"self", "fun"}
    assert "retry_jitter" in options
    assert options <= names_in(TASK)


@pytest.mark.parametrize("kind", [Signature, _chain, group, _chord, Task, DjangoTask])
def test_every_method_of_a_canvas_or_a_task_has_a_row(kind):
    assert public(kind) - PLUMBING <= names_in()


def test_every_kind_of_signature_has_a_row():
    assert {name.removeprefix("x") for name in Signature.TYPES} <= names_in()
