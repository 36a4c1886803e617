"""Model requests, made by the real SDKs and counted at the server."""

import asyncio
import itertools

import pytest
from django.apps import apps
from openai import AsyncOpenAI
from pydantic import BaseModel
from pydantic_ai import Agent, BinaryContent, ModelRetry, PromptedOutput
from pydantic_ai.capabilities import BatchModelRequests, ModelFallback
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.models.test import TestModel
from pydantic_ai.providers.openai import OpenAIProvider

from durable_agent import (
    Budget,
    InvalidValue,
    Unsupported,
    WorkflowTask,
    notify,
    resolve,
    start,
    wait_for,
)
from durable_agent.integrations.pydantic_ai import durable as wrap
from durable_agent.models import Charge, Observation, Operation
from tests.conftest import on_postgresql
from tests.integrations.pydantic_ai.script import calling, fresh, names
from tests.support.model_server import Reply

pytestmark = on_postgresql

MODELS = ["openai-chat:gpt-4o", "openai-responses:gpt-4o", "anthropic:claude-sonnet-5-5"]


@pytest.fixture
def replayed(database, durable, task):
    """Runs a function in a workflow, and then again as a replay."""

    def play(function, between=lambda: None):
        async def twice():
            result = await function()
            await wait_for("again")
            return result

        run = start(task(WorkflowTask, twice).s())
        durable.drain()
        between()
        notify(run, "again")
        durable.drain()
        return fresh(run)

    return play


async def output(agent, prompt="Help.", **given):
    return (await agent.run(prompt, **given)).output


@pytest.mark.parametrize("model", MODELS)
def test_a_request_is_a_paid_step_with_its_id_and_cost(server, converse, model):
    run = converse(wrap(Agent(model, name="support", instructions="Be brief.")))

    assert (run.result, names(run)) == ("Hello there.", ["support:model"])
    assert Operation.objects.get().payload.arguments["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Help."},
    ]
    assert Observation.objects.get().ref in ("chatcmpl-1", "resp_1", "msg_1")
    assert Charge.objects.get().tokens == 120
    assert Charge.objects.get().nano_usd > 0


@pytest.mark.parametrize("model", MODELS[::2])
def test_a_429_is_retried_by_the_run_and_not_by_the_client(server, converse, durable, model):
    server.fail_next(status=429, headers={"Retry-After": "30"})
    run = converse(wrap(Agent(model)))
    durable.advance(20)
    assert (fresh(run).reason, len(server.requests)) == ("retry", 1)

    durable.advance(20)
    assert (fresh(run).result, len(server.requests)) == ("Hello there.", 2)


@pytest.mark.parametrize("model", MODELS[::2])
def test_a_500_is_retried_and_a_lost_answer_is_bought_once_more(server, converse, durable, model):
    for fault in [*[{"status": 500}] * 6, {"fault": "drop"}]:
        server.fail_next(**fault)
    run = converse(wrap(Agent(model)))
    durable.advance(120)

    assert (fresh(run).result, len(server.requests)) == ("Hello there.", 8)


@pytest.mark.parametrize("fault", [{"status": 307}, {"fault": "drop"}, {"fault": "hang"}])
def test_with_no_repeats_a_request_in_doubt_is_made_once_and_blocks(server, converse, fault):
    client = AsyncOpenAI()  # Which retries, and follows redirects.
    agent = Agent(OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=client)))
    server.fail_next(**fault)

    run = converse(wrap(agent, repeat_unknown=0, timeout=1.5 if "hang" in fault.values() else 60))

    assert (run.state, Operation.objects.get().state) == ("blocked", "unknown")
    assert len(server.requests) == 1
    assert agent.model.client.max_retries == 2


def test_a_person_can_order_the_request_again(server, agent, converse, durable, reviewer):
    server.fail_next(fault="drop")
    run = converse(wrap(agent, repeat_unknown=0))
    durable.advance(700)
    resolve(Operation.objects.get(), attempt=1, user=reviewer, note="Pay again.", resend=True)
    durable.drain()
    assert (fresh(run).result, len(server.requests)) == ("Hello there.", 2)


def test_a_client_of_ones_own_outlives_the_event_loop_of_a_pass(server, converse, durable):
    model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=AsyncOpenAI()))
    server.script = lambda request: Reply("Hello.", headers={"Connection": "keep-alive"})
    support = wrap(Agent(model))
    assert [converse(support).result for _ in range(2)] == ["Hello."] * 2


def with_fallback(how):
    if how == "model":
        return Agent(FallbackModel(MODELS[0], MODELS[2], fallback_on=lambda error: True))
    return Agent(MODELS[0], capabilities=[ModelFallback(MODELS[2])])


@pytest.mark.parametrize("how", ["model", "capability"])
def test_a_fallback_follows_a_refusal_but_never_a_doubt(server, converse, how):
    server.fail_next(status=400)
    assert converse(wrap(with_fallback(how))).result == "Hello there."
    assert [one.body["model"] for one in server.requests] == ["gpt-4o", "claude-sonnet-5-5"]

    server.fail_next(fault="drop")
    assert converse(wrap(with_fallback(how), repeat_unknown=0)).reason == "unknown_outcome"
    assert len(server.requests) == 3


def test_a_fallback_chain_that_is_all_unavailable_is_tried_again(server, converse, durable):
    server.fail_next(status=503)
    server.fail_next(status=503)
    run = converse(wrap(with_fallback("model")))
    durable.advance(60)

    run.refresh_from_db()
    assert (run.result, len(server.requests)) == ("Hello there.", 3)


@pytest.mark.parametrize("how", ["model", "capability"])
@pytest.mark.slow
def test_a_fallback_takes_over_in_an_outage_and_the_last_waits_for_its_end(
    server, converse, durable, how
):
    away = {"gpt-4o"}
    server.script = lambda request: Reply(
        "Hi.", status=500 if request.body["model"] in away else 200
    )
    support = wrap(with_fallback(how))
    runs = [converse(support) for _ in range(6)]
    durable.advance(16)
    assert [fresh(run).result for run in runs] == ["Hi."] * 6

    away.add("claude-sonnet-5-5")
    run = converse(support)
    durable.advance(60)
    away.clear()
    durable.advance(20)
    assert fresh(run).result == "Hi."


def test_a_replay_ignores_times_and_ids(server, agent, replayed):
    attempts = iter(["no", "yes"])
    server.script = lambda request: next(attempts)

    @agent.output_validator
    def agree(text: str) -> str:
        if text == "no":
            raise ModelRetry("Say yes.")
        return text

    picture = BinaryContent(b"\x89PNG", media_type="image/png")
    run = replayed(lambda: output(wrap(agent), ["Look.", picture]))
    assert (run.result, len(server.requests)) == ("yes", 2)


def test_another_question_blocks_and_a_new_tool_or_system_prompt_does_not(server, agent, replayed):
    support = wrap(agent)
    run = replayed(lambda: output(support), lambda: agent.tool_plain(name="new")(lambda: 1))
    assert run.state == "completed"

    told = ["Be terse.", "Be kind."]
    run = replayed(lambda: output(support, instructions=told.pop()))
    assert (run.state, len(server.requests)) == ("completed", 2)

    asked = ["Who?", "Where?"]
    run = replayed(lambda: output(support, asked.pop()))
    assert (run.reason, len(server.requests)) == ("input_changed", 3)
    assert "messages" in run.detail


@pytest.mark.parametrize("way", ["instructions", "system_prompt"])
def test_a_computed_prompt_may_differ_on_a_replay(server, agent, replayed, way):
    days = itertools.count(1)
    getattr(agent, way)(lambda: f"It is day {next(days)}.")

    run = replayed(lambda: output(wrap(agent)))

    assert (run.state, len(server.requests)) == ("completed", 1)
    assert Operation.objects.get().payload.arguments["instructions"] == "It is day 1."


@pytest.mark.filterwarnings("ignore:The .X-Token. header")  # It assumes that all is stored.
def test_no_secret_is_stored(server, agent, converse):
    server.fail_next(status=400, text="Bad key-for-tests", headers={"Set-Cookie": "secret-3"})
    settings = {"extra_headers": {"X-Token": "secret-1"}, "extra_body": {"token": "secret-2"}}
    states = [converse(wrap(agent), model_settings=settings).state for _ in range(2)]

    assert states == ["failed", "completed"]
    assert server.requests[1].headers["X-Token"] == "secret-1"
    tables = apps.get_app_config("durable_agent").get_models()
    stored = str([list(table.objects.values()) for table in tables])
    assert "Be brief." in stored
    assert "secret-" not in stored
    assert "key-for-tests" not in stored


def test_a_key_that_no_header_can_hold_is_not_quoted(server, converse):
    provider = OpenAIProvider(api_key="secret-key\n")
    run = converse(wrap(Agent(OpenAIChatModel("gpt-4o", provider=provider))))
    assert (run.state, "Copy it again" in run.detail, server.requests) == ("failed", True, [])


class Verdict(BaseModel):
    refund: bool


def test_structured_output(server, replayed):
    server.script = calling(("final_result", {"refund": True}))
    assert replayed(lambda: output(wrap(Agent(MODELS[0], output_type=Verdict)))).result == {
        "refund": True
    }
    server.script = lambda request: '{"refund": false}'
    prompted = Agent(MODELS[0], output_type=PromptedOutput(Verdict))
    assert replayed(lambda: output(wrap(prompted))).result == {"refund": False}
    assert len(server.requests) == 2


async def streamed(agent):
    async with agent.run_stream("Help.") as stream:
        return [text async for text in stream.stream_text()][-1]


@pytest.mark.parametrize("model", MODELS)
def test_a_stream_is_stored_once_it_is_whole(server, replayed, model):
    support = wrap(Agent(model), repeat_unknown=0)
    assert replayed(lambda: streamed(support)).result == "Hello there."
    assert [one.body["stream"] for one in server.requests] == [True]
    assert Charge.objects.get().tokens == 120

    server.script = lambda _: "word " * 20
    for fault in ("cut", "short", "error"):
        server.fail_next(fault=fault)
        assert replayed(lambda: streamed(support)).reason == "unknown_outcome", fault


def test_a_budget_stops_a_loop(server, agent, converse):
    agent.tool_plain(name="again")(lambda: "more")
    server.script = lambda request: Reply(calls=[("again", {})])
    run = converse(wrap(agent), budget=Budget(tokens=300))
    assert (run.reason, len(server.requests)) == ("budget", 3)


def test_gathered_agents_may_ask_in_another_order_on_a_replay(server, agent, replayed):
    server.script = lambda request: request.body["messages"][-1]["content"]
    delays = [0.05, 0, 0, 0.05]

    @agent.instructions
    async def slowly() -> str:
        await asyncio.sleep(delays.pop())
        return "Be kind."

    support = wrap(agent)
    run = replayed(lambda: asyncio.gather(output(support, "a"), output(support, "b")))
    assert run.result == ["a", "b"]


def test_the_model_may_be_replaced(server, agent, converse):
    assert converse(wrap(agent), model=TestModel(custom_output_text="One.")).result == "One."
    with agent.override(model=TestModel(custom_output_text="Two.")):
        assert converse(wrap(agent)).result == "Two."
    assert converse(wrap(agent), model=MODELS[2]).result == "Hello there."
    assert [one.body["model"] for one in server.requests] == ["claude-sonnet-5-5"]


def test_misuse_is_named(server, agent, converse):
    assert "Leave it out" in converse(wrap(agent), capabilities=[BatchModelRequests()]).detail
    with pytest.raises(Unsupported, match="Run it in a WorkflowTask"):
        asyncio.run(wrap(agent).run("Help."))
    with pytest.raises(InvalidValue, match="Give the Agent itself"):
        wrap(wrap(agent))
    with pytest.raises(InvalidValue, match="Give a Backoff"):
        wrap(agent, retries=3)
    assert not server.requests
