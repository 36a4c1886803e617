"""The evidence of approvals that send nothing, of revised runs, and of values kept in a storage."""

import json

import pytest

import durable_agent
from durable_agent import SendTask, WorkflowTask
from durable_agent.models import Payload
from tests.support.world import approved, drain, fresh, started

pytestmark = pytest.mark.django_db(transaction=True)


def post(text: str) -> str:
    return "posted"


@pytest.fixture
def verify(manage, offline, saved):
    """Checks the export, or its first lines, as an outsider would."""

    def run(*options, lines=None):
        receipts = manage("export", "receipts").out.splitlines(keepends=True)[:lines]
        keys = saved(manage("export", "keys").out)
        return offline("verify", saved("".join(receipts)), "--keys", keys, *options)

    return run


@pytest.fixture
def revised(task, reviewer):
    run = approved(started(task(SendTask, post).s("Hello")), reviewer)
    durable_agent.revise(run, resend=["post"], user=reviewer, note="Once more.")
    drain()
    return approved(run, reviewer)


def test_an_approval_has_receipts_but_no_place_in_the_ledger(manage, verify, task, reviewer):
    def ask() -> str:
        return durable_agent.approval("The plan", title="Plan")

    run = approved(started(task(WorkflowTask, ask).s(), labels={"team": "cards"}), reviewer)

    assert manage("export", "ledger").out == ""
    assert manage("audit", "--label", "team=cards", "--json").json["operations"] == []
    assert manage("verify").out == "Checked 2 receipts of 1 run: all verify.\n"
    assert verify("--require-closed").code == 0
    assert manage("export", "disclosure", str(run.operations.get().id)).code == 2


def test_a_revised_run_verifies_and_each_of_its_sends_can_be_disclosed(
    manage, verify, saved, revised
):
    kinds = ["decision", "intent", "outcome", "closing"]
    assert [one.kind for one in revised.receipts.all()] == [*kinds, "resolution", *kinds]
    assert manage("verify").code == 0
    assert manage("audit", "--json").json["verdicts"]["healthy"] == 2
    for operation in revised.operations.all():
        disclosure = saved(manage("export", "disclosure", str(operation.id)).out)
        assert verify("--require-closed", "--disclosure", disclosure).code == 0


def test_an_order_to_send_anew_opens_a_closed_run(verify, revised):
    closed = [n for n in range(1, 10) if not verify("--json", lines=1 + n).json["unclosed_runs"]]
    assert closed == [4, 9]


def test_an_earlier_closing_does_not_stand_in_for_the_last(manage, revised):
    revised.receipts.filter(sequence=9).delete()
    assert "no closing receipt says so" in manage("verify").out


def test_a_payload_and_a_preview_in_a_storage_are_disclosed_whole(
    manage, verify, saved, task, reviewer, settings, configure
):
    memory = {"BACKEND": "django.core.files.storage.InMemoryStorage"}
    settings.STORAGES = {**settings.STORAGES, "values": memory}
    configure(STORAGE="values")
    text = "long " * 50_000
    run = approved(started(task(SendTask, post, preview=lambda text: text).s(text)), reviewer)
    assert fresh(run).state == "completed"
    assert Payload.objects.get().arguments_json.startswith("@sha256:")

    disclosure = manage("export", "disclosure", str(run.operations.get().id)).out

    assert json.loads(disclosure)["arguments"]["text"] == json.loads(disclosure)["preview"] == text
    assert verify("--disclosure", saved(disclosure)).code == 0
