"""Files as people save and type them: read as a clean one is, or refused with the cause."""

import csv
from pathlib import Path

import pytest
from pydantic import BaseModel, Field

from durable_agent import StepTask
from durable_agent.models import Run
from tests.commands.tasks import Ticket

pytestmark = pytest.mark.django_db

SAMPLES = Path(__file__).parents[2] / "fixtures/records"


@pytest.fixture
def read(manage, file):
    """The arguments that a file gives to a task."""

    def start(content, *options, task="triage", name="records.csv"):
        ran = manage("start", task, "--each", file(content, name), *options, "--json")
        assert ran.code == 0, ran.err
        return [Run.objects.get(pk=one["id"]).plan.nodes[0].args[0] for one in ran.json["runs"]]

    return start


@pytest.fixture
def refusal(manage, file):
    def start(content, *, task="triage", name="records.csv"):
        ran = manage("start", task, "--each", file(content, name))
        assert (ran.code, Run.objects.count()) == (2, 0)
        return ran.err

    return start


def test_the_samples_hold_the_same_tickets_in_both_formats(read):
    from_csv, from_ndjson = (
        [Ticket(**one) for one in read((SAMPLES / name).read_bytes(), name=name)]
        for name in ("tickets.csv", "tickets.ndjson")
    )
    assert from_csv == from_ndjson
    assert from_csv[2] == Ticket(id="1003", text="Hello,\nmy café was charged €5; why?", priority=2)


@pytest.mark.parametrize(
    "content",
    [
        'id,text\n1,"a, b;\nc"\n2,d\n',
        'id;text\n1;"a, b;\nc"\n2;d',
        'id\ttext\n1\t"a, b;\nc"\n2\td\n',
        'id|text\n1|"a, b;\nc"\n2|d\n',
        '\ufeffid,text\r\n1,"a, b;\r\nc"\r\n2,d\r\n',
        'id,text\r1,"a, b;\rc"\r2,d\r',
        ' ID , Text \n1 , "a, b;\nc"\n2, d \n',
        '\n,\nid,text\n\n1,"a, b;\nc"\n,\n  \n2,d\n,\n',
        'id,text,,\n1,"a, b;\nc",,\n2,d,,\n',
        'id,text\n1,"a, b;\nc",\n2,d,\n',
        ',id,text\n,1,"a, b;\nc"\n,2,d\n',
        'Tickets, March\nExported by Ada\n\nid,text\n1,"a, b;\nc"\n2,d\n',
        'Tickets;\n;\nid;text\n1;"a, b;\nc"\n2;d\n',
        'sep=:\nid:text\n1:"a, b;\nc"\n2:d\n',
        'id,text,Priority,opened at,tags\n1,"a, b;\nc",,,\n2,d, ,,\n',
        '\ufeff{"ID": "1", "Text": "a, b;\\nc"}\r\n\r\n{"id": "2", "text": "d"}',
    ],
)
def test_a_saved_or_typed_file_reads_as_a_clean_one(read, content):
    expected = [{"id": "1", "text": "a, b;\nc"}, {"id": "2", "text": "d"}]
    assert read(content, "--key", "{Id}") == expected


def test_a_single_column_is_never_split(read):
    assert [one["text"] for one in read((SAMPLES / "messages.csv").read_bytes())] == [
        "Where is my card?",
        "Hello, I paid twice, and nothing came.",
        "The fee was €5; why?",
        'It says "pending", still.',
    ]
    assert read("Inbox\ntext\na,b\nc,d\n") == [{"text": "a,b"}, {"text": "c,d"}]


def test_spaces_inside_quotes_are_kept(read):
    assert read('id,email,text\n"""1", a@b.c , " x "\n') == [
        {"id": '"1', "email": "a@b.c", "text": " x "}
    ]


def test_what_is_passed_over_is_said(manage, file):
    ran = manage("start", "triage", "--each", file("Inbox\ntext,mail\na,b\n"))
    assert "Skipped line 1, above the header: 'Inbox'" in ran.err
    assert "triage has no field for 'mail'" in ran.err


def test_the_annotation_decides_what_a_record_becomes(read):
    assert read("Ticket ID,note\n7,x\n", task="inbox.tasks.fetch") == ["7"]
    assert read('7\n{"ticket_id": 8}\n', task="inbox.tasks.fetch", name="a.ndjson") == [7, 8]
    orders = read("Order-ID,Coupon\n7,\n", task="shop.tasks.fetch")
    assert orders == [{"order_id": "7", "coupon": None}]
    assert read("A;b c\n1;\n", task="parrot") == [{"A": "1", "b c": ""}]
    assert read('text,tags\na,"[""x""]"\n') == [{"text": "a", "tags": ["x"]}]


def test_a_column_may_be_named_by_its_alias(read, task):
    class Mail(BaseModel):
        sender: str = Field(alias="from")

    def receive(mail: Mail):
        return mail.sender

    task(StepTask, receive)
    assert read("From\nada\n", "--key", "{from}", task="receive") == [{"sender": "ada"}]


@pytest.mark.parametrize(
    ("content", "finding"),
    [
        ("", "holds no records"),
        ("text\n\n", "holds no records"),
        (",,\n", "line 1: The file has no header"),
        ("id,message\n1,a\n", "line 1: No header has 'text'"),
        ("a,b\nc,d\ntext,e\nf,g\n", "line 3: This looks like the header"),
        ("id,text;email\n1,a;b\n", "No header has 'text'"),
        ("text,a;text\nx,y;z\n", "more than one separator"),
        ("text,Text\na,b\n", "line 1: The columns 'text' and 'Text' name the same field"),
        ("id,text\n1,a\n2,b, c\n", "line 3: The row has 3 cells, and the header has 2"),
        ("id,text,email\n1,a,\n2,b, c,\n", "line 3: The row has 4 cells"),
        ('id,text\n1,"a\nb"\n2\n', "line 4: The row has 1 cell"),
        ("id,text,\n1,a, b\n", "line 2: Column 3 has a value, but no name"),
        ("id,text\n1,a\nid,text\n2,b\n", "line 3: The row repeats the header"),
        ('text\na\n"b\nc\n', "line 3: A double quote opens a cell and is never closed"),
        ('id,text\n1,"a\n2,b\n3,"c"\n', "line 2: A double quote opens a cell and closes on line 4"),
        ("```csv\ntext\na\n```\n", "Markdown fence"),
        ("text,amount\na,NaN\n", "line 2: 'amount' is 'NaN'"),
        ("text;amount\na;1.250\n", "Write 1250 or 1.2500"),
        ("text,priority\na,1.000\n", "thousands or decimals"),
        ("id,text\n1001.0,a\n", "line 2: 'id' is '1001.0', which looks like an id"),
        ("text,amount\na,1\nb,2\nTotal,3\n", "line 4: The last row, 'Total', looks like the sum"),
        ("text,opened_at\na,45000\n", "not a date"),
        (f"text,priority\na,{'9' * 5_000}\n", "line 2: The argument 'ticket'"),
        ("id,text\n" + "a," * 16_384, "line 2: The row is over the limit of 16,384 columns"),
        ("a" * 100_001, "line 1: The header is longer than the limit of 100,000 characters"),
        (b"text\n" + b"a\n" * 9_000 + b"caf\xe9\n", "line 9002: The file is not UTF-8"),
        ("text\na\n".encode("utf-16"), "line 1: The file is not UTF-8"),
        ("text\na\n".encode("utf-16-le"), "line 1: The file is not UTF-8"),
        ('{"text": "a"}\n\n{"text": "b",}\n', "line 3: The record is not JSON"),
        ('[{"text": "a"}]', "NDJSON has one whole record on each line"),
        ('{\n"text": "a"\n}\n', "NDJSON has one whole record on each line"),
        ('{"text": "a", "text": "b"}', "the field 'text' twice"),
        ('{"text": "a", "Text": "b"}', "name the same field"),
        ('{"text": "a", "amount": NaN}', "not a finite number"),
        ('{"text": "a", "amount": 1e999}', "not a finite number"),
        (f'{{"text": "a", "priority": {"9" * 5_000}}}', "limit of 4,000 digits"),
        ('{"a":' * 65 + "1" + "}" * 65, "limit of 64 levels"),
        ('{"a":' * 100_000, "limit of 64 levels"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_file_that_could_be_misread_is_refused_with_the_cause(refusal, content, finding):
    assert finding in refusal(content)


def test_with_no_field_names_to_go_by_a_title_is_refused(refusal):
    assert "could be a title" in refusal("Tickets\nid,text\n1,a\n", task="parrot")


@pytest.mark.parametrize(
    "content",
    [
        "text\n" + "a" * 2_000,
        'text\n"' + "a\n" * 2_000,
        "text\n" + "é" * 200,  # Six bytes each, as JSON.
        '{"text": "a"}\n{"text": "' + "a" * 2_000 + '"}',
    ],
    ids=["cell", "open quote", "escapes", "ndjson"],
)
def test_a_record_over_the_size_limit_is_refused_with_it(refusal, configure, content):
    configure(MAX_VALUE_BYTES=1_000)
    said = refusal(content)
    assert "line 2: " in said
    assert "limit of 1,000 bytes" in said


def test_a_cell_may_be_larger_than_the_csv_modules_own_limit(read):
    limit = csv.field_size_limit()
    assert read("text\n" + "a" * (limit + 1)) == [{"text": "a" * (limit + 1)}]
    assert csv.field_size_limit() == limit
