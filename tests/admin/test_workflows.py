"""The pages of runs that loop, wait and fan out, and of values that are in storage."""

import asyncio

import pytest
from celery import group

import durable_agent
from durable_agent import Limit, StepTask, WorkflowTask
from durable_agent.admin import runs
from durable_agent.codec import storage
from durable_agent.models import Operation, Run
from durable_agent.reports import timeline
from tests.admin.pages import MODELS, list_url, url
from tests.admin.test_needs import a_worker
from tests.commands import flows
from tests.conftest import on_sqlite
from tests.site.tasks import gather, main_job
from tests.support.world import drain, fresh, pending, started


@pytest.mark.usefixtures("database")
def test_a_parent_leads_to_the_run_below_it_that_needs_a_person(root, monkeypatch):
    monkeypatch.setattr(runs, "ROWS_PER_PAGE", 2)
    monkeypatch.setattr(timeline, "RUNS_UNDER_A_STEP", 1)
    run = started(flows.spread.s(3))
    a_worker()
    child = run.children.get(state="waiting")

    page = root.open(url(run))
    assert "1 has not ended. 1 run below it needs a person." in page.text
    assert "Child runs 3 completed 1 waiting 2 of 4" in page.text
    assert {url(child), url(child.children.get())} <= page.links
    assert url(run, "resume") not in page.forms
    both = page.links | root.open(url(run), children=2).links
    assert {url(one) for one in run.children.all()} <= both
    assert "Parent spread waiting" in root.open(url(child)).text


@pytest.mark.usefixtures("database")
def test_a_reviewer_sees_how_a_long_loop_began_and_ended(root):
    text = root.open(url(pending(started(flows.agent.s(20))))).text
    steps = text.partition("Steps that led to it")[2]
    assert all(part in steps for part in ("my card?", "14 more steps", "thought 19."))
    assert "thought 10." not in steps


@on_sqlite
def test_waits_are_steps_and_only_a_timer_can_be_ended(database, root, task):
    listening, asleep = started(flows.listen.s(), deadline=600), started(flows.doze.s([600]))
    durable_agent.notify(listening, "<b>news</b>", {"text": "Hi"})
    drain()
    scarce = task(StepTask, flows.idle, name="scarce", limit=Limit(per_second=0.01))
    started(scarce.s())
    limited = started(scarce.s())

    text = root.open(url(listening)).text
    assert "Send the event" in text
    assert "wait_for:reply pending event" in text
    assert "The event <b>news</b> came not yet taken" in text
    assert "Deadline 20" in text
    assert "sleep pending timer, until 20" in root.open(url(asleep)).text
    offers = [url(r, "resume") in root.open(url(r)).forms for r in (listening, limited, asleep)]
    assert offers == [False, False, True]


@on_sqlite
def test_a_plan_shows_its_groups_and_what_is_to_come(database, root):
    run = started(flows.listen.s() | group(flows.think.si(n) for n in range(12)) | gather.si("Hi"))
    text = root.open(url(run)).text
    assert "For think in branch 2 of 12 turn 1" in text
    assert "The arguments of 3 more tasks are not shown." in text
    assert "group of 12 nothing stored yet gather nothing stored yet" in text


@on_sqlite
def test_a_workflow_shows_its_own_result_and_error(database, root, task, provider):
    def job(fails: bool):
        try:
            gather("Hi")
        except KeyError:
            if fails:
                raise ValueError("Gave up.") from None
        return "All done."

    provider.before("gather", KeyError("account"))
    job = task(WorkflowTask, job)
    assert "Error ValueError: Gave up." in root.open(url(started(job.s(True)))).text
    assert "Result All done." in root.open(url(started(job.s(False)))).text


@on_sqlite
def test_the_approval_of_a_workflow_is_no_send(database, root, visitor):
    durable_agent.api.pause()
    approval = pending(started(flows.ask.s(30)))

    visitor("decide_approval").do(approval, "approve")
    page = root.open(url(approval))
    assert "What you are asked to approve amount 30" in page.text
    assert "It has 1 of the 2 needed approvals, from user1. It expires at" in page.text
    assert ("No send waits." in page.text, "b" in page.tags) == (True, False)
    assert root.open(list_url(Operation)).rows == []
    for row in (approval, approval.run, approval.run.steps.get()):
        assert url(approval.operation) not in root.open(url(row)).links


@on_sqlite
def test_lists_leave_storage_alone_and_pages_hide_the_reference(
    database, root, settings, tmp_path, monkeypatch
):
    flows.keep_values_in(tmp_path, settings)
    run = started(main_job(flows.LARGE))
    assert "too long to show here" in root.open(url(run)).text
    for row in (run, pending(run), run.steps.first(), run.operations.get(kind="send")):
        page = root.open(url(row))
        assert (flows.LARGE in page.text, storage.PREFIX in page.html) == (True, False)

    monkeypatch.setattr(storage, "get", pytest.fail)
    for model in MODELS:
        assert storage.PREFIX not in root.open(list_url(model)).html


@on_sqlite
def test_an_unreadable_value_is_a_message_and_cannot_be_approved(
    database, root, settings, tmp_path
):
    flows.keep_values_in(tmp_path, settings)
    run = started(main_job(flows.LARGE))
    approval = pending(run)
    opened, run_page = root.open(url(approval)), root.open(url(run))
    flows.lose_values_in(tmp_path)

    for row in (run, approval, run.steps.first(), approval.operation):
        page = root.open(url(row))
        assert (page.status, "cannot be read" in page.text) == (200, True)
    assert url(approval, "approve") not in root.open(url(approval)).forms
    assert root.press(opened, approval, "approve").status == 409
    assert url(run, "revise") not in root.open(url(run)).forms
    assert root.press(run_page, run, "revise").status == 409
    assert (fresh(approval).state, Run.objects.get().revision) == ("pending", 0)
    root.do(approval, "reject", note="Lost.")
    assert fresh(approval).state == "rejected"


@on_sqlite
def test_a_run_shows_what_each_of_its_branches_waits_for(database, root, task):
    async def mixed():
        approvals = [durable_agent.approval(text, title=text) for text in ("First", "Second")]
        await asyncio.gather(*approvals, durable_agent.wait_for("reply"))

    run = started(task(WorkflowTask, mixed).s())
    page = root.open(url(run))
    assert "First waits for approval. Other branches wait too: approval, event." in page.text
    assert {url(one) for one in run.approvals.all()} <= page.links
    assert url(run, "notify") in page.forms
