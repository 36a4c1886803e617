"""`resolve --each`: a provider's evidence for many operations."""

import json
from pathlib import Path
from uuid import UUID

import pytest

import durable_agent
from durable_agent import Found, SendTask, api
from durable_agent.models import Decision, Operation, Receipt
from tests.conftest import on_sqlite
from tests.support.provider import provider
from tests.support.world import advance, drain, fresh, started

pytestmark = pytest.mark.usefixtures("database")

SAMPLES = Path(__file__).parents[2] / "fixtures/records"


def pay() -> str:
    return f"charge-{provider.call('pay')}"


@pytest.fixture
def unknown(task):
    """Three operations in doubt, whose attempts can no longer land."""
    paying = task(SendTask, pay, review=None, ref=str)
    provider.after("pay", *[TimeoutError()] * 3)
    operations = [started(paying.s()).operations.get() for _ in range(3)]
    advance(200)
    return operations


@pytest.fixture
def resolve(manage, file, unknown, reviewer):
    """In the content, `<1>` stands for the id of the first operation in doubt, and so on."""

    def run(content, *options, name="evidence.csv", user="reviewer"):
        for number, operation in enumerate(unknown, 1):
            content = content.replace(f"<{number}>", str(operation.id))
            content = content.replace(str(UUID(int=number)), str(operation.id))
        given = ("--each", file(content, name), "--user", user, "--note", "Their export.")
        return manage("resolve", *given, *options)

    return run


def results(operations):
    drain()
    return [fresh(one.run).result or fresh(one.run).state for one in operations]


@pytest.mark.parametrize("name", ["evidence.csv", "evidence.ndjson"])
def test_a_file_resolves_each_way_and_a_second_time_changes_nothing(resolve, unknown, name):
    content = (SAMPLES / name).read_text()
    rehearsed = resolve(content, "--dry-run", name=name)
    assert rehearsed.words == "Would resolve 3 operations. 1 abandon 1 happened 1 resend"
    assert (Decision.objects.count(), results(unknown)) == (0, ["blocked"] * 3)

    assert resolve(content, "--json", name=name).json["resolved"] == 3
    assert results(unknown) == ["ch_3Nq8", "charge-4", "failed"]

    receipts = Receipt.objects.count()
    again = resolve(content, name=name)
    assert (again.code, again.words) == (0, "Resolved 0 operations; 3 resolved so already.")
    assert (Receipt.objects.count(), provider.count("pay")) == (receipts, 4)


@on_sqlite
def test_an_old_resend_does_not_apply_to_a_later_attempt(resolve, unknown):
    provider.after("pay", TimeoutError())
    for _ in range(2):
        assert resolve("operation,attempt,resolution\n<1>,1,resend\n").code == 0
        advance(200)
        advance(200)
    assert (fresh(unknown[0]).state, provider.count("pay")) == ("unknown", 4)


@on_sqlite
@pytest.mark.parametrize(
    "content",
    [
        "Idempotency Key;Attempt Number;Reference;Result\n<1>;1.0;007;42\n<1>;1E+00;007;42\n",
        'operation_id,attempt,happened,resend,result\n<1>,1,007,no,"""42"""\n',
        json.dumps({"idempotencyKey": "<1>", "attempt": "1", "effectRef": "007", "result": "42"}),
    ],
)
def test_other_spellings_read_the_same(resolve, unknown, content):
    assert resolve(content, "--json").json["resolved"] == 1
    assert (results(unknown)[0], fresh(unknown[0]).effects) == ("42", ["007"])


@on_sqlite
def test_bad_records_resolve_nothing_and_name_their_lines(resolve):
    findings = {
        "<2>,1,,,": "has no resolution",
        "<2>,1,resend,c-2,": "says happened and resend at once",
        "<2>,1,happened,,": "'ref' is empty",
        "<2>,1,retry,,": "Write 'happened' or 'resend' or 'abandon'",
        "<2>,1,abandon,,ok": "says abandon, but has a result",
        "<2>,1,,N/A,": "'ref' is 'N/A'",
        "<2>,1,,#REF!,": "'ref' is '#REF!'",
        "<2>,1.5,,c-2,": "'attempt' is '1.5'",
        "<2>,1,,1.2E+11,": "saved as a number",
        '<2>,1,,"1,001,234",': "saved as a number",
        "<2>,1,,c-2\u200b,": "does not show",
        "<2>,,,c-2,": "'attempt' is empty",
        "<2>,2,,c-2,": "the last one is 1",
        "<2>,1,,c-2,[1]": "does not fit its annotation",
        "<1>,1,,c-9,": "Line 2 says something else",
        "ch_1,1,,c-2,": "a UUID",
        f"{UUID(int=9)},1,,c-2,": "No operation has",
    }
    for row, finding in findings.items():
        ran = resolve(f"operation,attempt,resolution,ref,result\n<1>,1,,c-1,\n{row}\n")
        assert (ran.code, Decision.objects.count()) == (2, 0), row
        assert "Nothing was resolved" in ran.err
        assert finding in ran.err.partition("line 3: ")[2]


@on_sqlite
def test_the_user_needs_the_permission(resolve, staff):
    staff("intern")
    ran = resolve("operation,attempt,ref\n<1>,1,c-1\n", user="intern")
    assert (ran.code, "may not resolve" in ran.err) == (2, True)


@on_sqlite
def test_evidence_agrees_with_a_webhook_but_ends_no_dispute(resolve, unknown):
    content = "operation,attempt,ref\n<1>,1,c-1\n"
    durable_agent.observe(unknown[0].id, Found("c-1"))
    assert resolve(content, "--json").json["already"] == 1

    durable_agent.observe(unknown[0].id, Found("c-2"))
    assert "is disputed (duplicate)" in resolve(content).err
    assert fresh(unknown[0]).dispute == "duplicate"


@on_sqlite
def test_one_that_changes_after_the_check_is_reported_and_the_rest_go_on(
    resolve, unknown, monkeypatch
):
    real, calls = api.resolve, []

    def racing(operation, **how):
        calls.append(operation)
        if len(calls) == 4:  # The first after the three rehearsals.
            durable_agent.observe(unknown[1].id, Found("c-2"))
        real(operation, **how)

    monkeypatch.setattr(api, "resolve", racing)
    ran = resolve("operation,attempt,abandon\n<1>,1,true\n<2>,1,true\n<3>,1,true\n")

    assert (ran.code, "line 3 changed meanwhile" in ran.out) == (1, True)
    assert [fresh(one).state for one in unknown] == ["abandoned", "done", "abandoned"]


@on_sqlite
def test_the_two_forms_do_not_mix_and_one_can_be_rehearsed(manage, resolve, unknown):
    signed = ("--user", "reviewer", "--note", "Log.", "--abandon")
    assert "Leave out OPERATION" in resolve("operation,attempt\n", "--result", 1).err
    assert "Name the OPERATION and the --attempt" in manage("resolve", unknown[0].id, *signed).err
    ran = manage("resolve", unknown[0].id, "--attempt", 1, *signed, "--dry-run")
    assert "Nothing was changed" in ran.out
    assert Operation.objects.filter(state="unknown").count() == 3
