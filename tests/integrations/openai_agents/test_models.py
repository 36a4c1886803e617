import asyncio
import itertools
from datetime import timedelta

import pytest
from agents import (
    ModelBehaviorError,
    ModelRetrySettings,
    ModelSettings,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    RunConfig,
    Runner,
    WebSearchTool,
    retry_policies,
)
from django.apps import apps
from openai import AsyncOpenAI
from pydantic import BaseModel

from durable_agent import Budget, SendTask, resume, sleep, start
from durable_agent.integrations.openai_agents import durable as wrap
from durable_agent.models import Charge, Operation
from tests.integrations.openai_agents.desk import (
    LOOK_UP,
    REFUND,
    calling,
    clerk,
    look_up,
    refund,
    steps_of,
)
from tests.support import model_server_formats


@pytest.fixture(params=[OpenAIResponsesModel, OpenAIChatCompletionsModel])
def model(request, server):
    return request.param("gpt-4o-mini", AsyncOpenAI())


def stored_text():
    tables = apps.get_app_config("durable_agent").get_models()
    rows = (row for table in tables for row in table.objects.values_list())
    return "".join(str(value) for row in rows for value in row)


def test_requests_are_paid_steps_that_replay(play, server, model, durable, admin_user):
    server.script = calling(LOOK_UP, REFUND)

    run = play(wrap(clerk(look_up, refund, model=model), tools={"refund": SendTask}))
    durable.approve(run, admin_user)

    assert run.result == "A1 cost $15 | refund-1"
    assert len(server.requests) == 3
    names = ["model", "look_up", "model#2", "refund", "model#3"]
    assert steps_of(run) == [f"clerk:{name}" for name in names]
    last = run.steps.get(name="clerk:model#3").operation
    assert "req_3" in last.observations.values_list("ref", flat=True)
    assert [one["role"] for one in last.payload.arguments["messages"]] == [
        *("system", "user"),
        *("assistant", "tool") * 2,
    ]
    charges = Charge.objects.filter(tokens=120)
    assert charges.count() == 3
    assert all(charge.nano_usd == 27_000 for charge in charges)


def test_a_busy_provider_is_asked_once_for_each_attempt(play, server, model, durable):
    server.fail_next(status=429)
    eager = ModelRetrySettings(max_retries=3, policy=retry_policies.provider_suggested())

    run = play(clerk(model=model, model_settings=ModelSettings(retry=eager)))
    assert (run.reason, len(server.requests)) == ("retry", 1)

    durable.advance(timedelta(minutes=1))
    run.refresh_from_db()
    assert (run.result, len(server.requests)) == ("Hello there.", 2)


def test_a_500_is_retried_and_a_lost_answer_is_bought_once_more(play, server, model, durable):
    for fault in [*[{"status": 500}] * 6, {"fault": "drop"}]:
        server.fail_next(**fault)

    run = play(clerk(model=model))
    durable.advance(120)

    run.refresh_from_db()
    assert (run.result, len(server.requests)) == ("Hello there.", 8)


@pytest.mark.parametrize("fault", [{"status": 307}, {"fault": "drop"}])
def test_with_no_repeats_a_doubtful_request_is_not_made_again(play, server, model, fault):
    server.fail_next(**fault)

    run = play(wrap(clerk(model=model), repeat_unknown=0))

    assert (run.state, Operation.objects.get().state) == ("blocked", "unknown")
    assert len(server.requests) == 1


@pytest.mark.parametrize("whose", ["ours", "the SDK's"])
def test_a_timeout_is_unknown(play, server, whose):
    server.fail_next(fault="hang")
    timed = clerk(model_settings=ModelSettings(timeout=0.5))

    run = play(wrap(clerk(), timeout=0.5) if whose == "ours" else timed)

    assert (run.reason, Operation.objects.get().state) == ("retry", "unknown")
    assert len(server.requests) == 1


def test_a_refused_request_fails_the_run_until_it_is_resumed(play, server):
    server.fail_next(status=401)
    run = play(clerk())
    assert run.state == "failed"

    resume(run)

    assert play(clerk(), run).result == "Hello there."
    assert len(server.requests) == 2


def test_an_answer_that_was_cut_short_is_a_known_outcome(play, server, monkeypatch):
    chat = model_server_formats.Chat
    whole = chat.whole

    def cut_short(*args):
        answer = whole(*args)
        answer["choices"][0]["finish_reason"] = "length"
        return answer

    monkeypatch.setattr(chat, "whole", cut_short)
    server.script = lambda request: ""

    run = play(clerk(model=OpenAIChatCompletionsModel("gpt-4o-mini", AsyncOpenAI())))

    assert (run.state, run.error.name) == ("failed", ModelBehaviorError.__name__)
    assert (Operation.objects.get().state, Charge.objects.get().tokens) == ("done", 120)


def test_changed_instructions_apply_to_new_turns(play, server, durable, admin_user, provider):
    server.script = calling(REFUND)
    run = play(wrap(clerk(refund), tools={"refund": SendTask}))

    play(wrap(clerk(refund, instructions="Be terse."), tools={"refund": SendTask}), run)
    durable.approve(run, admin_user)

    assert [one.body["instructions"] for one in server.requests] == ["Be clerk.", "Be terse."]
    assert (run.result, provider.received["refund"]) == ("refund-1", ["A1"])


def test_computed_instructions_may_differ_on_a_replay(play, server, durable, admin_user):
    days = itertools.count(1)
    agent = clerk(refund, instructions=lambda run, agent: f"It is day {next(days)}.")
    server.script = calling(REFUND)

    run = durable.approve(play(wrap(agent, tools={"refund": SendTask})), admin_user)

    assert (run.result, len(server.requests)) == ("refund-1", 2)
    first = run.steps.get(name="clerk:model").operation
    assert first.payload.arguments["instructions"] == "It is day 1."


def test_no_secret_is_stored(play, server):
    settings = ModelSettings(
        extra_headers={"X-Token": "header-secret"},
        extra_query={"key": "query-secret"},
        extra_body={"api_key": "body-secret"},
    )
    server.fail_next(status=429, text="Slow down, key-for-tests.")

    play(clerk(WebSearchTool(), model_settings=settings))

    assert server.requests[0].headers["X-Token"] == "header-secret"
    assert "Be clerk." in (text := stored_text())
    assert "-secret" not in text
    assert server.environment["OPENAI_API_KEY"] not in text


def test_the_request_is_the_one_that_the_agent_would_make_alone(play, server):
    class Verdict(BaseModel):
        is_fair: bool

    tools_first = calling(LOOK_UP)
    server.script = lambda request: '{"is_fair": true}' if request.results else tools_first(request)
    agent = clerk(look_up, model="gpt-5", output_type=Verdict)
    asyncio.run(Runner.run(agent, "Hello"))
    alone, server.requests = server.requests, []

    assert play(agent).result == {"is_fair": True}
    assert [one.body for one in server.requests] == [one.body for one in alone]
    # A kept connection would not outlive the event loop of this pass.
    assert {one.headers["Connection"] for one in server.requests} == {"close"}


def test_a_run_configs_model_takes_steps_too(play, model):
    run = play(clerk(), run_config=RunConfig(model=model))

    assert (run.result, steps_of(run)) == ("Hello there.", ["clerk:model"])


def test_a_plain_workflow_may_use_run_sync(workflow, durable, server, provider):
    server.script = calling(LOOK_UP)

    @workflow
    def converse():
        answer = Runner.run_sync(clerk(look_up), "Hello").final_output
        sleep(60)
        return answer

    run = start(converse.s())
    durable.advance(60)

    run.refresh_from_db()
    assert (run.result, len(server.requests), sum(map(len, provider.received.values()))) == (
        "A1 cost $15",
        2,
        1,
    )


def test_a_budget_stops_a_loop(workflow, durable, server):
    server.script = calling(*[LOOK_UP] * 9)

    @workflow
    async def converse():
        await Runner.run(clerk(look_up), "Hello")

    run = start(converse.s(), budget=Budget(tokens=200))
    durable.drain()

    run.refresh_from_db()
    assert (run.reason, len(server.requests)) == ("budget", 2)
