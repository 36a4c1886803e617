"""One business key, one effect, whichever runs and tasks reach it."""

import pytest
from django.db.models import F

import durable_agent
from durable_agent import Absent, Backoff, NotSent, Refused, Review, SendTask
from durable_agent.models import Attempt, Operation
from durable_agent.store import claims
from durable_agent.store.loaded import locked
from tests.conftest import on_postgresql
from tests.support.provider import Crash, provider
from tests.support.races import race, work, work_elsewhere
from tests.support.world import advance, approved, drain, fresh, pending, started

pytestmark = [on_postgresql, pytest.mark.usefixtures("database")]


def refund(order: int, amount: int, trace: str = "") -> str:
    return f"refund-{provider.call('refund', (order, amount))}"


@pytest.fixture
def define(task):
    def define(**options):
        keyed = {"key": lambda order: f"refund:{order}", "volatile": ["trace"], "review": None}
        return task(SendTask, refund, **{**keyed, **options})

    return define


def states(*runs):
    return [fresh(run).reason or fresh(run).state for run in runs]


@pytest.mark.parametrize(("amount", "second"), [(10, "completed"), (99, "key_conflict")])
def test_two_runs_that_reach_one_key_at_once_have_one_effect(define, amount, second):
    send = define()
    runs = [durable_agent.start(send.s(1, one)) for one in (10, amount)]
    first_lease, second_lease = (claims.claim(run_id=run.pk) for run in runs)
    for side in race(
        lambda: work(first_lease),
        lambda: work_elsewhere(second_lease),
        after="INSERT durable_agent_operation",
    ):
        side.result()
    advance(0)
    assert states(*runs) == ["completed", second]
    assert provider.received["refund"] == [(1, 10)]


def test_a_later_run_of_another_task_gets_the_first_ones_result(define, settings):
    first = started(define().s(1, 10, trace="a"))
    settings.SECRET_KEY = "rotated"
    second = started(define(name="test.other").s(order="1", amount=10, trace="b"))
    assert (first.result, second.result, provider.count("refund")) == ("refund-1", "refund-1", 1)
    assert started(define().s(2, 10)).result == "refund-2"


def test_one_run_that_reaches_a_key_twice_has_one_effect(define):
    send = define()
    assert started(send.si(1, 10) | send.si(1, 10)).result == "refund-1"
    assert provider.count("refund") == 1


def test_the_second_run_waits_through_review_and_an_edit(define, reviewer):
    send = define(review=Review(editable=["amount"]))
    first, second = started(send.s(1, 10, "a")), started(send.s(1, 10, "b"))
    assert states(first, second) == ["approval", "same_key"]
    assert pending(first).content["trace"] == "a"
    approved(first, reviewer, edits={"amount": 8})
    assert (fresh(second).result, provider.received["refund"]) == ("refund-1", [(1, 8)])


def test_an_edit_cannot_turn_a_send_into_the_work_of_another_key(define, reviewer):
    send = define(review=Review(editable=["order"]))
    approved(started(send.s(2, 10)), reviewer)
    run = started(send.s(1, 10))

    with pytest.raises(durable_agent.InvalidValue, match="change the business key"):
        approved(run, reviewer, edits={"order": 2})

    drain()
    assert (states(run), provider.received["refund"]) == (["approval"], [(2, 10)])


@pytest.mark.parametrize("amount", [10, 99])
@pytest.mark.parametrize("ending", ["reject", "cancel", "stale", "refused", "not_sent"])
def test_a_key_with_no_effect_and_no_doubt_is_released(define, reviewer, ending, amount):
    is_wanted = {"first": True, "second": True}
    send = define(review=Review(), precondition=lambda order, amount, trace: is_wanted[trace])
    first, second = started(send.s(1, 10, "first")), started(send.s(1, amount, "second"))
    is_wanted["first"] = ending != "stale"
    provider.before(
        "refund", *{"refused": [Refused()], "not_sent": [NotSent()] * 5}.get(ending, [])
    )
    if ending == "reject":
        durable_agent.reject(pending(first), user=reviewer, note="No.")
    elif ending == "cancel":
        durable_agent.cancel(first)
    else:
        approved(first, reviewer)
    for _ in range(5):
        advance(86_400)
    assert approved(second, reviewer).state == "completed"
    assert provider.received["refund"] == [(1, amount)]
    assert Operation.objects.count() == 2  # The second has an idempotency key of its own.


@pytest.mark.parametrize("taken_meanwhile", [True, False])
def test_a_resumed_run_takes_its_key_back_or_follows_whoever_has_it(define, taken_meanwhile):
    send = define()
    provider.before("refund", Refused())
    first = started(send.s(1, 10))
    if taken_meanwhile:
        started(send.s(1, 10))
    durable_agent.resume(first)
    drain()
    assert (fresh(first).result, started(send.s(1, 10)).result) == ("refund-1", "refund-1")


@pytest.mark.parametrize(
    ("how", "second", "effects"),
    [
        ({"happened": "refund-1"}, "completed", 1),
        ({"abandon": True}, "key_conflict", 1),
        ({"resend": True}, "completed", 2),
    ],
)
def test_an_unknown_keeps_its_key_after_a_cancel_until_a_person_speaks(
    define, reviewer, how, second, effects
):
    send = define()
    provider.after("refund", TimeoutError())
    first, waiting = started(send.s(1, 10)), started(send.s(1, 10))
    durable_agent.cancel(first)
    advance(3600)
    assert (states(waiting), provider.count("refund")) == (["key_conflict"], 1)
    durable_agent.resolve(Operation.objects.get(), attempt=1, user=reviewer, note="Seen.", **how)
    advance(0)
    assert (states(waiting), provider.count("refund")) == ([second], effects)


def test_a_deploy_that_drops_the_key_does_not_free_a_waiting_run(define, reviewer):
    send = define(review=Review())
    first, second = started(send.s(1, 10)), started(send.s(1, 10))
    define(key=None)
    approved(first, reviewer)
    advance(0)
    assert (states(second), provider.count("refund")) == (["completed"], 1)


def test_a_key_that_cannot_be_worked_out_holds_the_send(define):
    assert started(define(key=lambda order: order).s(1, 10)).reason == "held"


def test_the_ledger_does_not_hold_the_key(define):
    started(define(key=lambda order: "ada@example.com").s(1, 10))
    assert "example.com" not in str(list(Operation.objects.values()))


@pytest.mark.parametrize("ending", ["out of tries", "cancelled after a resend"])
def test_a_key_that_was_once_in_doubt_is_freed_only_by_a_person(define, reviewer, ending):
    def say_it_did_not_happen():
        operation = Operation.objects.get()
        durable_agent.resolve(operation, attempt=1, user=reviewer, note="No trace.", resend=True)

    send = define(lookup=lambda: Absent(), retries=Backoff(attempts=1))
    provider.before("refund", TimeoutError())
    first, second = started(send.s(1, 10)), started(send.s(1, 10))
    if ending != "out of tries":
        Attempt.objects.update(settles_at=F("started_at"))
        say_it_did_not_happen()
        durable_agent.cancel(first)
    advance(121)
    assert (states(second), provider.count("refund")) == (["key_conflict"], 0)
    say_it_did_not_happen()
    advance(0)
    assert (states(second), provider.count("refund")) == (["completed"], 1)


def test_a_key_that_is_freed_under_a_running_worker_is_not_sent_under_twice(define):
    def let_another_run_take_it():
        if provider.call("lookup") == 1:
            with locked(Operation.objects.get().run_id) as run:
                run.change(Operation.objects.get(), state="pending", cleared_count=1, held_key=None)
            started(send.s(1, 10))

    send = define(lookup=let_another_run_take_it)
    provider.before("refund", Crash())
    first = started(send.s(1, 10))
    advance(31)
    assert (fresh(first).result, provider.count("refund")) == ("refund-1", 1)
