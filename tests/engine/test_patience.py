"""A try that finds a service away is not used up, for a day."""

from datetime import timedelta

import pytest

import durable_agent
from durable_agent import (
    Backoff,
    InvalidValue,
    NotSent,
    PaidTask,
    ProviderKey,
    SendTask,
    StepTask,
    WorkflowTask,
    current,
)
from durable_agent.models import Run
from durable_agent.reports import verification
from tests.conftest import on_postgresql
from tests.support.provider import Crash, provider
from tests.support.world import advance, drain, fresh, started

pytestmark = [on_postgresql, pytest.mark.usefixtures("database")]

HOUR = 3600
KEY = ProviderKey("account", retention=timedelta(hours=24))
KINDS = {
    "step": (StepTask, ConnectionError, {}),
    "paid": (PaidTask, NotSent, {}),
    "send": (SendTask, NotSent, {"review": None}),
    "keyed": (SendTask, TimeoutError, {"review": None, "provider_key": KEY}),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def ask() -> int:
    provider.call("try", current().idempotency_key)
    return provider.call("ask")


@pytest.fixture
def failing(task):
    """Starts a run whose first tries raise these. `None` stands for its kind's outage."""

    def start(kind, errors, **options):
        base, away, usual = KINDS[kind]
        provider.before("ask", *[error or away() for error in errors])
        return started(task(base, ask, **usual | options).s())

    return start


def after_tries(run, tries, seconds=300):
    for _ in range(tries):
        advance(seconds)
    return fresh(run)


@each_kind
@pytest.mark.slow
def test_an_outage_of_hours_needs_nobody(failing, kind):
    run = after_tries(failing(kind, [None] * 7), 7, 3 * HOUR)

    assert (run.state, provider.count("try"), provider.count("ask")) == ("completed", 8, 1)
    assert len(set(provider.received["try"])) == 1
    assert verification.problems(run) == []


@each_kind
@pytest.mark.slow
def test_patience_ends_after_a_day(failing, kind):
    run = after_tries(failing(kind, [None] * 99), 7, 3.3 * HOUR)
    assert run.reason == "retry"

    run = after_tries(run, 3, HOUR)
    assert run.state == ("blocked" if kind == "keyed" else "failed")
    assert provider.count("try") < 10


def test_it_ends_with_the_providers_key(failing):
    run = failing("keyed", [None] * 99, provider_key=ProviderKey("account", retention=HOUR))
    run = after_tries(run, 15)

    assert (run.reason, provider.count("try")) == ("unknown_outcome", 12)


def test_it_ends_at_the_runs_deadline(task):
    def flow():
        return step()

    step = task(StepTask, ask)
    provider.before("ask", *[TimeoutError()] * 99)
    run = started(task(WorkflowTask, flow, deadline=HOUR).s())

    assert (after_tries(run, 11).reason, after_tries(run, 2).state) == ("retry", "cancelled")


@pytest.mark.parametrize("kind", ["step", "keyed"])
@pytest.mark.parametrize(("others", "is_done"), [(4, True), (5, False)])
@pytest.mark.slow
def test_other_errors_keep_their_five_tries_even_after_an_outage(failing, kind, others, is_done):
    run = after_tries(failing(kind, [None] * 6 + [ValueError()] * others), 12)

    assert (run.state == "completed", provider.count("try")) == (is_done, 11)


def test_a_body_that_hangs_under_a_key_takes_no_more_than_five_workers(failing):
    def hang():
        advance(6)
        raise Crash

    run = failing("keyed", [hang] * 7, timeout=5)

    assert (run.reason, provider.count("try")) == ("unknown_outcome", 5)


def test_a_body_that_kills_its_worker_under_a_key_is_no_outage(failing):
    run = after_tries(failing("keyed", [Crash()] * 9), 9, 61)

    assert (run.reason, provider.count("try")) == ("unknown_outcome", 5)


@pytest.mark.parametrize("kind", ["step", "send"])
@pytest.mark.parametrize(
    ("options", "tries"),
    [
        ({"retries": Backoff()}, 5),
        ({"retries": Backoff(attempts=2)}, 2),
        ({"max_retries": 4}, 5),
        ({"max_retries": 0}, 1),
        ({"default_retry_delay": 3}, 5),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_task_that_says_how_often_gets_just_that(failing, kind, options, tries):
    run = after_tries(failing(kind, [None] * 9, **options), 6)

    assert (run.state in ("failed", "blocked"), provider.count("try")) == (True, tries)


def test_any_backoff_may_have_patience(failing):
    run = failing("send", [None] * 9, retries=Backoff(attempts=2, patience=1000))

    assert (after_tries(run, 6).state, provider.count("try")) == ("failed", 5)


@pytest.mark.slow
def test_the_waits_stay_short_enough_to_go_on_soon_after_an_outage(failing):
    run, elapsed, waits = failing("step", [None] * 999), 0, {}
    while elapsed < HOUR:
        run = Run.objects.get()
        waits[elapsed] = wait = (run.due_at - run.steps.get().updated_at).total_seconds()
        advance(wait + 0.01)
        elapsed += wait

    assert max(wait for since, wait in waits.items() if since < 590) <= 60
    assert 150 <= wait <= 300


def test_a_pause_that_outlasts_the_day_is_followed_by_a_try(failing):
    run = after_tries(failing("send", [None] * 7), 6)
    durable_agent.pause()
    advance(48 * HOUR)
    durable_agent.unpause()
    drain()

    assert fresh(run).state == "completed"


def test_resuming_begins_a_new_day(failing):
    run = after_tries(failing("step", [None] * 7 + [ValueError()] * 9), 8, 4 * HOUR)
    assert (run.state, provider.count("try")) == ("failed", 7)
    durable_agent.resume(run)

    assert (after_tries(run, 9).state, provider.count("try")) == ("failed", 12)


def test_patience_with_no_wait_is_refused():
    with pytest.raises(InvalidValue, match="without a pause"):
        Backoff(first=0, patience=60)
