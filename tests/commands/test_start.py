"""`start`: its input, its keys, and that it is all or nothing."""

import csv
import re
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import AfterValidator

from durable_agent import StepTask, api
from durable_agent.models import Run
from tests.support.world import drain

CHECKOUT = Path(__file__).parents[2]
BANKING = CHECKOUT.parent / "shared/data/banking77/test.csv"
KEYED = ("--key", "ticket:{id}")


@pytest.mark.django_db
def test_it_starts_a_chain_of_short_names_with_one_input(manage):
    ran = manage("start", "triage", "gather", "--input", '{"text": "Hi"}', "--label", "team=cards")
    drain()
    run = Run.objects.get()
    assert ran.out == f"Started the run {run.id}.\n"
    assert (run.title, run.result) == ("triage | gather", {"text": "Hi"})
    assert run.labels == {"team": "cards"}


@pytest.mark.django_db
def test_no_input_is_no_argument_and_null_is_one(manage):
    manage("start", "parrot")
    manage("start", "parrot", "--input", "null")
    assert [run.plan.nodes[0].args for run in Run.objects.order_by("pk")] == [[], [None]]


@pytest.mark.django_db
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["triage"], "missing a required argument: 'ticket'"),
        (["triage", "--input", "Hello"], "--input is not JSON"),
        (["triage", "--input", "{}"], "text: Field required"),
        (["parrot", "--input", "[" * 100_000], "limit of 64 levels"),
        (["parrot", "--each", "absent.csv"], "absent.csv cannot be read: No such file"),
        (["parrot", "--input", '{"id": 1.5}', *KEYED], "it is a float"),
        (["parrot", "--input", '{"id": "1001.0"}', *KEYED], "saved as a decimal number"),
        (["parrot", "--input", '{"id": "1.23457E+11"}', *KEYED], "saved as a decimal number"),
        (["parrot", "--key", "k" * 1_001], "limit of 1,000 characters"),
        *(
            (["parrot", "--input", '{"id": 1}', "--key", key], "is not a template")
            for key in ["{id.real}", "{id[0]}", "{id!r}", "{id:>9999}", "{}", "{id", ""]
        ),
    ],
)
def test_what_cannot_start_says_why(manage, arguments, message):
    ran = manage("start", *arguments)
    assert (ran.code, Run.objects.count()) == (2, 0)
    assert message in ran.err


def test_a_second_import_starts_only_what_is_new(database, manage, file):
    first = manage(
        "start", "triage", "gather", "--each", file("id,text\n1,a\n2,b\n"), *KEYED, "--json"
    )
    again = file("Text;ID\na;1\nb;2\nc;3\nc;3\n")
    second = manage("start", "triage", "gather", "--each", again, *KEYED, "--json")
    assert (first.json["new"], first.json["existing"]) == (2, 0)
    assert (second.json["new"], second.json["existing"], Run.objects.count()) == (1, 3, 3)
    assert second.json["runs"][0] == {**first.json["runs"][0], "key": "ticket:1", "new": False}
    third = manage("start", "triage", "gather", "--each", again, *KEYED)
    assert third.out == "Started 0 new runs; 4 existed already.\n"


@pytest.mark.django_db
def test_a_key_can_be_made_of_a_lone_value(manage):
    arguments = ("start", "inbox.tasks.fetch", "--input", "7", "--key", "{{t}}:{ticket_id}")
    manage(*arguments)
    assert Run.objects.get().key == "{t}:7"
    assert manage(*arguments).out.startswith("Started nothing")


def test_other_content_under_a_stored_key_starts_nothing(database, manage, file):
    manage("start", "triage", "--each", file("id,text\n2,b\n"), *KEYED)
    ran = manage("start", "triage", "--each", file("id,text\n1,a\n2,changed\n3,c\n"), *KEYED)
    assert (ran.code, Run.objects.count()) == (2, 1)
    assert f"line 3: The key 'ticket:2' already started the run {Run.objects.get().id}" in ran.err


@pytest.mark.django_db
def test_every_bad_record_is_named_by_its_physical_line(manage, file):
    records = file('id,text\n1,"a\n\nb"\n\n,c\n1,d\n4,\n ,e\n')
    ran = manage("start", "triage", "--each", records, *KEYED)
    assert (ran.code, Run.objects.count()) == (2, 0)
    assert "lines 6, 9: --key needs the field 'id', which is missing or empty" in ran.err
    assert "line 7: The key 'ticket:1' is also that of line 2" in ran.err
    assert "line 8: The argument 'ticket'" in ran.err


@pytest.mark.django_db
def test_the_list_of_bad_records_is_bounded(manage, file):
    records = file("id,text\n" + "".join(f"{n},a\n{n},b\n" for n in range(100)))
    ran = manage("start", "triage", "--each", records, *KEYED)
    assert len(ran.err.splitlines()) == 12
    assert ran.err.endswith("and 85 more: bad too.")


@pytest.mark.django_db
def test_a_validator_that_raises_is_a_finding(manage, file, task):
    def divide(number: Annotated[int, AfterValidator(lambda number: 1 // number)]):
        return number

    task(StepTask, divide)
    ran = manage("start", "divide", "--each", file("number\n1\n0\n"))
    assert re.search("line 3: .*ZeroDivisionError", ran.err)


def test_an_interrupt_half_way_leaves_nothing(database, manage, file, monkeypatch):
    start = api.start

    def start_once(*args, **kwargs):
        if Run.objects.exists():
            raise KeyboardInterrupt
        return start(*args, **kwargs)

    monkeypatch.setattr(api, "start", start_once)
    ran = manage("start", "triage", "--each", file("text\na\nb\n"))
    assert (ran.code, Run.objects.count()) == (130, 0)


@pytest.mark.django_db
@pytest.mark.parametrize("content", ["text\nHi\n", '{"text": "Hi"}\n'])
def test_standard_input_is_read_in_either_format(manage, file, monkeypatch, content):
    with file(content).open() as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        manage("start", "triage", "--each", "-")
    assert Run.objects.get().plan.nodes[0].args == [{"text": "Hi"}]


@pytest.mark.django_db
@pytest.mark.skipif(not BANKING.exists(), reason="the public data set BANKING77 is absent")
def test_real_messages_are_imported_whole(manage):
    with BANKING.open(newline="", encoding="utf-8") as source:
        expected = list(csv.DictReader(source))
    ran = manage("start", "triage", "--each", BANKING, "--json")
    stored = [run.plan.nodes[0].args[0] for run in Run.objects.order_by("pk")]
    assert ran.json["new"] == len(expected) == 3_080
    assert stored == expected
