import pytest
from celery import signals

from durable_agent import PaidTask, ProviderKey, SendTask, StepTask, current, sleep, start
from durable_agent.models import Attempt
from tests.site.models import Note
from tests.site.tasks import draft, main_job
from tests.support.world import fresh


@pytest.mark.parametrize(("at", "calls"), [("before_call", 0), ("after_call", 1)])
def test_a_paid_call_is_left_unknown(durable, provider, at, calls):
    durable.crash(draft, at=at)
    run = start(main_job())
    durable.drain()
    assert (fresh(run).reason, Attempt.objects.get().reported) == ("unknown_outcome", "")
    assert provider.count("draft") == len(durable.calls(draft)) == calls


@pytest.mark.parametrize(("atomic", "notes"), [(True, 1), (False, 2)])
def test_only_atomic_writes_roll_back(anywhere, durable, task, atomic, notes):
    def write():
        Note.objects.using(anywhere).create()

    durable.crash(step := task(StepTask, write, atomic=atomic), at="after_call")
    run = start(step.s())
    durable.drain()
    assert (fresh(run).state, Note.objects.count()) == ("completed", notes)


def test_a_dead_worker_tidies_nothing_up(durable, task, workflow):
    async def pay(): ...

    def note(**facts):
        heard.append(facts)

    paid, heard = task(PaidTask, pay), []

    @workflow
    def tidy():
        try:
            paid()
        finally:
            heard.append(Note.objects.count())

    durable.crash(paid)
    start(tidy.s())
    signals.task_postrun.connect(note)
    try:
        durable.drain()
    finally:
        signals.task_postrun.disconnect(note)
    assert (Note.objects.count(), heard) == (0, [])


def test_recovery_moves_no_other_timer(durable, task, workflow, configure):
    @workflow
    def nap():
        sleep(600)

    def send() -> str:
        keys.append(current().idempotency_key)
        return "sent"

    configure(LEASE_SECONDS=3600)
    keys, keyed = [], task(SendTask, send, review=None, provider_key=ProviderKey("bank", 86_400))
    durable.crash(keyed)
    sleeper, sender = start(nap.s()), start(keyed.s())
    durable.drain()
    assert (fresh(sleeper).reason, fresh(sender).result) == ("timer", "sent")
    assert keys == [keys[0]] * 2


def test_crashes_add_up_to_a_crash_loop(durable):
    for _ in range(3):
        durable.crash("gather", at="before_call")
    run = start(main_job())
    durable.drain()
    assert fresh(run).reason == "crash_loop"
