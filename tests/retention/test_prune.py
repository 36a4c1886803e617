"""What `prune` removes, what it keeps, and what a later run with a pruned key gets."""

import pytest

import durable_agent
from durable_agent import Found, WorkflowTask
from durable_agent.celery import canvas
from durable_agent.errors import Conflict
from durable_agent.models import Run, Step
from durable_agent.retention import pruning
from durable_agent.runs import starting
from durable_agent.testing import clock
from tests.conftest import on_postgresql
from tests.retention.conftest import LARGE, traces
from tests.support.provider import provider
from tests.support.world import drain, fresh, started

pytestmark = pytest.mark.usefixtures("database")

DAY = 86_400


@pytest.fixture
def prune(manage):
    return lambda *more, age="0s": manage("prune", "--older-than", age, "--json", *more).json


def test_old_runs_go_in_batches_and_their_receipts_stay(
    busy_run, echo, files, prune, manage, monkeypatch
):
    monkeypatch.setattr(pruning, "FAMILIES", 2)
    monkeypatch.setattr(pruning, "STEPS", 3)
    sent = busy_run()
    for _ in range(3):
        started(echo.s(LARGE) | echo.s())
    clock.shift(31 * DAY)
    young, receipts = started(echo.s("young")), manage("export", "receipts").out

    assert (prune("--dry-run", age="30d")["pruned"], fresh(sent).result) == (6, LARGE)
    assert prune(age="30d") == {"dry_run": False, "pruned": 6, "tombstones": 1, "kept": {}}

    assert set(Run.objects.all()) == {sent, young}
    assert (Step.objects.get().result, files(), traces(ours_only=True)) == ("young", [], set())
    assert manage("export", "receipts").out.splitlines()[1:-1] == receipts.splitlines()[1:-1]
    assert manage("verify").code == 0
    assert prune(age="30d")["pruned"] == 0


def test_a_pruned_key_starts_and_sends_nothing(refund, echo, prune):
    imported, message = started(refund.s(1), key="row:1"), canvas.from_signature(echo.s(1))
    starting.adopt(message, "task-id")
    drain()
    assert prune()["tombstones"] == 2

    assert started(refund.s(1), key="row:1") == imported
    starting.adopt(message, "task-id")
    assert started(refund.s(1)).reason == "key_conflict"
    assert (provider.count("refund"), provider.count("echo")) == (1, 1)


def test_it_keeps_what_is_still_needed_and_says_why(task, echo, starter, refund, prune):
    def parent():
        durable_agent.parallel([echo.s(1)])
        return durable_agent.wait_for("go")

    started(task(WorkflowTask, parent).s())
    started(starter.s(1, countdown=DAY))
    started(refund.s(1)), started(refund.s(1, 99))
    durable_agent.observe(started(refund.s(2)).operations.get().pk, Found("another"))
    provider.after("refund", TimeoutError())
    durable_agent.cancel(started(refund.s(3)))
    provider.before("echo", KeyError())
    failed = started(echo.s(1))
    durable_agent.cancel(durable_agent.start(echo.s(2)))

    kept = {"started": 1, "shared": 1, "unresolved": 2, "unreported": 1}
    assert prune() == {
        "dry_run": False,
        "pruned": 0,
        "tombstones": 0,
        "kept": {**kept, "failed": 1},
    }
    assert not Run.objects.exclude(erased_at=None).exists()
    assert (prune("--failed")["pruned"], Run.objects.filter(pk=failed.pk).count()) == (1, 0)


@on_postgresql
def test_a_family_goes_only_when_its_last_child_is_old(fan_out, prune):
    child = started(fan_out.s()).children.get()
    clock.shift(2 * DAY)
    durable_agent.revise(child, input=2)
    assert prune(age="1d")["kept"] == {"unfinished": 1}
    drain()
    assert prune(age="1d")["kept"] == {"recent": 1}
    assert (prune()["pruned"], Run.objects.count()) == (2, 0)


@on_postgresql
def test_a_run_that_a_revision_replaced_stays_disowned(starter, prune):
    provider.before("echo", KeyError())
    origin = started(starter.s(1))
    replaced = Run.objects.get(state="failed")
    durable_agent.revise(origin, input=2)
    drain()
    assert prune()["pruned"] == 2
    with pytest.raises(Conflict, match="replaced"):
        durable_agent.resume(replaced)


@on_postgresql
def test_one_that_was_cut_short_is_finished_by_the_next(echo, files, prune, monkeypatch):
    started(echo.s(LARGE))
    with monkeypatch.context() as patch:
        patch.setattr(pruning, "drop_steps", lambda _: pytest.fail("killed"))
        with pytest.raises(pytest.fail.Exception):
            prune()
    assert (prune()["pruned"], Run.objects.count(), files()) == (1, 0, [])


@on_postgresql
def test_it_takes_filters_and_needs_an_age(echo, manage):
    for team in ("cards", "loans"):
        started(echo.s(1), labels={"team": team})
    for age in ([], ["--older-than", "90"], ["--older-than", "9999999999w"]):
        assert "--older-than" in manage("prune", *age).err
    assert manage("prune", "--older-than", "0s", "--label", "team=cards").words == "Pruned 1 run."
    assert Run.objects.get().labels == {"team": "loans"}
