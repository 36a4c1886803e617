"""A call whose outcome nobody knows is repeated only when a person, or its task, says so."""

import pytest
from django.core.exceptions import PermissionDenied

import durable_agent
from durable_agent import Backoff, Conflict, InvalidValue, NotSent, PaidTask, Refused, SendTask
from durable_agent.models import Operation, Step
from durable_agent.reports import verification
from tests.conftest import on_postgresql
from tests.site.tasks import Reply, main_job
from tests.support.provider import Crash, provider
from tests.support.world import advance, approved, drain, fresh, pending, started

pytestmark = [on_postgresql, pytest.mark.usefixtures("database")]


def pay() -> str:
    return f"charge-{provider.call('pay', durable_agent.current().idempotency_key)}"


@pytest.fixture
def send(task):
    return task(SendTask, pay, review=None, ref=lambda charge: charge)


@pytest.fixture
def unknown(send):
    provider.after("pay", TimeoutError())
    return started(send.s()).operations.get()


@pytest.fixture
def resolve(reviewer):
    def resolve(operation, attempt=1, **how):
        durable_agent.resolve(operation, attempt=attempt, user=reviewer, note="Checked.", **how)
        drain()
        run = fresh(operation.run)
        assert verification.problems(run) == []
        return run

    return resolve


@pytest.mark.parametrize("mishap", [Crash(), TimeoutError(), KeyError("even a plain bug")])
def test_it_blocks_and_is_never_repeated(send, mishap):
    provider.after("pay", mishap)
    run = started(send.s())
    for _ in range(3):
        advance(3600)
    operation = run.operations.get()
    assert (fresh(run).state, fresh(run).reason) == ("blocked", "unknown_outcome")
    assert (operation.state, operation.verdict) == ("unknown", "uncertain")
    assert (run.steps.get().shown_state, provider.count("pay")) == ("unknown", 1)
    with pytest.raises(Conflict, match="Resolve the operation"):
        durable_agent.resume(run)


def test_happened_completes_the_run_with_no_second_effect(unknown, resolve):
    run = resolve(unknown, happened="charge-1", result="charge-1")
    assert (run.result, provider.count("pay"), fresh(unknown).verdict) == ("charge-1", 1, "healthy")
    with pytest.raises(Conflict, match="nothing to resolve"):
        resolve(unknown, resend=True)


def test_happened_needs_a_result_that_the_next_step_can_take(resolve):
    provider.after("draft", TimeoutError())
    operation = started(main_job()).operations.get()
    with pytest.raises(InvalidValue, match="takes its result"):
        resolve(operation, happened="req-1")
    with pytest.raises(InvalidValue, match="does not fit"):
        resolve(operation, happened="req-1", result={"to": "a@example.com"})
    run = resolve(operation, happened="req-1", result=Reply(to="a@example.com", body="Found."))
    assert (pending(run).content["reply"]["body"], provider.count("draft")) == ("Found.", 1)


def test_a_resend_waits_until_the_attempt_can_no_longer_land(unknown, resolve):
    advance(110)
    with pytest.raises(Conflict, match="may still reach"):
        resolve(unknown, resend=True)
    advance(11)
    assert resolve(unknown, resend=True).state == "completed"
    assert provider.received["pay"] == [str(unknown.id)] * 2


def test_a_resend_passes_the_gate_again(unknown, resolve, configure):
    configure(SEND_ENABLED=False)
    advance(121)
    assert (resolve(unknown, resend=True).reason, provider.count("pay")) == ("sending_closed", 1)


def test_a_resolution_of_an_earlier_attempt_is_refused(unknown, resolve):
    provider.after("pay", TimeoutError())
    advance(121)
    resolve(unknown, resend=True)
    advance(121)
    with pytest.raises(Conflict, match="the last one is 2"):
        resolve(unknown, resend=True)
    assert provider.count("pay") == 2


def test_abandoning_fails_the_run_for_good(unknown, resolve):
    run = resolve(unknown, abandon=True)
    assert (run.state, run.error.name, fresh(unknown).verdict) == ("failed", "Refused", "uncertain")
    with pytest.raises(Conflict, match="was abandoned"):
        durable_agent.resume(run)


def test_resolving_needs_its_permission_a_note_and_one_way(unknown, staff, reviewer):
    decider = staff("decider", "decide_approval")
    with pytest.raises(PermissionDenied):
        durable_agent.resolve(unknown, attempt=1, user=decider, note="x", abandon=True)
    for wrong in [{"note": "", "abandon": True}, {"abandon": True, "resend": True}, {}]:
        with pytest.raises(InvalidValue):
            durable_agent.resolve(unknown, attempt=1, user=reviewer, **{"note": "x", **wrong})
    assert fresh(unknown).state == "unknown"


@pytest.mark.parametrize(("timeout", "away"), [(5, 6), (600, 31)], ids=["deadline", "lease"])
def test_the_workers_own_late_result_settles_it(task, timeout, away):
    def freeze():
        advance(away)
        provider.call("meanwhile", (Operation.objects.get().state, Step.objects.get().run.state))

    provider.after("pay", freeze)
    run = started(task(SendTask, pay, review=None, timeout=timeout).s())
    assert provider.received["meanwhile"] == [("unknown", "blocked")]
    assert (run.result, provider.count("pay"), verification.problems(run)) == ("charge-1", 1, [])


@pytest.mark.parametrize(("proof", "state"), [(NotSent(), "completed"), (Refused(), "failed")])
def test_a_late_proof_that_nothing_left_settles_it_too(send, proof, state):
    def freeze():
        advance(61)
        raise proof

    provider.before("pay", freeze)
    assert started(send.s()).state == state


def test_a_late_result_after_a_resend_was_ordered_stops_the_resend(send, reviewer):
    def freeze_and_order_a_resend():
        advance(121)
        operation = Operation.objects.get()
        durable_agent.resolve(operation, attempt=1, user=reviewer, note="No trace.", resend=True)

    provider.after("pay", freeze_and_order_a_resend)
    assert (started(send.s()).result, provider.count("pay")) == ("charge-1", 1)


def test_a_late_result_after_the_resend_shows_as_a_duplicate(send, resolve):
    def freeze_through_a_resend():
        advance(121)
        resolve(Operation.objects.get(), resend=True)

    provider.after("pay", freeze_through_a_resend)
    run = started(send.s())
    assert (run.operations.get().verdict, verification.problems(run)) == ("duplicate", [])


def test_a_late_result_agrees_with_a_person_who_found_the_same_effect(task, resolve):
    def freeze_while_a_person_finds_it():
        advance(61)
        resolve(Operation.objects.get(), happened="charge-1")

    provider.after("pay", freeze_while_a_person_finds_it)
    assert started(task(SendTask, pay, review=None).s()).operations.get().verdict == "healthy"


@pytest.mark.parametrize(("then", "state"), [(None, "done"), (Crash(), "unknown")])
def test_a_send_in_flight_stays_on_record_when_its_run_is_cancelled(send, then, state):
    run = durable_agent.start(send.s())

    def cancel():
        durable_agent.cancel(run)
        if then:
            raise then

    provider.after("pay", cancel)
    drain()
    assert (fresh(run).state, run.operations.get().state) == ("cancelled", state)
    assert verification.problems(fresh(run)) == []


@pytest.mark.parametrize("mishap", [Crash, TimeoutError])
def test_a_paid_call_may_allow_itself_repeats(task, mishap):
    provider.after("pay", *[mishap() for _ in range(5)])
    run = started(task(PaidTask, pay, repeat_unknown=2, retries=Backoff(attempts=1)).s())
    for _ in range(6):
        advance(31)
    assert (fresh(run).reason, provider.count("pay")) == ("unknown_outcome", 3)


def test_a_lost_answer_that_arrives_after_it_was_bought_again_needs_nobody(task):
    provider.after("pay", lambda: advance(31))
    run = started(task(PaidTask, pay, repeat_unknown=1, ref=str).s())

    operation = run.operations.get()
    assert (run.state, len(operation.effects), operation.dispute) == ("completed", 2, "")
    assert verification.problems(run) == []


def test_only_a_lost_answer_counts_as_paid_again(task):
    provider.before("pay", TimeoutError(), NotSent(), NotSent())
    run = started(task(PaidTask, pay, repeat_unknown=1, retries=Backoff(first=0)).s())

    assert (run.state, run.operations.get().paid_again) == ("completed", 1)


@pytest.mark.parametrize("refusal", [NotSent, Refused])
def test_a_later_refusal_does_not_clear_an_earlier_unknown(task, refusal):
    provider.before("pay", None, *[refusal() for _ in range(9)])
    provider.after("pay", TimeoutError())
    run = started(task(PaidTask, pay, repeat_unknown=1, retries=Backoff(2, first=0)).s())
    assert (run.reason, run.operations.get().verdict) == ("unknown_outcome", "uncertain")


@pytest.mark.parametrize(("refusal", "tries"), [(NotSent, 5), (Refused, 1)])
def test_proven_failures_fail_the_run_and_resume_uses_the_same_approval(reviewer, refusal, tries):
    provider.before("deliver", *[refusal("no") for _ in range(tries)])
    run = approved(started(main_job()), reviewer)
    for _ in range(6):
        advance(86_400)
    operation = run.operations.get(kind="send")
    assert (fresh(run).state, fresh(run).error.name) == ("failed", refusal.__name__)
    assert (operation.attempt_count, operation.verdict) == (tries, "no_effect")
    durable_agent.resume(run)
    drain()
    assert (fresh(run).state, provider.count("deliver")) == ("completed", 1)
    assert verification.problems(fresh(run)) == []


def test_errors_classifies_and_a_broken_classifier_proves_nothing(task):
    def errors(error):
        return {ConnectionRefusedError: NotSent}[type(error)]

    provider.before("pay", ConnectionRefusedError(), TimeoutError())
    run = started(task(SendTask, pay, review=None, errors=errors, retries=Backoff(first=0)).s())
    assert [a.result for a in run.operations.get().attempts.all()] == ["not_sent", "unknown"]
