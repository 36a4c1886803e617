"""What `list`, `show` and `status` say about workflows, families and values in storage."""

from celery import group
from django.db import connection
from django.test.utils import CaptureQueriesContext

import durable_agent
from durable_agent import StepTask, WorkflowTask
from tests.commands import flows
from tests.conftest import on_sqlite
from tests.site import app
from tests.site.tasks import gather, main_job
from tests.support.world import drain, fresh, pending, started


def keys(ran):
    return {run["key"] for run in ran.json["runs"]} - {None}


def test_task_finds_steps_and_branches(database, manage):
    started(flows.agent.s(1), key="step")
    started(flows.spread.s(1), key="child")
    started(flows.listen.s() | group(flows.think.si(1), gather.si("Hi")), key="branch to come")
    started(main_job("flows.think"), key="other")
    for name in ("think", "flows.think"):
        assert keys(manage("list", "--task", name, "--json")) == {"step", "child", "branch to come"}
    assert keys(manage("list", "--task", "hink", "--json")) == set()


def test_a_family_is_shown_from_both_ends(database, manage):
    run = started(flows.spread.s(3), key="top")
    waiting = run.children.get(state="waiting")
    words = manage("show", "top", "--limit", 2).words
    assert f"Children: 3 completed, 1 waiting run state chain {waiting.pk} waiting" in words
    assert "These are 2 of 4" in words
    assert f"parent {run.pk}" in manage("show", waiting.pk).words
    assert "children: 3 completed, 1 waiting" in manage("list").words
    listed = manage("list", "--parent", "top", "--state", "waiting")
    assert (listed.out.count("waiting: children"), f"child of {run.pk}" in listed.out) == (1, True)


def test_revision_deadline_and_untaken_events_are_shown(database, manage):
    run = started(flows.agent.s(1), deadline=600)
    durable_agent.notify(run, "news", {"text": "Hi"})
    durable_agent.revise(run, redo=["think"])
    drain()
    shown = manage("show", run.pk, "--json").json
    assert (shown["version"], shown["revision"], bool(shown["deadline_at"])) == ("2", 1, True)
    assert [step["name"] for step in shown["superseded"]] == ["flows.think"]
    assert [(one["name"], one["data"]) for one in shown["events"]] == [("news", {"text": "Hi"})]
    words = manage("show", run.pk).words
    assert all(part in words for part in ("Superseded steps", "Events not taken", "deadline 20"))
    words = manage("list").words
    assert "version 2 revision 1, 1 step superseded; deadline 20" in words
    assert "1 event not taken" in words


@on_sqlite
def test_show_costs_and_prints_the_same_however_long_the_loop(database, manage):
    costs = set()
    for turns in (30, 90):
        run = started(flows.agent.s(turns))
        with CaptureQueriesContext(connection) as queries:
            ran = manage("show", run.pk)
        costs.add((len(queries), len(ran.out.splitlines())))
    assert len(costs) == 1
    assert "Steps: the latest 20 of 93." in ran.out
    assert len(manage("show", run.pk, "--limit", 100, "--json").json["steps"]) == 93


@on_sqlite
def test_a_long_result_is_cut_with_a_notice_but_not_in_json(database, manage, task):
    def numbers():
        return list(range(500))

    run = started(task(StepTask, numbers).s())
    assert "450 more. --json has them all." in manage("show", run.pk).words
    assert len(manage("show", run.pk, "--json").json["result"]) == 500


@on_sqlite
def test_the_approval_of_a_workflow_is_no_operation(database, manage, reviewer, configure):
    configure(SEND_ENABLED=False)
    approval = pending(started(flows.ask.s(30)))
    shown = manage("show", approval.run_id, "--json").json
    assert (shown["operations"], shown["approvals"][0]["operation"]) == ([], None)
    ran = manage("approve", approval.pk, "--user", "reviewer", "--digest", approval.digest)
    assert ran.words.endswith("has 1 of the 2 approvals it needs.")
    assert "quorum 1 of 2" in manage("show", approval.run_id).words
    assert manage("list", "--channel", approval.operation.channel, "--json").json["runs"] == []


def test_status_names_the_versions_and_tasks_that_runs_need(database, manage, task):
    def job():
        durable_agent.wait_for("go")

    started(task(WorkflowTask, job).s())
    newer = task(WorkflowTask, job, version=3)
    started(newer.s())
    started(gather.s("Hi") | newer.si())
    durable_agent.cancel(started(flows.agent.s(0)))
    durable_agent.start(task(StepTask, flows.idle, name="test.gone").s())
    app.tasks.pop("test.gone")
    drain()

    status = manage("status", "--json").json
    assert status["versions"] == [
        {"workflow": "test.job", "version": None, "in_flight": 1, "failed": 0},
        {"workflow": "test.job", "version": "3", "in_flight": 2, "failed": 0},
    ]
    assert status["unknown_tasks"] == [{"task": "test.gone", "runs": 1}]
    assert "test.job 3 2 0 Tasks that a worker lacks 1 test.gone" in manage("status").words


@on_sqlite
def test_a_value_in_storage_is_read_or_said_to_be_unreadable(
    database, manage, reviewer, settings, tmp_path
):
    flows.keep_values_in(tmp_path, settings)
    run = started(main_job(flows.LARGE), key="large")
    approval = pending(run)
    shown = manage("show", "large", "--json")
    assert shown.json["steps"][0]["result"] == {"text": flows.LARGE}
    assert "@sha256" not in shown.out

    flows.lose_values_in(tmp_path)
    assert keys(manage("list", "--task", "deliver", "--json")) == {"large"}
    assert manage("status").code == 0
    ran = manage("show", "large")
    assert (ran.code, approval.digest in ran.out) == (0, False)
    assert "cannot be shown or approved. The stored value" in ran.words
    ran = manage("approve", approval.pk, "--user", "reviewer", "--digest", approval.digest)
    assert (ran.code, fresh(approval).state) == (2, "pending")
    assert "cannot be read" in manage("check").out
