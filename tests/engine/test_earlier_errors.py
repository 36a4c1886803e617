"""An error is kept after its step has succeeded, apart from the error that says it has not."""

import json
from io import StringIO

import pytest
from django.core.management import call_command
from django.db import connections

import durable_agent
from durable_agent import NotSent, Refused, WorkflowTask
from tests.conftest import on_postgresql
from tests.site.tasks import gather, main_job
from tests.support.provider import provider
from tests.support.world import advance, approved, drain, fresh, started

pytestmark = [on_postgresql, pytest.mark.usefixtures("database")]


def errors_of(run):
    return [
        (step.error, step.earlier_error and step.earlier_error.message) for step in run.steps.all()
    ]


def shown(run, *more):
    call_command("durable", "show", str(run.pk), *more, stdout=(out := StringIO()))
    return out.getvalue()


def test_each_kind_of_step_keeps_it_as_a_payload(database, reviewer, staff, configure):
    configure(ENCRYPTION_KEYS=["k" * 50])
    provider.before("gather", ConnectionError("secret 1"))
    provider.before("draft", Refused("secret 2"))
    provider.before("deliver", NotSent("secret 3"))
    run = started(main_job())
    advance(60)
    assert fresh(run).state == "failed"
    durable_agent.resume(run)
    drain()
    approved(run, reviewer)
    advance(60)

    run = fresh(run)
    assert (run.state, run.error, run.earlier_error.message) == ("completed", None, "secret 2")
    assert errors_of(run) == [(None, "secret 1"), (None, "secret 2"), (None, "secret 3")]
    assert [provider.count(name) for name in ("gather", "draft", "deliver")] == [1, 1, 1]
    assert "Earlier error in deliver, which then succeeded" in shown(run)
    staff("reader")
    [step, *_] = json.loads(text := shown(run, "--json", "--user", "reader"))["steps"]
    assert (step["error"], step["earlier_error"]["type"]) == (None, "ConnectionError")
    assert "secret" not in text
    with connections[database].cursor() as cursor:
        cursor.execute(
            "SELECT error_json FROM durable_agent_step "
            "UNION ALL SELECT earlier_error_json FROM durable_agent_run"
        )
        assert "secret" not in str(cursor.fetchall())

    durable_agent.erase(run)
    assert (errors_of(run), fresh(run).earlier_error) == ([(None, None)] * 3, None)


def test_a_replay_takes_the_result_and_a_workflows_own_error_is_kept(task):
    def flow():
        gathered = gather("a")
        provider.call("own code")
        return gathered

    provider.before("gather", ConnectionError("Away."))
    provider.before("own code", KeyError("bug"))
    run = started(task(WorkflowTask, flow).s())
    advance(60)
    durable_agent.resume(run)
    drain()

    run = fresh(run)
    assert (run.result, run.earlier_error.name) == ({"text": "a"}, "KeyError")
    assert (errors_of(run), provider.count("gather")) == ([(None, "Away.")], 1)

    durable_agent.revise(run, redo=["gather"])
    drain()
    assert errors_of(run) == [(None, "Away."), (None, None)]
