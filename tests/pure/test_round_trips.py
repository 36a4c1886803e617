"""A value comes back with its class and all of its state, or it is refused."""

import dataclasses
import re
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from enum import Enum, Flag, IntEnum
from fractions import Fraction
from functools import cache
from ipaddress import IPv4Address
from pathlib import PurePosixPath
from typing import Any, Generic, NamedTuple, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from dateutil import tz
from django.http import QueryDict
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from openai.lib._parsing import ResponseFormatT
from openai.types.chat import ChatCompletionMessage, ParsedChatCompletionMessage
from pydantic import (
    Base64Str,
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    RootModel,
    create_model,
    field_serializer,
    model_validator,
)

from durable_agent import InvalidValue, codec
from durable_agent.codec import Types

BRUSSELS = ZoneInfo("Europe/Brussels")
T = TypeVar("T")


class Tier(Enum):
    GOLD = "gold"


class Level(IntEnum):
    LOW = 1


class Access(Flag):
    READ = 1
    WRITE = 2


class Refund(BaseModel):
    order: str
    note: str | None = None


class PartialRefund(Refund):
    cents: int


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    id: UUID = Field(default_factory=uuid4)
    _seen: int = PrivateAttr(0)


class Page(BaseModel, Generic[T]):
    items: list[T]


@dataclasses.dataclass
class Move:
    order: str
    tries: int = dataclasses.field(default=0, init=False)


@dataclasses.dataclass
class PartialMove(Move):
    cents: int


class Span(NamedTuple):
    start: int
    tier: Tier


def changed(value, **attributes):
    for name, item in attributes.items():
        setattr(value, name, item)
    return value


words = st.sampled_from(["gold", "", "1", "$noted", "$set", "2030-01-01", "é"])
numbers = st.integers(0, 9)
zones = st.sampled_from(
    [None, UTC, BRUSSELS, ZoneInfo("UTC"), timezone(timedelta(hours=-5), "EST")]
)
around_the_change = st.datetimes(
    datetime(2027, 10, 31, 1), datetime(2027, 10, 31, 4), timezones=zones
)
refunds = st.one_of(
    st.builds(Refund, order=words),
    st.builds(Refund, order=words, note=st.none() | words),
    st.builds(PartialRefund, order=words, cents=numbers),
)
moves = st.builds(Move, words) | st.builds(PartialMove, words, numbers)
KINDS = {
    str: words,
    int: st.integers(),
    float: st.floats(),
    bool: st.booleans(),
    bytes: st.binary(max_size=3),
    Decimal: st.decimals(allow_nan=False, allow_infinity=False),
    Fraction: st.fractions(),
    UUID: st.uuids(),
    date: st.dates(),
    time: st.times(timezones=zones),
    datetime: around_the_change,
    timedelta: st.timedeltas(),
    ZoneInfo: st.just(BRUSSELS),
    PurePosixPath: words.map(PurePosixPath),
    IPv4Address: st.ip_addresses(v=4),
    Tier: st.just(Tier.GOLD),
    Level: st.just(Level.LOW),
    Access: st.sampled_from([Access.READ, Access.READ | Access.WRITE]),
    Span: st.builds(Span, numbers, st.just(Tier.GOLD)),
    frozenset[Tier]: st.frozensets(st.just(Tier.GOLD)),
    dict[Tier | str, int]: st.dictionaries(st.just(Tier.GOLD) | words, numbers, max_size=1),
    Counter[str]: st.lists(words).map(Counter),
    Refund: refunds,
    Page[Refund]: st.builds(Page[Refund], items=st.lists(refunds, max_size=2)),
    Open: st.builds(changed, st.builds(Open, more=words), _seen=numbers),
    Move: st.builds(changed, moves, tries=numbers),
}
SHAPES = {
    "union": lambda hint, value: (str | hint | dict, value),
    "list": lambda hint, value: (list[hint], [value, value]),
    "tuple": lambda hint, value: (Sequence[hint], (value,)),
    "dict": lambda hint, value: (dict[str, hint], {"$noted": value}),
    "ordered": lambda hint, value: (OrderedDict[int, hint], OrderedDict({2: value, 1: value})),
    "deque": lambda hint, value: (deque[hint], deque([value], 3)),
    "model": lambda hint, value: (model(hint), model(hint).model_construct(item=value)),
    "any": lambda hint, value: (model(Any), model(Any)(item=value)),
    "root": lambda hint, value: (RootModel[hint], RootModel[hint].model_construct(value)),
    "dataclass": lambda hint, value: (record(hint), record(hint)(value)),
}


def published(kind):
    globals()[kind.__name__], kind.__module__ = kind, __name__
    return kind


@cache
def model(hint):
    return published(create_model(f"M{len(globals())}", item=(hint, ...), spare=(int, 0)))


@cache
def record(hint):
    return published(dataclasses.make_dataclass(f"D{len(globals())}", [("item", hint)]))


@cache
def types_for(hint):
    def task(value): ...

    task.__annotations__ = {"value": hint, "return": hint}
    return Types("task", task)


def stored(tree):
    return codec.loads(codec.dumps(tree))


def journeys(hint, value):
    """As a result, as an argument, and as the payload that a send gets after its review."""
    types = types_for(hint)
    yield types.result(stored(types.conform(value)))
    yield types.arguments([stored(codec.encode(value))], {})[0][0]
    yield types.exactly(stored(types.payload([codec.encode(value)], {})))[0][0]


def state(value):
    """All that can be told of a value, which is more than `==` looks at."""
    if isinstance(value, BaseModel):
        held = [dict(value), value.__pydantic_private__, sorted(value.model_fields_set)]
    elif dataclasses.is_dataclass(value):
        held = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, Mapping):
        held = [getattr(value, "default_factory", None), *value.items()]
    elif isinstance(value, list | tuple | deque):
        return type(value), getattr(value, "maxlen", None), [state(item) for item in value]
    else:
        return type(value), repr(value)
    return type(value), state(held)


@st.composite
def annotated_values(draw):
    hint = draw(st.sampled_from(list(KINDS)))
    value = draw(KINDS[hint])
    for shape in draw(st.lists(st.sampled_from(list(SHAPES)), max_size=2, unique=True)):
        hint, value = SHAPES[shape](hint, value)
    return hint, value


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=400,
    suppress_health_check=list(HealthCheck),
)
@given(annotated_values())
def test_any_value_comes_back_with_all_of_its_state(case):
    hint, value = case
    for again in journeys(hint, value):
        assert state(again) == state(value)


class Rounded(BaseModel):
    price: float

    @field_serializer("price")
    def _round(self, price):
        return round(price, 2)


class Guarded(BaseModel):
    _lock = PrivateAttr(default_factory=threading.Lock)


class Seasonal(tzinfo):
    def utcoffset(self, moment):
        return moment and timedelta(hours=moment.month > 6)


@pytest.mark.parametrize(
    ("hint", "value", "named"),
    [
        (Rounded, Rounded(price=1.239), r"Rounded\.price"),
        (Guarded, Guarded(), r"Guarded\._lock"),
        (defaultdict[str, int], defaultdict(lambda: 5), "default_factory"),
        (dict, QueryDict("tag=a&tag=b"), "several values"),
        (re.Pattern, re.compile("a", re.IGNORECASE), "Pattern"),
        (Any, datetime(2030, 1, 1, tzinfo=Seasonal()), "Use a ZoneInfo"),
        (
            Any,
            {Span(1, Tier.GOLD): 1, dataclasses.make_dataclass("Key", [], frozen=True)(): 2},
            "as a key",
        ),
    ],
)
def test_what_would_come_back_changed_is_refused_by_name(hint, value, named):
    with pytest.raises(InvalidValue, match=named):
        types_for(hint).conform(value)


class Encoded(BaseModel):
    text: Base64Str
    retries: int = None


class Stamped(BaseModel):
    at: datetime

    @field_serializer("at")
    def _as_text(self, at):
        return at.isoformat()


class Nested(BaseModel):
    refund: Refund

    @model_validator(mode="before")
    @classmethod
    def _reads_plain_data(cls, data):
        return {"refund": {**data["refund"], "order": data["refund"]["order"].upper()}}


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Encoded, Encoded(text="aGk=")),
        (ChatCompletionMessage, ChatCompletionMessage.construct(role="assistant", novel=1)),
        (Nested, Nested(refund={"order": "a1"})),
        (defaultdict[str, list[int]], defaultdict(list, a=[1])),
        (defaultdict[str, Decimal], defaultdict(Decimal, a=Decimal(1))),
        (Stamped, Stamped(at=datetime(2027, 3, 27, 9, tzinfo=BRUSSELS))),
    ],
)
def test_serializers_validators_and_loose_defaults_are_no_obstacle(hint, value):
    for again in journeys(hint, value):
        assert state(again) == state(value)


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@pytest.mark.parametrize("hint", [ChatCompletionMessage, ParsedChatCompletionMessage])
def test_a_generic_model_whose_parameter_is_still_open_keeps_what_it_holds(hint):
    """OpenAI's `parse()` builds such a one, and the parameter's default would allow only None."""
    kind = ParsedChatCompletionMessage[ResponseFormatT]
    message = kind.construct(role="assistant", parsed=Refund(order="A1"))
    for again in journeys(hint, message):
        assert (again, again.parsed) == (message, Refund(order="A1"))


def test_a_zone_of_dateutil_comes_back_as_the_same_zone():
    moment = datetime(2027, 3, 27, 9, tzinfo=tz.gettz("Europe/Brussels"))
    assert next(journeys(Any, moment)).tzinfo is BRUSSELS


def test_another_model_takes_over_the_unset_fields():
    other = create_model("Other", order=(str, ...), note=(str | None, None))
    [[value], _] = types_for(other).arguments([codec.encode(Refund(order="A1"))], {})
    assert value.model_dump(exclude_unset=True) == {"order": "A1"}


def test_a_subclass_that_is_gone_does_not_arrive_as_its_base():
    text = codec.dumps(codec.encode(PartialRefund(order="A1", cents=5)))
    with pytest.raises(InvalidValue, match="would arrive as a Refund, without cents"):
        types_for(Refund).arguments([codec.loads(text.replace("Partial", "Gone"))], {})


def test_a_bare_tree_is_what_the_first_release_wrote():
    value = {
        Tier.GOLD: (Page[Refund](items=[PartialRefund(order="A1", cents=5)]), {"$noted": 1}),
        "at": {datetime(2027, 3, 27, 9, tzinfo=BRUSSELS), "a"},
    }
    assert codec.bare(codec.encode(value)) == {
        "gold": [{"items": [{"order": "A1", "note": None}]}, {"$noted": 1}],
        "at": {"$set": ["a", {"$datetime": "2027-03-27T09:00:00+01:00"}]},
    }
