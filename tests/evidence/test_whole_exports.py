"""An export that has lost any part of itself is not taken for a whole one."""

import io
import json
from base64 import b64decode

import pytest

import durable_agent
from durable_agent import Found, InvalidValue, SendTask
from durable_agent.evidence import keys, lines
from durable_agent.evidence.chains import Chains
from durable_agent.evidence.ledger import Ledger
from durable_agent.evidence.receipts import seal
from durable_agent.models import Receipt
from tests.support.world import started

pytestmark = pytest.mark.django_db(transaction=True)


def pay(amount: int) -> str:
    return f"charge-{amount}"


@pytest.fixture
def send(task):
    """Makes a run with three receipts."""
    sender = task(SendTask, pay, review=None, ref=str)
    return lambda amount, **options: started(sender.s(amount), **options)


@pytest.fixture
def export(manage):
    return lambda *filters: manage("export", "receipts", *filters).out.splitlines(keepends=True)


@pytest.fixture
def verify(manage, offline, saved):
    pem = saved(manage("export", "keys").out)
    return lambda parts, *options: offline("verify", saved("".join(parts)), "--keys", pem, *options)


def sign_as_the_first_release(run):
    previous = None
    for receipt in run.receipts.all():
        statement = json.loads(b64decode(json.loads(receipt.envelope)["payload"]))
        [subject], said = statement["subject"], statement["predicate"] | {"previous": previous}
        del said["version"]
        envelope, previous = seal(subject["name"], subject["digest"]["sha256"], said, keys.signer())
        Receipt.objects.filter(pk=receipt.pk).update(envelope=envelope, hash=previous)


@pytest.fixture(params=["new receipts", "old receipts"])
def whole(request, send, export):
    for run in (send(1), send(2)):
        if request.param == "old receipts":
            sign_as_the_first_release(run)
    return export()


def test_a_whole_export_says_what_it_is(whole, verify):
    ran = verify(whole, "--json")
    [summary] = ran.json["summaries"]
    assert (ran.code, ran.json["incomplete"], ran.json["receipts"]) == (0, None, 6)
    assert (summary["runs"], summary["receipts"], summary["filtered"]) == (2, 6, False)
    assert f"the whole export of every run, made at {summary['at']}" in verify(whole).words


def test_no_line_can_be_removed_and_neither_end_cut_off(whole, verify):
    for at in range(1, len(whole)):
        for rest in (whole[:at], whole[at:], whole[:at] + whole[at + 1 :]):
            ran = verify(rest)
            assert (ran.code, "all verify" in ran.out) == (1, False), at
    assert "opens on line 1 has no summary: it was cut short" in verify(whole[:4]).words


def test_a_cut_at_any_byte_fails(send, export):
    """Below the command, and on old receipts, where only the opening line gives a cut away."""
    sign_as_the_first_release(send(1))
    text, trusted = "".join(export()).rstrip("\n"), keys.trusted()

    def passes(part):
        chains = Chains(trusted)
        checked = list(chains.check(lines.numbered(io.StringIO(part))))
        return not (any(one.problem for one in checked) or chains.completeness.problem)

    assert [size for size in range(1, len(text) + 1) if passes(text[:size])] == [len(text)]


def test_a_run_cannot_be_removed_added_or_exchanged(whole, send, export, verify):
    send(3)
    opening, *receipts, summary = whole
    third = export()[7:10]
    for changed, finding in [
        ([opening, *receipts[:3], summary], "6 receipts of 2 runs, but the file has 3 receipts"),
        ([opening, *receipts, *third, summary], "but the file has 9 receipts of 3 runs"),
        ([opening, *receipts[:3], *third, summary], "signed for other lines"),
        ([*whole, *third], "No signed summary covers the receipt on line 9"),
    ]:
        ran = verify(changed)
        assert (ran.code, ran.err) == (1, "The file is not a whole export.\n")
        assert finding in ran.words


def test_a_summary_belongs_to_its_own_opening(whole, export, verify):
    assert "signed for other lines" in verify([*whole[:-1], export()[-1]]).words


def test_new_receipts_do_not_pass_for_an_old_export(send, export, verify):
    send(1)
    ran = verify(export()[1:-1])
    assert (ran.code, "No signed summary covers the receipt on line 1" in ran.words) == (1, True)


def test_an_export_of_the_first_release_verifies_and_claims_no_more(send, verify):
    sign_as_the_first_release(run := send(1))
    old = [f"{one.envelope}\n" for one in run.receipts.all()]
    ran = verify(old, "--require-closed")
    assert (ran.code, "nothing shows whether runs were removed" in ran.words) == (0, True)
    assert verify(old, "--json").json["summaries"] == []


def test_filtered_exports_say_so_and_can_be_joined(send, export, verify):
    send(1, labels={"team": "a"}), send(2, labels={"team": "b"})
    first, second = export("--label", "team=a"), export("--label", "team=b")
    ran = verify(first + second, "--json")
    assert (ran.code, [one["filtered"] for one in ran.json["summaries"]]) == (0, [True, True])
    assert verify(first[:-1] + second).code == 1


def test_an_opening_is_no_receipt(send, export, manage):
    send(1).receipts.filter(sequence=1).update(envelope=export()[0])
    assert "it is signed, but it is not a receipt" in manage("verify").words


class TestALedger:
    @pytest.fixture
    def ledger(self, send, manage):
        """Its last row is the one that shows a duplicate."""
        send(1)
        durable_agent.observe(send(2).operations.get().id, Found("charge-again"))
        return manage("export", "ledger").out.splitlines(keepends=True)

    def test_no_row_can_be_removed(self, ledger, offline, saved):
        for at in range(len(ledger)):
            ran = offline("audit", saved("".join(ledger[:at] + ledger[at + 1 :])))
            assert (ran.code, "only a part of an export" in ran.err) == (2, True), at

    def test_a_cut_at_any_byte_is_refused(self, ledger):
        text = "".join(ledger).rstrip("\n")
        for size in range(len(text)):
            with pytest.raises(InvalidValue):
                Ledger.read(io.StringIO(text[:size]))

    def test_rows_may_be_reordered_and_joined_by_others(self, ledger, offline, saved):
        theirs = '{"type": "effect", "operationId": "theirs", "effectRef": "x"}\n'
        ran = offline("audit", saved("".join([*ledger[::-1], theirs])))
        assert "3 operations: 1 duplicate, 2 healthy." in ran.out

    @pytest.mark.parametrize(("count", "code"), [(5.0, 1), (6.0, 2), (4.5, 2), ("n/a", 2)])
    def test_it_may_pass_through_a_data_frame(self, ledger, offline, saved, count, code):
        rows = [{"exportBegins": None, "exportRows": None, **json.loads(one)} for one in ledger]
        rows[-1]["exportRows"] = count
        assert offline("audit", saved("\n".join(map(json.dumps, rows)))).code == code
