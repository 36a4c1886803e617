"""Workers die by SIGKILL at the worst moments."""

import pytest

from durable_agent import cancel, resolve, resume, start
from durable_agent.models import Operation
from durable_agent.reports import verification
from tests.site.models import Note
from tests.workers.harness.stacks import MARIADB, RABBITMQ, SERVERLESS, USUAL, runs_on
from tests.workers.harness.waiting import reaches
from tests.workers.tasks import add_one, die, draft, gather, plain, polish, send, write_note

pytestmark = pytest.mark.slow


@runs_on(USUAL, RABBITMQ, MARIADB, SERVERLESS)
def test_a_send_applied_but_not_recorded_blocks_the_run_and_is_not_repeated(
    site, provider, reviewer
):
    run = start(gather.s("Hello") | send.s() | polish.s())

    site.kill_during("send")

    reaches(run, "blocked", "unknown_outcome")
    operation = run.operations.get()
    assert (operation.state, operation.verdict) == ("unknown", "uncertain")
    assert provider.counts() == {"gather": 1, "send": 1}

    resolve(operation, attempt=1, user=reviewer, note="Seen.", happened="m-1", result="m-1")

    assert reaches(run, "completed").result == "m-1!"
    assert provider.counts() == {"gather": 1, "send": 1, "polish": 1}
    assert verification.problems(run) == []


@runs_on(USUAL, MARIADB, SERVERLESS)
def test_a_crash_in_the_step_after_a_paid_call_does_not_pay_again(site, provider):
    run = start(gather.s("Hello") | draft.s() | polish.s())

    site.kill_during("polish")

    assert reaches(run, "completed").result == "Draft 1 for Hello!"
    assert provider.counts() == {"gather": 1, "draft": 1, "polish": 2}
    assert run.operations.get().verdict == "healthy"


@runs_on(USUAL, SERVERLESS)
def test_an_atomic_step_killed_after_its_write_writes_once(site, provider):
    run = start(write_note.s("Hello"))

    site.kill_during("write_note")

    assert reaches(run, "completed").result == "Hello"
    assert provider.counts() == {"write_note": 2}
    assert [note.text for note in Note.objects.all()] == ["Hello"]


@runs_on(USUAL)
def test_a_crash_inside_a_plain_task_blocks_the_run_until_it_is_resumed(site, provider):
    run = start(add_one.s(1) | plain.s() | add_one.s())

    site.kill_during("plain")

    reaches(run, "blocked", "interrupted")
    assert provider.counts() == {"add_one": 1, "plain": 1}

    resume(run)

    assert reaches(run, "completed").result == 21
    assert provider.counts() == {"add_one": 2, "plain": 2}


@runs_on(USUAL)
def test_a_step_that_always_kills_its_process_blocks_its_run_and_no_other(site, provider):
    site.worker()
    poisoned = start(gather.s("Hello") | die.si())
    others = [start(add_one.s(number)) for number in range(5)]

    reaches(poisoned, "blocked", "crash_loop")
    others.append(start(add_one.s(5)))

    assert [reaches(run, "completed").result for run in others] == [1, 2, 3, 4, 5, 6]
    assert provider.counts() == {"gather": 1, "die": 3, "add_one": 6}


@runs_on(USUAL, SERVERLESS)
def test_a_send_in_flight_stays_listed_as_unknown_after_a_cancel_and_a_kill(site, provider):
    sending = provider.hold("send")
    worker = site.worker()
    run = start(send.s("Hello") | polish.s())
    sending.reached()

    cancel(run)
    worker.kill()

    site.worker()
    reaches(start(add_one.s(1)), "completed")
    reaches(run, "cancelled")
    listed = Operation.objects.get(state="unknown")
    assert (listed.run_id, listed.verdict) == (run.id, "uncertain")
    assert provider.counts() == {"send": 1, "add_one": 1}
