"""The verbs that act on many."""

import sys
from io import StringIO

import pytest

import durable_agent
from durable_agent import Refused, StepTask, WorkflowTask, sleep
from durable_agent.bulk import acts
from durable_agent.models import Approval, Decision, Operation, Run
from tests.admin.pages import everything_stored
from tests.commands import flows
from tests.conftest import on_sqlite
from tests.site.tasks import draft, main_job
from tests.support.outage import Outage
from tests.support.world import advance, approved, drain, fresh, started

pytestmark = pytest.mark.usefixtures("database")

SIGNED = ("--user", "reviewer", "--note", "Not in their log.")
RESEND = ("resolve", "--channel", "mail", "--resend", *SIGNED)


@pytest.fixture
def outage(task, reviewer):
    return Outage(task)


@pytest.fixture
def terminal(monkeypatch):
    """A person who does `meanwhile` before they answer."""

    def sit(answer, meanwhile=lambda: None):
        class Keyboard(StringIO):
            def isatty(self):
                return True

            def readline(self):
                meanwhile()
                return answer

        monkeypatch.setattr(sys, "stdin", Keyboard())

    return sit


def lose_another_attempt(operation, user):
    durable_agent.resolve(operation, attempt=1, user=user, note="Not there.", resend=True)
    advance(200)
    advance(200)


@on_sqlite
@pytest.mark.slow
def test_four_commands_clear_160_unknown_sends(manage, outage, file):
    outage.hit(range(160))
    assert Operation.objects.filter(state="unknown").count() == 160

    ran = manage("resolve", "--each", file(outage.end()), "--attempt", 1, *SIGNED)
    assert "Resolved 54 operations" in ran.out
    seen = manage(*RESEND, "--dry-run")
    assert seen.out.count("attempt 1") == 106
    go = seen.words.partition("write ")[2].split()[:3]
    assert "Ordered a resend of 106 operations" in manage(*RESEND, *go).out
    assert manage("unpause", "mail").code == 0
    advance(1)

    assert outage.effects == dict.fromkeys(range(160), 1)
    assert not Run.objects.exclude(state="completed").exists()


def test_yes_resolves_only_the_list_that_was_seen(manage, outage, reviewer):
    first, _ = outage.hit([1, 2])
    digest = manage(*RESEND, "--dry-run", "--json").json["digest"]
    assert "add the --digest" in manage(*RESEND, "--yes").err
    lose_another_attempt(first, reviewer)
    before = everything_stored()

    stale = manage(*RESEND, "--yes", "--digest", digest)
    assert (stale.code, "Look again" in stale.err, everything_stored()) == (2, True, before)


@on_sqlite
def test_at_a_terminal_it_quotes_what_it_printed(manage, outage, reviewer, terminal):
    first, second = outage.hit([1, 2])
    assert "This would resend 2 operations" in manage(*RESEND).err
    terminal("\n")
    assert (manage(*RESEND).code, Decision.objects.count()) == (2, 0)

    terminal("y\n", lambda: lose_another_attempt(first, reviewer))
    ran = manage(*RESEND)
    outage.end()
    drain()

    assert f"{first.pk}  attempt 1" in ran.err
    refusal = f"{first.pk} refused: This request changed nothing, because attempt 2 was made"
    assert (ran.code, refusal in ran.words) == (1, True)
    assert (outage.effects, fresh(second).state) == ({2: 1}, "done")


def test_resume_goes_on_past_a_refusal(manage, outage, provider):
    [in_doubt] = outage.hit([1], labels={"team": "a"})
    for team in "aab":
        provider.before("draft", Refused())
        started(main_job(), labels={"team": team})

    ran = manage("resume", "--label", "team=a", "--yes", "--json")
    drain()

    assert (ran.code, ran.json["done"], ran.json["refused"]) == (1, 2, 1)
    assert "About to resume 3 runs" in ran.err
    assert ran.json["rows"][0]["id"] == str(in_doubt.run_id)
    assert "Resolve the operation" in ran.json["rows"][0]["because"]
    assert (provider.count("draft"), outage.effects) == (2, {})


@on_sqlite
def test_resuming_twice_never_cuts_a_sleep_short(task, provider):
    def remind():
        draft({"text": "x"})
        sleep(3600)

    provider.before("draft", Refused())
    run = started(task(WorkflowTask, remind).s())
    shown = acts.RESUME.batch(Run.objects.all(), 10).shown
    for fate in ("done", "skipped"):
        assert [one.fate for one in acts.RESUME.carry_out(shown, None)] == [fate]
        drain()
    assert fresh(run).state == "waiting"


@on_sqlite
def test_it_is_capped_and_needs_a_choice(manage, configure):
    configure(BULK_LIMIT=2)
    runs = [started(main_job()) for _ in range(5)]
    before = everything_stored()
    for wrong in (["--yes"], [runs[0].pk, "--task", "draft"], ["--state", "unknown"]):
        assert manage("cancel", *wrong).code == 2
    assert "Would cancel 1 run" in manage("cancel", runs[0].pk, "--dry-run").out
    assert everything_stored() == before

    assert "left out 3 more" in manage("cancel", "--reason", "approval", "--yes").out
    assert [fresh(run).state for run in runs] == ["cancelled"] * 2 + ["waiting"] * 3
    assert "Cancelled 3 runs" in manage("cancel", "--task", "draft", "--yes", "--limit", 9).out


@on_sqlite
def test_reject_takes_the_pending_approvals_that_are_chosen(manage, reviewer, provider):
    for team in "aab":
        started(main_job(), labels={"team": team})
    assert "Rejected 2 approvals" in manage("reject", "--label", "team=a", "--yes", *SIGNED).out
    drain()
    assert Approval.objects.get(state="pending").run.labels == {"team": "b"}
    assert provider.count("deliver") == 0


def test_the_filters_choose_operations_and_approvals(manage, outage, reviewer):
    run = started(main_job(), labels={"team": "a"})
    outage.hit([1])
    advance(7200)
    approved(run, reviewer)

    def steps(options):
        found = manage("list", "operations", *options.split(), "--json").json["operations"]
        return " ".join(sorted(one["step"] for one in found))

    assert steps("--channel mail") == "deliver test.mail"
    assert steps("--task mail") == steps("--state unknown") == "test.mail"
    assert steps("--reason unknown_outcome") == "test.mail"
    assert steps("--label team=a") == "deliver draft"
    assert steps("--since 1h") == "deliver"
    assert steps("--until 1h") == "draft test.mail"
    assert "attempt 1 unknown" in manage("list", "operations").words
    assert f"run {run.pk} approved" in manage("list", "approvals", "--task", "deliver").words
    assert "No approval matches" in manage("list", "approvals", "--task", "draft").out


@on_sqlite
def test_under_encryption_a_full_name_spares_another_apps_task(task, configure, manage):
    def tidy():
        pass

    configure(ENCRYPTION_KEYS=["k" * 32])
    billing, support = (
        durable_agent.start(task(StepTask, tidy, name=f"{app}.tidy").s())
        for app in ("billing", "support")
    )
    assert manage("cancel", "--task", "tidy", "--dry-run").words.count("tidy") == 2
    manage("cancel", "--task", "billing.tidy", "--yes")
    assert (fresh(billing).state, fresh(support).state) == ("cancelled", "queued")


@on_sqlite
def test_status_offers_no_resend_for_a_cancelled_run(outage, manage):
    [operation] = outage.hit([1])
    assert "add --happened REF, --resend or --abandon to:" in manage("status").words
    durable_agent.cancel(operation.run)
    assert "add --happened REF or --abandon to:" in manage("status").words


@pytest.mark.parametrize("verb", ["cancel", "erase"])
@on_sqlite
def test_a_run_that_was_revised_while_the_question_stood_is_refused(manage, terminal, verb):
    run = started(flows.doze.s([600] if verb == "cancel" else []))

    def revise():
        durable_agent.revise(run)
        advance(1)

    terminal("y\n", revise)
    ran = manage(verb, "--task", "doze")

    assert (ran.code, "a program revised the run after it was shown" in ran.words) == (1, True)
    assert (fresh(run).state, fresh(run).erased_at) == (run.state, None)
