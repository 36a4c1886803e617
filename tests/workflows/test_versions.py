"""A worker takes runs of its own version of a workflow and of earlier ones, and leaves the rest."""

import json
import time

import pytest
from django.core.management import CommandError, call_command

import durable_agent
from durable_agent import Review, StepTask, WorkflowTask, current, start
from durable_agent.celery.worker import this_worker
from durable_agent.errors import Conflict
from durable_agent.runs import runner
from durable_agent.store import claims
from durable_agent.testing import clock
from tests.conftest import on_postgresql
from tests.support.provider import provider
from tests.support.world import advance, approved, drain, fresh, pending, started

pytestmark = [on_postgresql, pytest.mark.usefixtures("database")]


@pytest.fixture
def note(task):
    def note(text: str) -> str:
        provider.call("note", text)
        return text

    return task(StepTask, note)


@pytest.fixture
def deploy(task, note):
    """Gives the workflow, as a process with this version has it."""

    def deploy(version, **options):
        def job():
            note(f"code {version}")
            return current().version

        return task(WorkflowTask, job, version=version, **options)

    return deploy


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        (1, 2),
        (None, 1),
        (None, "oak"),
        (9, "10"),
        ("v9", "v10"),
        ("1.9", "1.10.0"),
        ("2026-12-31", "2027-01-05"),
    ],
)
def test_old_code_leaves_a_later_run_and_new_code_takes_both(deploy, earlier, later):
    new = start(deploy(later).s())
    old = start(deploy(earlier).s().set(countdown=3))
    drain()
    assert (fresh(new).reason, provider.count("note")) == ("unknown_task", 0)

    deploy(later)
    advance(6)

    assert (fresh(old).result, fresh(new).result) == (earlier, later)
    assert provider.received["note"] == [f"code {later}"] * 2


@pytest.mark.parametrize(("first", "second"), [("oak", "birch"), ("9876543", "1234567")])
def test_a_version_with_no_order_is_left_for_ten_minutes_at_most(
    deploy, monkeypatch, first, second
):
    monkeypatch.setattr(this_worker, "started_at", time.monotonic() - 3600)
    run = start(deploy(second).s())
    deploy(first)
    drain()
    advance(590)
    assert fresh(run).reason == "unknown_task"

    advance(11)
    assert fresh(run).result == second


def test_a_version_with_no_order_is_taken_by_a_worker_that_started_after_the_run(
    deploy, monkeypatch
):
    run = start(deploy("oak").s())
    clock.shift(5)
    deploy("birch")
    monkeypatch.setattr(this_worker, "started_at", time.monotonic())
    drain()
    assert fresh(run).result == "oak"


def test_old_code_does_not_judge_the_arguments_of_a_later_version(task, deploy):
    def job(language: str):
        return language

    run = start(task(WorkflowTask, job, version=2).s("en"))
    deploy(1)
    drain()
    assert fresh(run).reason == "unknown_task"


def test_a_child_workflow_waits_for_its_own_version(task, deploy):
    child = deploy(2)

    def parent():
        return child()

    run = start(task(WorkflowTask, parent).s())
    runner.drive(claims.claim(), lambda: False)
    deploy(1)
    drain()
    assert (fresh(run).reason, run.children.get().reason) == ("children", "unknown_task")

    deploy(2)
    advance(6)
    assert (fresh(run).result, provider.received["note"]) == (2, ["code 2"])


def test_a_chain_runs_up_to_the_workflow_and_waits_in_that_ones_queue(deploy, note):
    run = start(note.s("first") | deploy(2, queue="agents").si())
    deploy(1, queue="agents")
    drain()

    run = fresh(run)
    assert (run.reason, '"agents"' in run.route_json) == ("unknown_task", True)
    assert provider.received["note"] == ["first"]


def test_a_rollback_is_foreseen_by_check_and_shown_by_status(deploy, note, capsys):
    run = start(note.s("first") | deploy(2).si())
    deploy(1)
    with pytest.raises((CommandError, SystemExit)):
        call_command("durable", "check")
    said = " ".join(capsys.readouterr().out.split())
    assert "version 2 of test.job, and the worker that took it has version 1" in said

    drain()
    call_command("durable", "status", "--json")
    waiting = json.loads(capsys.readouterr().out)["unknown_tasks"]
    assert waiting == [{"task": "test.job", "version": "2", "runs": 1}]

    deploy(3)
    advance(6)
    assert fresh(run).result == 2


def test_old_code_neither_decides_nor_voids_a_later_versions_approval(task, reviewer):
    def job():
        return durable_agent.approval({"usd": 5}, title="Refund?", review=Review(editable=["usd"]))

    run = started(task(WorkflowTask, job, version=2).s())
    approval = pending(run)
    task(WorkflowTask, job, version=1)
    with pytest.raises(Conflict, match="started under version 2"):
        approved(run, reviewer, edits={"usd": 4})
    durable_agent.revise(run)
    drain()
    assert (fresh(run).reason, fresh(approval).state) == ("unknown_task", "held")

    task(WorkflowTask, job, version=2)
    advance(60)
    assert (fresh(run).reason, pending(run)) == ("approval", approval)
