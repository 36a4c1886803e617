"""Receivers hear of each end of a run and each decision, after the commit."""

from contextlib import suppress

import pytest

import durable_agent
from durable_agent import InvalidValue, Review, SendTask, StepTask, WorkflowTask, db, signals
from durable_agent.celery import canvas
from durable_agent.models import Notice, Run
from durable_agent.runs import starting
from durable_agent.sweeper import sweeps
from tests.conftest import on_postgresql, on_sqlite
from tests.site import app
from tests.site.tasks import gather, main_job
from tests.support.provider import Crash
from tests.support.world import advance, approved, drain, pending, started

pytestmark = pytest.mark.usefixtures("database")


@pytest.fixture
def listen(request):
    """Connects a receiver, and gives a function that sweeps and returns what it has heard since."""

    def connect(signal, describe):
        def receiver(**arguments):
            heard.append(describe(**arguments))

        def news():
            sweeps.sweep()
            return [heard.pop(0) for _ in list(heard)]

        heard = news.so_far = []
        signal.connect(receiver, sender=Run, weak=False)
        request.addfinalizer(lambda: signal.disconnect(receiver, sender=Run))
        return news

    return connect


@pytest.fixture
def ended(listen):
    return listen(signals.run_ended, lambda run, state, **_: (run, state))


@pytest.fixture
def decided(listen):
    return listen(
        signals.person_decided,
        lambda decision, approval, **_: (decision.action, decision.username, approval),
    )


def test_an_end_and_a_decision_are_each_told_once(ended, decided, reviewer):
    approval = pending(run := started(main_job()))
    assert ended() == decided() == []
    approved(run, reviewer)
    durable_agent.approve(approval, user=reviewer, digest=approval.digest)
    assert ended.so_far == []
    assert (ended(), decided()) == ([(run, "completed")], [("approve", "reviewer", approval)])
    advance(400)
    assert (ended(), decided(), Notice.objects.count()) == ([], [], 0)


@on_postgresql
def test_each_way_to_end_is_told(ended, task, reviewer, provider):
    def flaky() -> None:
        provider.call("flaky")

    def parent() -> None:
        durable_agent.parallel([main_job()])

    provider.after("flaky", InvalidValue())
    failed = started(task(StepTask, flaky, retries=durable_agent.Backoff(attempts=1)).s())
    durable_agent.resume(failed)
    drain()
    assert ended() == [(failed, "failed"), (failed, "completed")]

    durable_agent.reject(pending(rejected := started(main_job())), user=reviewer, note="No.")
    drain()
    assert ended() == [(rejected, "rejected")]

    durable_agent.cancel(top := started(task(WorkflowTask, parent).s()))
    assert set(ended()) == {(top, "cancelled"), (Run.objects.get(parent=top), "cancelled")}

    overdue = started(main_job(), deadline=60)
    advance(61)
    assert ended() == [(overdue, "cancelled")]

    for _ in range(2):
        starting.adopt(
            canvas.from_call(gather, ["a"], {}, {}), "a message", InvalidValue("Garbled.")
        )
    assert ended() == [(Run.objects.get(key="a message"), "failed")]


@on_sqlite
def test_each_kind_of_decision_is_told(decided, task, reviewer, in_doubt):
    def pay(cents: int) -> None: ...

    first = pending(started(task(SendTask, pay, review=Review(quorum=2, editable=["cents"])).s(1)))
    second = durable_agent.approve(first, user=reviewer, digest=first.digest, edits={"cents": 2})
    durable_agent.reject(second, user=reviewer, note="No.")
    operation = in_doubt().operations.get(state="unknown")
    durable_agent.resolve(operation, attempt=1, user=reviewer, note="Gone.", abandon=True)
    assert {(action, approval) for action, _, approval in decided()} >= {
        ("edit", first),
        ("approve", second),
        ("reject", second),
        ("abandon", None),
    }


@on_sqlite
def test_what_is_rolled_back_is_not_told(ended, decided, reviewer):
    approval = pending(run := started(main_job()))
    with suppress(KeyError), db.transaction():
        durable_agent.approve(approval, user=reviewer, digest=approval.digest)
        durable_agent.cancel(run)
        raise KeyError
    assert ended() == decided() == []


@on_sqlite
def test_with_no_receiver_nothing_is_written(reviewer):
    assert approved(started(main_job()), reviewer).state == "completed"
    assert not Notice.objects.exists()


@on_sqlite
def test_a_death_in_a_receiver_loses_nothing(listen, provider):
    provider.after("told", Crash())
    listen(signals.run_ended, lambda **_: provider.call("told"))
    started(gather.s("a"))
    with pytest.raises(Crash):
        sweeps.sweep()
    advance(301)
    advance(301)
    assert provider.count("told") == 2


@on_sqlite
def test_eager_mode_tells_at_once_and_outside_any_step(listen, task, monkeypatch):
    def parent() -> None:
        durable_agent.parallel([gather.s("a")])

    def start_another(run, **_):
        return run.parent_id and durable_agent.start(gather.s("b")).origin_id

    ended = listen(signals.run_ended, start_another)
    monkeypatch.setitem(app.conf.changes, "task_always_eager", True)
    task(WorkflowTask, parent).delay()
    assert ended.so_far == [None] * 3


@pytest.mark.parametrize("database", [pytest.param("default", marks=pytest.mark.django_db)])
def test_the_test_kit_tells_as_it_drains(ended, decided, durable, reviewer):
    run = durable_agent.start(main_job())
    durable.approve(run, reviewer)
    assert (ended.so_far, len(decided.so_far)) == ([(run, "completed")], 1)
