"""Numbers, dates, booleans and choices as people write them: the clean value, or the cause."""

import csv
import random
import re
from collections import Counter
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import IntEnum
from io import StringIO
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, BeforeValidator, Field

from durable_agent import SendTask, StepTask
from durable_agent.models import Run
from tests.support.world import drain, fresh, started

pytestmark = pytest.mark.django_db(transaction=True)

REFUNDS = Path(__file__).parents[2] / "fixtures/refunds.csv"


class Claim(BaseModel):
    id: str
    charge: str
    amount: Decimal = Field(gt=0, decimal_places=2)
    currency: Literal["eur", "gbp", "usd"]


class Level(IntEnum):
    LOW = 1
    HIGH = 2


@pytest.fixture
def start(manage, file, task):
    """Starts a task that takes `kind` on a file. Gives the command's outcome, and what it got."""

    def run(kind, content, *options, name="records.csv"):
        got = []

        def take(value) -> None:
            got.append(value)

        take.__annotations__["value"] = kind
        task(StepTask, take)
        ran = manage("start", "take", "--each", file(content, name), *options)
        drain()
        return ran, got

    return run


def column(cells, separator):
    text = StringIO()
    csv.writer(text, delimiter=separator).writerows([["value", "note"], *([c, "a"] for c in cells)])
    return text.getvalue()


def test_refunds_from_a_european_spreadsheet_are_those_of_the_clean_file(start):
    clean = REFUNDS.read_text()
    saved = re.sub(r"\.(?=\d)", ",", clean.replace(",", ";"))
    saved = saved.replace("usd", "USD").replace("eur", "Eur")

    _, claims = start(Claim, saved, "--key", "{id}")
    again, _ = start(Claim, clean, "--key", "{id}")

    assert sorted(claims, key=lambda one: one.id) == [
        Claim(**row) for row in csv.DictReader(StringIO(clean))
    ]
    assert "Started 0 new runs; 6 existed already." in again.out


@pytest.mark.parametrize(
    ("kind", "separator", "cells"),
    [
        (float, ";", {"24,90": 24.9, "1.250": 1250, "1,250": 1.25, "1.250.000,5": 1250000.5}),
        (float, ";", {"24.90": 24.9, "1.250": 1.25}),
        (float, ",", {"1,250.75": 1250.75, "1,250": 1250, "1.250": 1.25, "12,34,567": 1234567}),
        (float, ",", {"24,90": 24.9, "1.250": 1250}),
        (float, ",", {"1.234": 1.234}),
        (float, "\t", {"0,125": 0.125, "1\u202f250,5": 1250.5, "1\u2019250.5": 1250.5}),
        (float, ";", {"(3,5)": -3.5, "4,5-": -4.5, "\u22125": -5, "\uff16": 6, "1,5E+3": 1500}),
        (int, ",", {"1,200": 1200, "3,000": 3000}),
        (int, ";", {"1.200": 1200, "3.000": 3000, "12,0": 12}),
        (date, ",", {"01/02/2024": date(2024, 2, 1), "25/03/2024": date(2024, 3, 25)}),
        (date, ",", {"1/2/2024": date(2024, 1, 2), "3/25/2024": date(2024, 3, 25)}),
        (date, ";", {"01.02.2024": date(2024, 2, 1), "2024/3/4": date(2024, 3, 4)}),
        (date, ",", {"1-Feb-2024": date(2024, 2, 1), "Sept. 3rd, 2024": date(2024, 9, 3)}),
        (datetime, ",", {"5/5/2024 12:05 AM": datetime(2024, 5, 5, 0, 5)}),
        (datetime, ";", {"1.2.2024 9:30 +01:00": datetime.fromisoformat("2024-02-01T08:30Z")}),
        (time, ",", {"2:30 pm": time(14, 30), "9:05": time(9, 5)}),
        (bool, ";", {"WAHR": True, "Faux": False, "x": True, "No.": False, "TRUE": True}),
        (Literal["gift_cards", "usd"], ",", {"Gift cards": "gift_cards", "USD.": "usd"}),
        (Literal[1, 2], ",", {"2": 2}),
        (Level, ";", {"2,0": Level.HIGH}),
        (int | Literal["all"], ",", {"ALL": "all", "1 000": 1000}),
        (str, ";", {"24,90": "24,90", "1.250": "1.250", "01/02/2024": "01/02/2024"}),
    ],
    ids=lambda value: ascii(next(iter(value))) if isinstance(value, dict) else "",
)
def test_a_column_gives_the_values_that_were_meant(start, kind, separator, cells):
    ran, got = start(kind, column(cells, separator))
    assert (ran.code, Counter(got)) == (0, Counter(cells.values()))


@pytest.mark.parametrize(
    ("kind", "separator", "cells", "fix"),
    [
        (Decimal, ";", ["1.234", "7"], "the dot could mark thousands or decimals. Write 1234 or"),
        (Decimal, ";", ["1,234"], "the comma could mark thousands or decimals. Write 1234 or"),
        (Decimal, ",", ["1.234", "1,5", "2.5"], "Write 1234 or 1.2340"),
        (int, ";", ["1,200"], "Write 1200 or"),
        (int, ",", ["1.500"], "Write 1500 or"),
        (Decimal, ";", ["€24,90"], "with no currency or unit"),
        (Decimal, ";", ["12,34,5"], "not a number"),
        (Decimal, ";", ["10²"], "not a number"),
        (Decimal, ";", ["2 5"], "not a number"),
        (date, ";", ["01/02/2024", "2024-03-25"], "Write 2024-01-02 or 2024-02-01"),
        (date, ",", ["01/02/2024", "25/03/2024", "03/25/2024"], "Write 2024-01-02 or 2024-02-01"),
        (date, ",", ["01.02.2024", "3/25/2024"], "Write 2024-01-02 or 2024-02-01"),
        (date, ",", ["25/03/24"], "with its year in full"),
        (date, ",", ["30.02.2024"], "not a date"),
        (datetime, ",", ["25/03/2024 9:00 CET"], "with an offset"),
        (time, ",", ["13:00 am"], "time cannot be read"),
        (bool, ",", ["maybe"], "Write true or false"),
        (Literal["A", "B"], ",", ["a-"], "none of its choices. Write 'A' or 'B'"),
        (Literal["mW", "MW", "kW"], ",", ["mw"], "several of its choices. Write 'mW' or 'MW'."),
    ],
    ids=lambda value: ascii(value[0]) if isinstance(value, list) else "",
)
def test_what_is_unclear_is_refused_with_its_line_and_fix(start, kind, separator, cells, fix):
    ran, got = start(kind, column(cells, separator))
    assert (ran.code, got) == (2, [])
    assert f"line 2: 'value' is {cells[0]!r}, " in ran.err
    assert fix in ran.err


def test_no_locales_numbers_or_dates_are_misread(start):
    class Line(BaseModel):
        number: int
        amount: Decimal
        day: date

    chance, read = random.Random(21), 0
    for _ in range(40):
        mark, gap = chance.choice([(".", ","), (".", ""), (",", "."), (",", " "), (",", "")])
        layout = chance.choice(["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%b %d, %Y"])
        lines = [
            Line(
                number=number,
                amount=Decimal(chance.randrange(10 ** chance.randint(1, 8))).scaleb(
                    -chance.choice([0, 2, 3])
                ),
                day=date(2024, 1, 1) + timedelta(chance.randrange(366)),
            )
            for number in range(2)
        ]
        marks = str.maketrans({".": mark, ",": gap})
        rows = [f"{x.number};{f'{x.amount:,}'.translate(marks)};{x.day:{layout}}" for x in lines]
        ran, got = start(Line, "\n".join(["number;amount;day", *rows]))
        assert sorted(got, key=lambda one: one.number) == lines or " could " in ran.err, rows
        read += bool(got)
    assert read > 20


def test_a_validator_that_reads_a_notation_itself_gets_the_text_as_written(start):
    def german(text):
        return text.replace(".", "").replace(",", ".") if isinstance(text, str) else text

    class Price(BaseModel):
        amount: Annotated[Decimal, BeforeValidator(german)]
        currency: Literal["eur"]
        is_net: bool

    _, [price] = start(Price, "amount;currency;is_net\n24,90;EUR;YES\n")

    assert (price.amount, price.currency) == (Decimal("24.90"), "eur")
    assert Run.objects.get().plan.nodes[0].args[0]["is_net"] == "YES"


def test_a_choice_picks_its_member_of_a_union_in_ndjson_too(start):
    class Card(BaseModel):
        by: Literal["card"]

    class Cash(BaseModel):
        by: Literal["cash"]

    payment = Annotated[Card | Cash, Field(discriminator="by")]
    assert start(payment, '{"by": "Card"}', name="a.ndjson")[1] == [Card(by="card")]


def test_a_providers_evidence_is_read_in_the_same_way(manage, file, task, provider, reviewer):
    def pay() -> Decimal:
        provider.call("pay")

    provider.after("pay", TimeoutError())
    run = started(task(SendTask, pay, review=None).s())

    def resolve(result):
        header = "operation;attempt;resolution;resend;ref;result"
        evidence = file(f"{header}\n{run.operations.get().pk};1,0;Happened.;FALSCH;p-1;{result}")
        return manage("resolve", "--each", evidence, "--user", "reviewer", "--note", "Their log.")

    assert "line 2: 'result' is '1.250', where the dot could mark" in resolve("1.250").err
    assert resolve("1.250,50").code == 0
    drain()
    assert fresh(run).result == Decimal("1250.50")
