"""Typed values in flight, and values that are encrypted or in `STORAGE`.

The release stored less of some values than they hold: not which fields were set, nor a zone's
name, nor a subclass. A replay builds them whole again, and they must still match what is stored.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any, Literal, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ConfigDict, Field, HttpUrl

import durable_agent
from durable_agent import PaidTask, Review, StepTask, WorkflowTask, notify, parallel, wait_for
from tests.upgrade.outside import provider
from tests.upgrade.site import Case
from tests.upgrade.v0_1_0.tasks import paid, reviewed, send, send_task, task

NINE_IN_BRUSSELS = datetime(2026, 3, 28, 9, tzinfo=ZoneInfo("Europe/Brussels"))


class Tier(StrEnum):
    GOLD = "gold"


class Level(IntEnum):
    HIGH = 3


class Colour(Enum):
    RED = "red"


class Change(BaseModel):
    city: str | None = None
    phone: str | None = None


class Refund(BaseModel):
    order: str


class PartialRefund(Refund):
    cents: int = 0


class Card(BaseModel):
    kind: Literal["card"] = "card"


class Transfer(BaseModel):
    kind: Literal["transfer"] = "transfer"
    iban: str = ""


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    first_name: str = Field(alias="firstName")


@dataclass
class Line:
    sku: str
    price: Decimal = Decimal("24.90")
    tags: list[str] = field(default_factory=list)


@dataclass
class GiftLine(Line):
    message: str = "Enjoy!"


class Point(NamedTuple):
    x: int
    y: int


class Order(BaseModel):
    change: Change
    at: datetime
    tier: Tier | str
    lines: list[Line]
    payment: Card | Transfer
    extras: dict[str, Any] = {}


ORDER = Order(
    change=Change(city="Ghent"),
    at=NINE_IN_BRUSSELS,
    tier=Tier.GOLD,
    lines=[Line("A1")],
    payment=Transfer(),
)

# Each kind of value, with an annotation for it. Under `Any` the release made plain data of it.
VALUES = {
    "unset": (Change, Change(city="Ghent")),
    "subclass": (Refund, PartialRefund(order="A1", cents=500)),
    "dataclass": (Line, Line("A1")),
    "subdataclass": (Line, GiftLine("A1")),
    "zone": (datetime, NINE_IN_BRUSSELS),
    "fold": (datetime, datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Brussels"))),
    "enums": (tuple[Tier, Level, Colour], (Tier.GOLD, Level.HIGH, Colour.RED)),
    "enum_or_text": (Tier | str, Tier.GOLD),
    "union": (Card | Transfer, Transfer()),
    "dict_for_model": (Change, {"city": "Ghent"}),
    "alias": (Open, Open(firstName="Ada", nickname="A")),
    "nested": (Order, ORDER),
    "as_text": (
        tuple[Path, IPv4Address, HttpUrl],
        (Path("a/b"), IPv4Address("192.0.2.1"), HttpUrl("https://example.test/")),
    ),
    "containers": (
        tuple[Point, frozenset[int], deque[int], OrderedDict[str, int]],
        (Point(1, 2), frozenset({1, 2}), deque([1]), OrderedDict(b=1, a=2)),
    ),
    "untyped": (Any, [ORDER, Line("A1"), Tier.GOLD, Point(1, 2), NINE_IN_BRUSSELS]),
    "plain": (
        Any,
        {
            "numbers": [Decimal("1.50"), 2**70, 0.1, float("inf"), True, None],
            "times": [date(2026, 1, 2), time(9), timedelta(1), datetime(2026, 1, 2, tzinfo=UTC)],
            "others": [UUID(int=7), b"\x00\xff", {3, 1}, "\0\ud800é"],
            "keys": {1: "one", (2, 3): "pair"},
            # A user's own dicts, which may look like the tags of this release or a later one.
            "tags": [{"$decimal": "1"}, {"$set": []}, {"$ref": "#/a"}, {"$tuple": [1]}],
            "more tags": [{"$model": "a"}, {"$enum": "a"}, {"$zone": "a"}, {"$type": "a", "b": 1}],
        },
    ),
}


def workflow_for(kind):
    """It and its steps are annotated with this kind of value."""
    annotation, value = VALUES[kind]

    def named(function):
        function.__name__ += f"_{kind}"
        return function

    @task(StepTask)
    @named
    def make(ref: str) -> annotation:
        provider.call("step", ref)
        return value

    @task(PaidTask)
    @named
    def use(ref: str, given: annotation) -> None:
        provider.call("paid", ref)

    @send_task(review=Review())
    @named
    def deliver(ref: str, given: annotation) -> str:
        return provider.call("send", ref, given)

    @task(WorkflowTask)
    @named
    def flow(ref: str, given: annotation) -> str:
        use(f"{ref}/argument", given)
        use(f"{ref}/result", make(ref))
        use(f"{ref}/built", given=value)
        parallel([use.s(f"{ref}/child", value)])
        durable_agent.start(use.s(f"{ref}/started", value))
        return deliver(ref, value)

    return flow


class _Typed(Case):
    """The value as a run's argument, a step's result, a step's argument and a pending payload."""

    def __init__(self, kind):
        self.value, self.flow = VALUES[kind][1], workflow_for(kind)

    def before(self, old):
        old.leave(self.flow.s(old.ref, self.value), "approval", key=old.ref)
        old.disclose()

    def after(self, new):
        new.approve()
        new.completes(f"send:{new.ref}", "send")
        assert durable_agent.start(self.flow.s(new.ref, self.value), key=new.ref) == new.run()


MORE_CASES = {f"Typed_{kind}": _Typed(kind) for kind in VALUES}


@task(StepTask)
def load_order(ref: str) -> Order:
    provider.call("step", ref)
    return ORDER


@send_task(review=Review(editable=["order.change.city"]), preview=lambda ref, order: order)
def ship(ref: str, order: Order) -> str:
    return provider.call("send", ref, order)


@task(WorkflowTask)
def computing(ref: str) -> Order:
    """What it works out from a stored value must come out as it did before the upgrade."""
    order = load_order(ref)
    paid(ref, [order.at + timedelta(days=1), order.change.model_dump(exclude_unset=True)])
    paid(f"{ref}/event", wait_for("order"))
    durable_agent.approval(ORDER, title="The order")
    return order


class ComputedFromStoredValues(Case):
    def before(self, old):
        notify(old.start(computing.s(old.ref)), "order", ORDER)
        old.reaches("approval")

    def after(self, new):
        new.approve()
        new.completes(ORDER)


class TypedPreview(Case):
    def before(self, old):
        old.leave(ship.s(old.ref, ORDER), "approval")
        old.leave(ship.s(f"{old.ref}/2", ORDER), "approval", "edited")

    def after(self, new):
        new.approve()
        new.approve("edited", edits={"order.change.city": "Liège"})
        new.completes(f"send:{new.ref}", "send", "send/2")
        assert new.received("send") == ORDER
        assert new.received("send", "/2").change.city == "Liège"


class TypedAndQueued(Case):
    def before(self, old):
        old.leave(load_order.s(f"{old.ref}/done"), "completed", "done")

    def last(self, old):
        old.start(ship.s(old.ref, ORDER))

    def after(self, new):
        new.approve_new()
        new.completes(f"send:{new.ref}", "send")
        assert new.received("send") == ORDER
        assert new.run("done").result == new.celery_result("done") == ORDER


LARGE = "0123456789" * 10_001


@task(StepTask)
def fetch(ref: str) -> str:
    provider.call("step", ref)
    return LARGE


@task(WorkflowTask)
def forwarding(ref: str, attachment: str) -> str:
    paid(ref, len(attachment) + len(fetch(ref)))
    return send(ref, wait_for("go"))


class InStorage(Case):
    def before(self, old):
        old.leave(forwarding.s(old.ref, LARGE), "event")
        old.leave(reviewed.s(f"{old.ref}/2", LARGE), "approval", "pending")

    def after(self, new):
        notify(new.run(), "go", "Done.")
        new.approve("pending")
        new.completes(f"send:{new.ref}", "send", "send/2")
        assert new.received("send", "/2") == LARGE


class Encrypted(Case):
    def before(self, old):
        with old.encrypting():
            old.leave(paid.s(old.ref) | ship.s(ORDER), "approval", key=old.ref)
            old.disclose()
            old.leave(fetch.s(f"{old.ref}/2") | ship.si(f"{old.ref}/2", ORDER), "approval", "file")

    def after(self, new):
        new.approve()
        new.approve("file")
        new.completes("send:Encrypted", "send", "send/2")
        assert new.received("send") == ORDER
        assert new.run("file").steps.first().result == LARGE
        assert durable_agent.start(paid.s(new.ref) | ship.s(ORDER), key=new.ref) == new.run()
