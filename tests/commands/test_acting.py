"""The verbs that decide and steer."""

from datetime import UTC, datetime

import pytest

from durable_agent import PaidTask, Review, SendTask, registry
from durable_agent.models import Run
from durable_agent.store import claims, pauses, transitions
from durable_agent.sweeper import sweeps
from tests.commands.tasks import parrot
from tests.site.tasks import deliver, main_job
from tests.support.world import advance, drain, fresh, pending, started

pytestmark = pytest.mark.django_db(transaction=True)

AS_REVIEWER = ("--user", "reviewer")


def test_a_send_is_approved_from_what_show_prints(manage, reviewer, provider):
    run = started(main_job())
    [shown] = manage("show", run.id, "--json").json["approvals"]
    ran = manage("approve", shown["id"], *AS_REVIEWER, "--digest", shown["digest"], "--json")
    drain()
    assert (ran.json["state"], ran.json["decisions"][0]["user"]) == ("approved", "reviewer")
    assert (fresh(run).state, provider.count("deliver")) == ("completed", 1)


@pytest.mark.parametrize(
    ("user", "digest", "message"),
    [
        ("nobody", None, "No user has the username 'nobody'"),
        ("intern", None, "needs the permission durable_agent.decide_approval"),
        ("reviewer", "0" * 64, "may not be what you saw"),
    ],
)
def test_an_approval_that_is_refused_changes_nothing(
    manage, reviewer, staff, user, digest, message
):
    staff("intern")
    approval = pending(started(main_job()))
    ran = manage("approve", approval.pk, "--user", user, "--digest", digest or approval.digest)
    assert (ran.code, fresh(approval).state) == (2, "pending")
    assert message in ran.err


def test_careful_review_takes_a_note_and_a_closed_flag_is_mentioned(manage, reviewer, configure):
    configure(SEND_ENABLED=False)
    approval = pending(started(deliver.s({"to": "a", "body": "b", "confidence": 0.01})))
    arguments = ("approve", approval.pk, *AS_REVIEWER, "--digest", approval.digest)
    assert "Add a note" in manage(*arguments).err
    assert "is False, and only True opens it" in manage(*arguments, "--note", "Read it twice.").out
    assert fresh(approval).state == "approved"


def test_a_vote_short_of_the_quorum_says_so(manage, reviewer, task):
    def wire():
        return "sent"

    approval = pending(started(task(SendTask, wire, review=Review(quorum=2)).s()))
    ran = manage("approve", approval.pk, *AS_REVIEWER, "--digest", approval.digest)
    assert "has 1 of the 2 approvals it needs" in ran.out


def test_reject_ends_the_run_with_the_note(manage, reviewer):
    run = started(main_job())
    assert manage("reject", pending(run).pk, *AS_REVIEWER, "--note", "Too curt.").code == 0
    drain()
    assert (fresh(run).state, fresh(run).error.message) == ("rejected", "Too curt.")


@pytest.mark.parametrize(
    ("way", "state", "result", "sends"),
    [
        (["--happened", "m-9", "--result", '"m-9"'], "completed", "m-9", 1),
        (["--resend"], "completed", "message-2", 2),
        (["--abandon"], "failed", None, 1),
    ],
)
def test_each_resolution_frees_the_run(manage, in_doubt, provider, way, state, result, sends):
    run = in_doubt()
    advance(600)
    arguments = ("resolve", run.operations.get(kind="send").id, *AS_REVIEWER, "--note", "Log", *way)
    assert "the last one is 1" in manage(*arguments, "--attempt", 2).err
    assert manage(*arguments, "--attempt", 1).code == 0
    drain()
    assert (fresh(run).state, fresh(run).result, provider.count("deliver")) == (
        state,
        result,
        sends,
    )


def test_resume_goes_on_and_cancel_ends(manage, provider):
    provider.before("gather", KeyError())
    run = started(main_job())
    assert manage("resume", run.id, "--json").json["state"] == "queued"
    assert manage("cancel", run.id).out == f"{run} is cancelled.\n"
    assert "start a new run" in manage("resume", run.id).err


@pytest.mark.parametrize("name", ["mail", "draft", "*"])
def test_pausing_a_channel_that_a_task_declares_is_quiet(manage, name):
    assert manage("pause", name, "--json").json == {
        "channel": name,
        "paused": [name],
        "warning": None,
    }


def test_a_channel_that_a_function_names_is_known_by_its_operations(manage, task):
    def ask():
        return "answer"

    started(task(PaidTask, ask, channel=lambda: "tenant-7").s())
    assert manage("pause", "tenant-7").out == "Paused 'tenant-7'.\n"


def test_a_mistyped_pause_holds_and_is_pointed_out(manage):
    ran = manage("pause", "mial")
    assert (ran.code, set(pauses.paused())) == (0, {"mial"})
    assert "No task or operation uses 'mial'. Did you mean 'mail'" in ran.out


def test_a_pause_holds_when_the_tasks_do_not_import(manage, monkeypatch):
    monkeypatch.setattr(registry, "all_tasks", lambda: __import__("a_broken_deploy"))
    ran = manage("pause", "mail")
    assert (ran.code, set(pauses.paused())) == (0, {"mail"})
    assert "The pause holds" in ran.out


def test_unpause_says_what_is_still_paused(manage):
    manage("pause", "mail")
    assert (
        manage("unpause", "mial").words
        == "'mial' had no pause of its own. Did you mean 'mail'? Still paused: 'mail'."
    )
    manage("pause")
    assert "Every channel is still paused" in manage("unpause", "mail").out
    assert manage("unpause").out == "Lifted the pause on every channel.\n"
    assert manage("unpause").out == "Nothing was paused.\n"


def test_sweep_goes_on_past_one_batch(manage, monkeypatch):
    monkeypatch.setattr(sweeps, "BATCH", 2)
    monkeypatch.setattr(transitions, "BATCH", 2)
    for _ in range(5):
        parrot.delay()
        claims.claim()
    Run.objects.update(lease_until=datetime(2020, 1, 1, tzinfo=UTC))
    assert manage("sweep", "--json").json["expired_leases"] == 5
    assert "expired leases 0" in manage("sweep").words
