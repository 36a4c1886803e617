"""Reading why a run stands still, and moving it."""

from uuid import uuid4

import pytest

import durable_agent
from durable_agent import StepTask
from durable_agent.admin.run_page import status
from durable_agent.celery import canvas
from durable_agent.models import Activity, Run, Step
from durable_agent.rules.states import NEEDS_A_PERSON, Reason
from durable_agent.runs import starting
from durable_agent.sweeper import workers
from tests.admin.pages import list_url, url
from tests.commands import flows
from tests.conftest import on_sqlite
from tests.site.tasks import gather, main_job
from tests.support.world import drain, fresh, pending, started


def logged():
    return list(Activity.objects.values_list("username", "action"))


@pytest.mark.usefixtures("database")
def test_a_waiting_run_shows_its_story_and_links_to_its_review(root):
    run = started(main_job("Where is my card?"), by=root.user, labels={"team": "cards"})

    page = root.open(url(run))

    assert "waiting deliver waits for approval. Review it" in page.text
    assert "Input For gather text Where is my card?" in page.text
    assert "draft completed 1 attempt" in page.text
    assert "The run started, by admin" in page.text
    assert "team=cards" in page.text
    parts = [pending(run), *run.steps.all(), *run.operations.all(), *run.receipts.all()]
    assert {url(part) for part in parts} <= page.links
    assert url(run, "resume") not in page.forms


@pytest.mark.usefixtures("database")
def test_a_failed_run_shows_its_traceback_and_is_resumed(visitor, provider):
    provider.before("gather", KeyError("customer"))
    run, user = started(main_job()), visitor("resume_run", "view_payload")

    page = user.open(url(run))
    assert "KeyError: 'customer'" in page.text
    assert "Traceback (most recent call last)" in page.text
    assert "draft nothing stored" in page.text

    assert "It waits for a worker." in user.press(page, run, "resume").text
    assert "You have done that already" in user.press(page, run, "resume").text
    drain()
    assert fresh(run).reason == "approval"
    assert logged() == [("user1", "resume")]


@pytest.mark.usefixtures("database")
def test_a_run_is_cancelled_in_the_name_of_the_user(visitor):
    run, user = started(main_job()), visitor("cancel_run")
    page = user.open(url(run))

    after = user.press(page, run, "cancel")
    user.press(page, run, "cancel")

    assert "cancelled Cancelled by user1." in after.text
    assert url(run, "cancel") not in after.forms
    assert logged() == [("user1", "cancel")]
    assert "user1 cancelled the run" in after.text


@on_sqlite
def test_an_unknown_outcome_leads_to_its_operation_and_cannot_be_resumed(database, root, in_doubt):
    operation = in_doubt()

    page = root.open(url(operation.run))
    assert "then resolve the operation. Resolve the operation" in page.text
    assert "deliver unknown" in page.text
    assert f"deliver run {operation.run_id} unknown" in root.open(list_url(Step)).text
    assert url(operation.run, "resume") not in page.forms

    refused = root.post(url(operation.run, "resume"), **page.forms[url(operation.run, "cancel")])
    assert (refused.status, logged()) == (409, [])
    assert "resuming could repeat it" in refused.text


@on_sqlite
def test_cancelling_a_run_that_has_just_completed_says_so(database, root):
    run = durable_agent.start(gather.s("Hi"))
    stale = root.open(url(run))
    drain()

    page = root.press(stale, run, "cancel")

    assert (page.status, fresh(run).state) == (409, "completed")
    assert "the run became completed" in page.text


@on_sqlite
def test_an_error_that_no_step_holds_is_shown(database, root):
    plan = canvas.from_signature(gather.s("Hi"))
    starting.adopt(plan, "message-1", ValueError("The message cannot be run."))

    assert "Error ValueError: The message cannot be run." in root.open(url(Run.objects.get())).text


@on_sqlite
def test_arguments_of_later_steps_are_named(database, root, task):
    def sign(context: dict, name: str, *, formal: bool) -> str:
        return name

    run = started(gather.s("Hi") | task(StepTask, sign).s("Ada", formal=True))

    assert "name Ada formal True" in root.open(url(run)).text


@pytest.mark.usefixtures("database")
def test_a_long_result_is_left_to_the_page_of_its_step(root, task):
    def ramble():
        return "x" * 200_000 + "the end"

    run = started(task(StepTask, ramble).s())

    assert "too long to show here" in root.open(url(run)).text
    assert "x" * 200_000 + "the end" in root.open(url(run.steps.get())).text


@pytest.mark.usefixtures("database")
def test_an_event_is_sent_once_from_the_page_of_the_run_that_waits(visitor):
    run, user = started(flows.listen.s()), visitor("notify_run")
    page = user.open(url(run))

    bad = user.press(page, run, "notify", data="yes")
    user.press(page, run, "notify", data='{"answer": "yes"}')
    again = user.press(page, run, "notify", data='"twice"')
    drain()

    assert (bad.status, bad.forms[url(run, "notify")]["data"]) == (400, "yes")
    assert (again.status, run.events.count()) == (409, 1)
    assert 'What you typed was not saved "twice"' in again.text
    assert (fresh(run).result, logged()) == ({"answer": "yes"}, [("user1", "notify")])


@on_sqlite
def test_an_event_for_a_run_that_has_ended_is_refused(database, root):
    run = started(flows.listen.s())
    stale = root.open(url(run))
    durable_agent.cancel(run)

    page = root.press(stale, run, "notify")

    assert (page.status, "cancelled the run after" in page.text) == (409, True)


@on_sqlite
def test_a_reader_is_told_which_permission_would_move_the_run(
    database, visitor, provider, in_doubt
):
    reader = visitor("view_run")
    needed = {
        "resolve_operation": in_doubt().run,
        "decide_approval": started(main_job()),
        "notify_run": started(flows.listen.s()),
    }
    provider.before("gather", KeyError())
    needed["resume_run"] = started(main_job())

    for permission, run in needed.items():
        page = reader.open(url(run))
        assert f"needs the permission {permission}" in page.text
        assert not [address for address in page.forms if str(run.pk) in address]


@on_sqlite
def test_every_reason_has_a_button_or_says_what_ends_it(database, root):
    workers.report(uuid4(), "w@host", ["celery"], is_sweeping=True)
    ways = {
        **status.RESUMING,
        Reason.SENDING_CLOSED: "It goes on by itself once the workers have",
        Reason.PAUSED: "Open the channels",
        Reason.SAME_KEY: "It goes on by itself once that run",
        Reason.LIMIT: "It goes on by itself.",
        Reason.UNTRUSTED_KEY: "manage.py durable adopt",
    }
    # These link to a row, which their own tests make.
    linked = {"approval", "event", "children", "unknown_outcome", "key_conflict", "duplicate"}
    run = durable_agent.start(gather.s("Hi"))

    for reason in set(Reason) - linked - {Reason.WRONG_OUTCOME}:
        state = "blocked" if reason in NEEDS_A_PERSON else "waiting"
        Run.objects.update(state=state, reason=reason, detail="The sentence.")
        page = root.open(url(run))
        assert ways[reason] in page.text.partition("The sentence.")[2], reason
        assert (url(run, "resume") in page.forms) == (reason in status.RESUMING)
