from __future__ import annotations

import html
from collections.abc import Iterable
from decimal import Decimal
from enum import Enum
from typing import TYPE_CHECKING, Annotated, TypedDict

import pytest
from django.core.validators import validate_email
from django.utils.safestring import SafeString, mark_safe
from django.utils.translation import gettext_lazy
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, HttpUrl, SecretStr

from durable_agent import InvalidValue, codec
from durable_agent.codec import Types

if TYPE_CHECKING:
    from nowhere import Unseen

text = st.text(st.characters(), max_size=5).filter(
    lambda value: value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass") == value
)
leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.decimals(allow_nan=False),
    st.uuids(),
    st.datetimes(),
    st.dates(),
    st.times(),
    st.timedeltas(),
    st.binary(max_size=5),
    text,
    st.sampled_from(["$dict", "$set", "$decimal", "__type__"]),
)
values = st.recursive(
    leaves | st.sets(st.integers() | text, max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(leaves, inner, max_size=3),
    max_leaves=12,
)


def round_trip(value):
    return codec.decode(codec.loads(codec.dumps(codec.encode(value))))


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(values)
def test_any_value_comes_back_equal_from_ascii_text(value):
    assert round_trip(value) == value
    assert codec.dumps(codec.encode(value)).isascii()


def test_key_order_is_kept_but_does_not_change_the_hashed_text():
    assert list(round_trip({"b": 1, "a": 2})) == ["b", "a"]
    assert codec.canonical({"b": 1, "a": 2}) == '{"a":2,"b":1}'


def test_djangos_strings_become_plain_ones():
    assert not isinstance(codec.encode(mark_safe("<b>")), SafeString)
    assert codec.encode(gettext_lazy("Hello")) == "Hello"


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def test_the_depth_limit_is_exact_and_named():
    assert round_trip(nested(64)) == nested(64)
    cycle = []
    cycle.append(cycle)
    for value in (nested(65), nested(100_000), cycle):
        with pytest.raises(InvalidValue, match="limit of 64 levels"):
            codec.encode(value)


def test_the_size_limit_is_exact_and_named(configure):
    configure(MAX_VALUE_BYTES=1000)
    assert round_trip("a" * 998) == "a" * 998
    bomb = [0] * 100
    for _ in range(20):
        bomb = [bomb] * 100
    for value in ("a" * 999, "é" * 200, bomb):
        with pytest.raises(InvalidValue, match="limit of 1,000 bytes"):
            round_trip(value)


@pytest.mark.parametrize(
    "value", [object(), SecretStr("key"), 10**5000, iter(int, 1)], ids=lambda v: type(v).__name__
)
def test_what_would_not_come_back_is_refused(value):
    with pytest.raises(InvalidValue, match="The input holds a"):
        codec.encode({"nested": value}, "The input")


class Tone(Enum):
    WARM = "warm"


class Letter(BaseModel):
    model_config = ConfigDict(strict=True)

    sender: str = Field(alias="from")
    tone: Tone
    link: HttpUrl
    fees: tuple[Decimal, ...]


class Row(TypedDict):
    id: int


def test_annotations_restore_what_json_loses():
    def task(letter: Letter, *more: Tone, row: Row, later: Unseen, **rest: Decimal): ...

    letter = Letter(
        **{"from": "ada"}, tone=Tone.WARM, link=HttpUrl("https://example.com"), fees=(Decimal(1),)
    )
    types = Types("task", task)
    trees = codec.encode([letter, Tone.WARM]), {"row": {"id": 1}, "later": "x", "fee": "1.5"}
    expected = (letter, Tone.WARM), {"row": {"id": 1}, "later": "x", "fee": Decimal("1.5")}
    assert types.arguments(*trees) == expected
    assert types.arguments(*types.spread(types.payload(*trees))) == expected


def test_loose_signatures_make_a_payload():
    def task(to: Iterable[str], cc: str = None, marker=object(), urgent: bool = False): ...  # noqa: B008, RUF013

    types = Types("task", task)
    payload = types.payload([["ada"]], {})
    assert payload == {"to": ["ada"], "cc": None, "urgent": False}
    assert types.spread(payload) == ([["ada"], None], {"urgent": False})


def test_a_constraint_is_named_without_the_value():
    def task(pin: Annotated[str, Field(max_length=4)]): ...

    with pytest.raises(InvalidValue, match=r"'pin' of task.*at most 4") as raised:
        Types("task", task).arguments(["12345"], {})
    assert "12345" not in str(raised.value)


def test_a_stored_argument_that_the_task_no_longer_takes_is_not_dropped():
    def task(order: int): ...

    with pytest.raises(InvalidValue, match="no longer takes amount"):
        Types("task", task).spread({"order": 1, "amount": 5})


class Charge(BaseModel):
    amount: int
    dry_run: bool = Field(default=False, exclude=True)


class Refund(Charge):
    reason: str = ""


class Batch(BaseModel):
    moves: list[Refund | Charge]


class Escaped(BaseModel):
    body: Annotated[str, AfterValidator(html.escape)]


def test_a_validator_that_changes_its_own_output_is_refused():
    def task(reply: Escaped) -> Escaped: ...

    types = Types("task", task)
    for use in (
        lambda: types.conform(Escaped(body="&")),
        lambda: types.payload([{"body": "&"}], {}),
    ):
        with pytest.raises(InvalidValue, match=r"changed anew|Escaped\.body would not come back"):
            use()


def test_models_that_look_alike_are_refused_where_one_would_become_the_other():
    def confused(batch: Batch): ...

    def clear(move: Charge | Refund): ...

    with pytest.raises(InvalidValue, match="a Charge looks like a Refund"):
        Types("task", confused).arguments([{"moves": []}], {})
    for move in (Charge(amount=1), Refund(amount=1)):
        assert Types("task", clear).arguments([codec.encode(move)], {}) == ((move,), {})


def test_an_excluded_field_is_refused_once_it_is_set():
    assert codec.decode(codec.encode(Charge(amount=1))) == {"amount": 1}
    with pytest.raises(InvalidValue, match=r"excluded field Charge\.dry_run"):
        codec.encode(Batch(moves=[Charge(amount=1, dry_run=True)]))


def test_whatever_a_validator_raises_is_an_invalid_value():
    def task(address: Annotated[str, AfterValidator(validate_email)]): ...

    with pytest.raises(InvalidValue, match="valid email"):
        Types("task", task).arguments(["nobody"], {})


def test_an_unannotated_default_arrives_as_itself():
    def task(tone=Tone.WARM, sizes=(1, 2)): ...

    types = Types("task", task)
    assert types.exactly(types.payload([], {})) == ((Tone.WARM, (1, 2)), {})
