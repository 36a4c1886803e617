"""What goes in comes back, on every database."""

from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from celery.result import AsyncResult
from pydantic import BaseModel

import durable_agent
from durable_agent import InvalidValue, PaidTask, SendTask, StepTask
from durable_agent.models import Run
from durable_agent.reports import verification
from tests.conftest import on_postgresql
from tests.support.provider import Crash, provider
from tests.support.world import advance, approved, drain, fresh, pending, started

pytestmark = pytest.mark.usefixtures("database")

AWKWARD = {
    "nul": "a\0b",
    "surrogate": "\ud83d",
    "emoji": "🦆",
    "big": 2**70,
    "money": Decimal("1.10"),
    "kombu": {"__type__": "datetime", "__value__": "not a date"},
    "ours": {"$decimal": "not a number"},
    "when": datetime(2026, 1, 2, tzinfo=UTC),
}


class Awkward(BaseModel):
    nul: str
    surrogate: str
    emoji: str
    big: int
    money: Decimal
    kombu: dict[str, str]
    ours: dict
    when: datetime


def untyped(value):
    provider.call("echo", value)
    return value


def typed(value: Awkward) -> Awkward:
    return untyped(value)


@pytest.mark.parametrize(("echo", "value"), [(untyped, AWKWARD), (typed, Awkward(**AWKWARD))])
def test_awkward_values_come_back_the_same(task, reviewer, echo, value):
    kinds = [task(base, echo, name=base.__name__) for base in (StepTask, PaidTask, SendTask)]
    run = started(kinds[0].s(value) | kinds[1].s() | kinds[2].s())
    assert pending(run).content == {"value": AWKWARD}
    run = approved(run, reviewer, note="\0 \ud83d 🦆")
    assert provider.received["echo"] == [value] * 3
    assert repr(run.result) == repr(value)
    assert repr(AsyncResult(run.result_id).get(timeout=1)) == repr(value)
    assert verification.problems(run) == []


def test_an_awkward_error_and_key_are_stored(task):
    provider.before("echo", KeyError("\0\ud83d"))
    run = started(task(StepTask, untyped).s(1), key="\0\ud83d🦆")
    assert (run.state, run.error.revive().args) == ("failed", ("\0\ud83d",))


@dataclass
class Point:
    x: int
    tags: tuple[str, ...]


@on_postgresql
def test_a_first_execution_sees_what_a_replay_sees(task):
    def make() -> Point:
        return {"x": "1", "tags": ["a"]}

    def take(point: Point, loose):
        provider.call("take", (point, loose))

    provider.after("take", Crash())
    started(task(StepTask, make).s() | task(StepTask, take).s((1, Point(2, ()))))
    advance(31)
    assert provider.received["take"] == [(Point(1, ("a",)), [1, {"x": 2, "tags": []}])] * 2


@on_postgresql
def test_input_of_the_wrong_type_is_refused_at_the_start(task):
    with pytest.raises(InvalidValue, match=r"'value' of test\.typed.*big: Field required"):
        task(StepTask, typed).delay({"nul": "", "surrogate": "", "emoji": ""})
    assert not Run.objects.exists()


@on_postgresql
def test_a_result_that_cannot_be_stored_fails_the_step(task):
    def odd():
        return object()

    run = started(task(StepTask, odd).s())
    assert run.state == "failed"
    assert "The result of test.odd holds a" in run.detail


def test_a_value_just_under_the_limit_is_stored_whole(task):
    value = '"' * 3_999_000  # Every byte of it is escaped, in JSON and again in SQL.
    assert started(task(PaidTask, untyped).s(value)).result == value


@on_postgresql
def test_an_effect_with_a_mistyped_result_is_done_and_goes_on_once_that_is_mended(task):
    def buy() -> int:
        provider.call("buy")
        return "receipt-1"

    run = started(task(PaidTask, buy).s())
    assert (run.reason, run.operations.get().state) == ("unusable_result", "done")
    buy.__annotations__["return"] = str
    task(PaidTask, buy)
    durable_agent.resume(run)
    drain()
    assert (fresh(run).result, provider.count("buy")) == ("receipt-1", 1)


@on_postgresql
def test_a_person_can_supply_a_result_that_could_not_be_stored(task, reviewer):
    def buy():
        provider.call("buy")
        return object()

    run = started(task(PaidTask, buy).s())
    operation = run.operations.get()
    durable_agent.resolve(operation, attempt=1, user=reviewer, note="ok", happened="x", result=7)
    drain()
    assert (fresh(run).result, provider.count("buy")) == (7, 1)
    assert fresh(operation).verdict == "healthy"
