"""Finding a task, and the types of its arguments and result, by its name."""

import os
from functools import cache
from typing import Any

from celery import Celery, Task
from celery.app import app_or_default

from durable_agent.codec import Tree, Types
from durable_agent.rules.plan import GROUP, Plan
from durable_agent.text import short_name

_SKIP_CHECKS = "CELERY_SKIP_CHECKS"


def find_task(name: str) -> Task | None:
    """The task of this name, or None if this deploy has none.

    Unlike a worker, a web process or a command has not imported the task modules, so they are
    imported at the first miss.
    """
    app = app_or_default()
    if (task := app.tasks.get(name)) is not None:
        return task
    _import_task_modules(app)
    return app.tasks.get(name)


def names_like(name: str) -> list[str]:
    """The tasks that have the same short name."""
    _import_task_modules(app := app_or_default())
    return [one for one in app.tasks if short_name(one) == short_name(name)]


def all_tasks() -> list[Task]:
    _import_task_modules(app := app_or_default())
    return list(app.tasks.values())


def types_of(name: str) -> Types:
    """Plain tasks, and tasks that this process does not know, take and give plain data."""
    spec: Any = getattr(find_task(name), "step_spec", None)
    return spec.types if spec else _untyped(name)


def typed_result(plan: Plan, result: Tree) -> Any:
    """The stored result of a plan, as the types that its last task declares."""
    last = plan.nodes[-1]
    if last.task != GROUP:
        return types_of(last.task).result(result)
    return [typed_result(branch, one) for branch, one in zip(last.branches, result, strict=True)]


@cache
def _import_task_modules(app: Celery) -> None:
    """Import them without the system checks, which in Django 6.1 connect to every database."""
    before = os.environ.get(_SKIP_CHECKS)
    os.environ[_SKIP_CHECKS] = "1"
    try:
        app.loader.import_default_modules()
    finally:
        if not before:
            os.environ.pop(_SKIP_CHECKS, None)


@cache
def _untyped(name: str) -> Types:
    return Types(name)
