"""Exported receipts and disclosures, checked with no database."""

import json
from base64 import b64decode, b64encode

import pytest
from cryptography.hazmat.primitives import serialization

import durable_agent
from durable_agent import Found, Refused, SendTask
from durable_agent.evidence import keys
from tests.conftest import on_sqlite
from tests.site.tasks import main_job
from tests.support.world import approved, drain, started

pytestmark = [on_sqlite, pytest.mark.usefixtures("database")]


@pytest.fixture
def exported(manage):
    return lambda: manage("export", "receipts").out.splitlines(keepends=True)


@pytest.fixture
def verify(manage, offline, saved, exported):
    def run(lines=None, *options, pem=None):
        receipts = saved("".join(exported() if lines is None else lines))
        pem = manage("export", "keys").out if pem is None else pem
        return offline("verify", receipts, "--keys", saved(pem), *options)

    return run


@pytest.fixture
def sent(reviewer):
    return approved(started(main_job()), reviewer)


def edited(line):
    envelope = json.loads(line)
    payload = b64decode(envelope["payload"]).replace(b"reviewer", b"somebody")
    return json.dumps({**envelope, "payload": b64encode(payload).decode()}) + "\n"


def test_runs_may_be_interleaved(sent, reviewer, verify, exported, manage, saved):
    approved(started(main_job()), reviewer)
    opening, *lines, summary = exported()
    mixed = [line for pair in zip(lines[:6], lines[6:], strict=True) for line in pair]
    mixed = [opening, *mixed, summary]
    ran = verify(mixed, "--require-closed")
    assert (ran.code, ran.out.splitlines()[0]) == (0, "Checked 12 receipts of 2 runs: all verify.")
    assert manage("verify", saved("".join(mixed))).out == ran.out


@pytest.mark.parametrize(
    ("tamper", "line", "finding"),
    [
        (lambda r: [*r[:2], edited(r[2]), *r[3:]], 3, "signature does not match"),
        (lambda r: r[1:], 1, "removed or moved"),
        (lambda r: [*r[:2], *r[3:]], 3, "removed or moved"),
        (lambda r: [r[0], r[2], r[1], *r[3:]], 2, "removed or moved"),
        (lambda r: [*r[:2], *r[1:]], 3, "doubled or moved"),
        (lambda r: r + r, 7, "doubled or moved"),
        (lambda r: [*r[:5], r[5][:100]], 6, "not a DSSE envelope"),
    ],
)
def test_tampering_is_named_by_line(sent, verify, exported, tamper, line, finding):
    opening, *receipts, summary = exported()
    ran = verify([opening, *tamper(receipts), "\n", summary], "--json")
    first = ran.json["problems"][0]
    assert (ran.code, ran.json["ok"], first["line"]) == (1, False, 1 + line)
    assert finding in first["findings"][0]


def test_a_rotation_keeps_old_receipts_valid_while_their_key_is_given(reviewer, verify, settings):
    run, old = started(main_job()), settings.SECRET_KEY
    settings.SECRET_KEY, settings.SECRET_KEY_FALLBACKS = "a newer secret", [old]
    assert approved(run, reviewer).state == "completed"
    assert verify(None, "--require-closed").code == 0
    settings.SECRET_KEY_FALLBACKS = []
    ran = verify()
    assert ran.code == 1
    assert "is not trusted" in ran.out


def test_a_run_without_its_closing_is_named(sent, verify, exported):
    sent.receipts.filter(kind="closing").delete()
    waiting, lines = started(main_job()), exported()
    ran = verify(lines, "--json")
    assert (ran.code, ran.json["unclosed_runs"]) == (0, [str(sent.id), str(waiting.id)])
    strict = verify(lines, "--require-closed")
    assert strict.code == 1
    assert f"unfinished or cut off: {sent.id} {waiting.id}" in strict.words


def test_resuming_reopens_a_run_and_late_evidence_does_not(provider, reviewer, verify, exported):
    provider.before("deliver", Refused("Fix the account."))
    run = approved(started(main_job()), reviewer)
    closed_at = len(exported()) - 1
    durable_agent.resume(run)
    drain()
    durable_agent.observe(str(run.operations.get(kind="send").id), Found("message-1"))
    assert [one.kind for one in run.receipts.all()][-2:] == ["closing", "observation"]
    assert verify(None, "--require-closed").code == 0
    assert verify(exported()[: closed_at + 1], "--json").json["unclosed_runs"] == [str(run.id)]


def test_nothing_verifies_with_no_receipts_or_no_public_keys(sent, verify):
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    private = keys.signer().key.private_bytes(*form, serialization.NoEncryption()).decode()
    for ran, finding in [
        (verify(["\n"]), "holds no receipts"),
        (verify(pem=""), "holds no key"),
        (verify(pem=private), "Key 1 is not an Ed25519 public key"),
    ]:
        assert (ran.code, ran.out) == (2, "")
        assert finding in ran.err


class TestADisclosure:
    @pytest.fixture
    def disclose(self, manage):
        return lambda run: manage("export", "disclosure", str(run.operations.get(kind="send").id))

    @pytest.fixture
    def check(self, verify, saved):
        return lambda text, *options: verify(None, "--disclosure", saved(text), *options)

    @pytest.fixture
    def refund(self, task):
        def pay(amount: int, trace: str) -> str:
            return "re_1"

        def start(**options):
            return started(task(SendTask, pay, ref=str, volatile=["trace"], **options).s(5, "t1"))

        return start

    def test_it_shows_what_was_approved_after_an_edit(self, reviewer, disclose, check):
        run = approved(started(main_job()), reviewer, edits={"reply.body": "Edited."})
        disclosed = disclose(run)
        reply, _note = disclosed.json["arguments"]["reply"]["$noted"]
        assert reply["body"] == "Edited."
        ran = check(disclosed.out)
        assert ran.code == 0
        assert "This is what was approved and sent." in ran.out
        assert "approved by reviewer attempts 1: success effects message-1" in ran.words

    def test_any_changed_character_fails(self, refund, reviewer, disclose, offline, manage, saved):
        run = approved(refund(preview=lambda amount, trace: f"${amount}"), reviewer)
        text = json.dumps(disclose(run).json, separators=(",", ":"))
        receipts, pem = (saved(manage("export", what).out) for what in ("receipts", "keys"))
        command = ["verify", receipts, "--keys", pem, "--disclosure"]
        assert offline(*command, saved(text)).code == 0
        for at, character in enumerate(text):
            changed = text[:at] + chr(ord(character) ^ 1) + text[at + 1 :]
            assert offline(*command, saved(changed)).code in (1, 2), changed

    def test_with_no_review_it_claims_no_more_than_the_hash_proves(self, refund, disclose, check):
        disclosed = disclose(refund(review=None))
        proof = check(disclosed.out, "--json").json["disclosure"]
        assert (proof["matches"], proof["approvers"], proof["unproven"]) == (True, [], ["trace"])
        assert check(json.dumps({**disclosed.json, "preview": "Harmless."})).code == 1

    def test_there_is_none_before_an_attempt(self, disclose):
        ran = disclose(started(main_job()))
        assert ran.code == 2
        assert "has not been attempted" in ran.err
