"""Celery's retry options bound and time the tries that a run makes, or they are refused."""

import pytest
from django.core.exceptions import ImproperlyConfigured

from durable_agent import Backoff, NotSent, PaidTask, SendTask, StepTask, WorkflowTask, start
from tests.canvas.rows import TASK, refused, works
from tests.support.provider import provider


class Unreviewed(SendTask):
    review = None


every_step = pytest.mark.parametrize("base", [StepTask, PaidTask, Unreviewed])


def busy():
    """The provider turns the first eleven tries away."""
    if provider.call("busy") < 12:
        raise NotSent("Busy.")


async def busy_async():
    busy()


def asks_again(self):
    try:
        busy()
    except NotSent as error:
        raise self.retry(exc=error) from None


@pytest.fixture
def tries(durable, task):
    def count(base, function=busy, **options):
        start(task(base, function, bind=function is asks_again, **options).s())
        durable.advance(86_400)
        return provider.count("busy")

    return count


@works(TASK, "max_retries")
@pytest.mark.parametrize(
    ("base", "max_retries", "expected"),
    [
        *[(base, *case) for base in (StepTask, PaidTask) for case in [(0, 1), (6, 7), (None, 12)]],
        (Unreviewed, 6, 7),  # The ledger counts a send's tries as it does a paid call's.
    ],
)
@pytest.mark.parametrize(
    "way", [{}, {"autoretry_for": [NotSent]}, {"function": asks_again}], ids=["", "auto", "self"]
)
def test_max_retries_gives_the_number_of_tries(tries, base, max_retries, expected, way):
    assert tries(base, max_retries=max_retries, **way) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"retries": Backoff()}, 5),
        ({"function": busy_async, "max_retries": 1}, 2),
        ({"max_retries": 3}, 4),  # Celery's default, but given.
        ({"max_retries": 0, "autoretry_for": [KeyError]}, 1),
        ({"max_retries": 1, "retries": Backoff(attempts=8)}, 2),
        ({"max_retries": None, "retries": Backoff(attempts=3)}, 3),
        ({"autoretry_for": [NotSent], "retry_kwargs": {"max_retries": 6}}, 7),
    ],
)
@pytest.mark.parametrize("base", [StepTask, PaidTask])
def test_no_limit_is_exceeded(tries, base, options, expected):
    assert tries(base, **options) == expected


@pytest.mark.parametrize(("base", "expected"), [(StepTask, 7), (PaidTask, 2)])
def test_only_the_ledger_holds_a_requested_retry_to_the_backoff(tries, base, expected):
    assert tries(base, asks_again, max_retries=6, retries=Backoff(attempts=2)) == expected


@pytest.mark.parametrize(
    ("inherited", "own"),
    [
        ({"retries": Backoff(attempts=2)}, {"max_retries": 6}),
        ({"max_retries": 0}, {"retries": Backoff(attempts=7)}),
        ({"max_retries": 6, "retry_kwargs": {"countdown": 1}}, {}),
    ],
)
def test_a_task_overrides_its_base_class(tries, inherited, own):
    assert tries(type("Base", (StepTask,), inherited), **own) == 7


def test_a_mixin_counts_wherever_it_is_listed(tries):
    class Once:
        max_retries = 0

    assert tries(type("Base", (Once, StepTask), {})) == 1


@works(TASK, "default_retry_delay", "retry_backoff", "retry_backoff_max", "retry_jitter")
@every_step
@pytest.mark.parametrize(
    ("options", "waits"),
    [
        ({"default_retry_delay": 1000}, [1000, 1000]),
        ({"retry_backoff": 400, "retry_backoff_max": 900, "retry_jitter": False}, [400, 800, 900]),
    ],
)
def test_the_waits_are_celerys(durable, task, base, options, waits):
    start(task(base, busy, **options).s())
    durable.advance(30)
    for made, wait in enumerate(waits, 1):
        durable.advance(wait - 60)
        assert provider.count("busy") == made
        durable.advance(60)
        assert provider.count("busy") == made + 1


@refused(TASK, "A retry option that nothing would read")
@pytest.mark.parametrize(
    ("base", "options", "words"),
    [
        (StepTask, {"max_retries": -1}, "whole number"),
        (StepTask, {"max_retries": "3"}, "whole number"),
        (PaidTask, {"default_retry_delay": -1}, "0 or more"),
        (WorkflowTask, {"max_retries": 2}, "never retried"),
        (WorkflowTask, {"max_retries": None}, "never retried"),
        (WorkflowTask, {"retry_backoff": True}, "never retried"),
        (StepTask, {"retry_kwargs": {"max_retries": 0}}, "without autoretry_for="),
        (StepTask, {"dont_autoretry_for": [OSError]}, "without autoretry_for="),
        (StepTask, {"retry_backoff_max": 5}, "without retry_backoff="),
        (SendTask, {"retry_backoff": 5, "retries": Backoff()}, "beside retries="),
        (SendTask, {"default_retry_delay": 5, "retries": Backoff()}, "beside retries="),
        (StepTask, {"default_retry_delay": 5, "retry_backoff": 5}, "beside retry_backoff="),
    ],
)
def test_what_cannot_be_honoured_is_refused(task, base, options, words):
    with pytest.raises(ImproperlyConfigured, match=f"{next(iter(options))}=.*{words}"):
        task(base, busy, **options)


def test_a_workflow_may_say_that_it_is_not_retried(tries):
    assert tries(WorkflowTask, max_retries=0) == 1
