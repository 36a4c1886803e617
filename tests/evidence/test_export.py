"""The live ledger, and its export read back."""

import json

import pytest

import durable_agent
from durable_agent import Absent, Backoff, Found, KeyConflict, ProviderKey, Refused, SendTask
from durable_agent.models import Operation
from durable_agent.reports import evidence_rows
from tests.conftest import on_sqlite
from tests.site.tasks import main_job
from tests.support.provider import Crash, provider
from tests.support.world import advance, approved, drain, started

KEY = ProviderKey("account-1", retention=1000)


def pay(to: str = "ada@example.com", token: str = "sk-secret") -> str:
    return f"charge-{provider.call('pay')}"


@pytest.fixture
def send(task):
    def start(name, mishap=None, **options):
        provider.before("pay", mishap)
        sender = task(SendTask, pay, name, **{"review": None, "ref": str, **options})
        return started(sender.s("ada@example.com", "sk-secret")).operations.get()

    return start


def by_id(ran):
    return {one["operationId"]: one for one in ran.json["operations"]}


def test_an_export_gives_the_live_verdicts(database, manage, saved, send, task, monkeypatch):
    monkeypatch.setattr(evidence_rows, "BATCH", 2)
    once = Backoff(attempts=1)
    expected = {
        send("absent", TimeoutError(), lookup=lambda *_, **__: Absent(), retries=once): "no_effect",
        send("done", provider_key=KEY): "healthy",
        send("unknown", TimeoutError("ada@example.com sk-secret")): "uncertain",
        send("refused", Refused("ada@example.com")): "no_effect",
        send("mismatch", KeyConflict(), provider_key=KEY): "key_conflict",
        send("unnamed", ref=None): "healthy",
        (named_later := send("named_later", ref=None)): "healthy",
        (twice := send("twice")): "duplicate",
    }
    durable_agent.observe(str(named_later.id), Found("charge-real"))
    durable_agent.observe(str(twice.id), Found("charge-extra"))
    advance(121)
    restored = durable_agent.start(task(SendTask, pay, "restored", review=None).s())
    durable_agent.adopt(restored, restored=True)
    drain()
    expected[restored.operations.get()] = "uncertain"
    expected[send("in_flight", Crash())] = "uncertain"
    expected[send("unapproved", review=durable_agent.Review())] = "no_effect"

    exported, live = manage("export", "ledger").out, manage("audit", "--json")
    assert manage("audit", saved(exported), "--json").out == live.out
    assert manage("audit", saved(exported)).out == manage("audit").out
    found = by_id(live)
    assert (live.code, len(found)) == (1, Operation.objects.count())
    for operation, verdict in expected.items():
        assert found[str(operation.id)]["verdict"] == operation.verdict == verdict, operation
    assert found[str(named_later.id)]["effects"] == ["charge-real"]
    rows = [json.loads(line) for line in exported.splitlines()]
    assert {"in_flight", "unknown"} <= {row.get("result") for row in rows}
    assert "restore" in {row.get("presumed") for row in rows}
    assert "ada@" not in exported
    assert "sk-secret" not in exported


@on_sqlite
def test_each_attempt_is_exported_with_the_key_that_it_carried(database, manage, task):
    carried = []

    def charge() -> str:
        carried.append(durable_agent.current().idempotency_key)
        return pay()

    provider.before("pay", Refused("Fix the account."))
    durable_agent.resume(started(task(SendTask, charge, review=None, provider_key=KEY).s()))
    drain()
    rows = map(json.loads, manage("export", "ledger").out.splitlines())
    assert [row["idempotencyKey"] for row in rows if row["type"] == "attempt"] == carried
    assert (len(set(carried)), manage("audit").code, manage("verify").code) == (2, 0, 0)


def test_filters_choose_runs_and_the_operations_that_they_share(database, manage, task):
    sender = task(SendTask, pay, review=None, key=lambda *_, **__: "order:1")
    owner = started(sender.s(), labels={"team": "cards"})
    started(sender.s(), labels={"team": "loans"})
    started(main_job())
    for team in ("cards", "loans"):
        ran = manage("audit", "--label", f"team={team}", "--json")
        assert (ran.code, list(by_id(ran))) == (0, [str(owner.operations.get().id)])
    exported = manage("export", "receipts", "--label", "team=cards").out
    assert exported.splitlines()[1:-1] == [one.envelope for one in owner.receipts.all()]


def test_receipts_keep_their_order_across_batches(database, manage, reviewer, monkeypatch):
    monkeypatch.setattr(evidence_rows, "BATCH", 4)
    runs = [approved(started(main_job()), reviewer) for _ in range(3)]
    envelopes = [one.envelope for run in runs for one in run.receipts.all()]
    assert manage("export", "receipts").out.splitlines()[1:-1] == envelopes


@on_sqlite
def test_an_empty_database(database, manage, saved):
    assert manage("export", "ledger").out == ""
    assert "holds no receipts" in manage("verify", saved(manage("export", "receipts").out)).err
    ran = manage("audit", "--json")
    assert (ran.code, ran.json["operations"]) == (0, [])


def test_only_public_keys_are_exported(manage, settings):
    settings.SECRET_KEY_FALLBACKS = ["an older secret"]
    listed = manage("export", "keys", "--json").json["keys"]
    assert [key["pem"].splitlines()[0] for key in listed] == ["-----BEGIN PUBLIC KEY-----"] * 2
    assert manage("export", "keys").out == "".join(key["pem"] for key in listed)
