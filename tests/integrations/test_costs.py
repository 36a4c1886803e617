"""A reply costs the same whichever way it was asked for. The sums are from the price lists."""

from decimal import Decimal

import agents
import pydantic_ai
import pytest
from openai import AsyncOpenAI
from pydantic_ai.capabilities import NativeTool
from pydantic_ai.native_tools import AdvisorTool

from durable_agent import Budget, PaidTask, WorkflowTask, start
from durable_agent.integrations import openai_agents
from durable_agent.integrations import pydantic_ai as for_pydantic_ai
from durable_agent.integrations.anthropic import message
from durable_agent.integrations.openai import chat, respond
from durable_agent.models import Charge
from durable_agent.rules.budgets import dollars
from tests.conftest import on_sqlite
from tests.support.model_server import Reply

pytestmark = on_sqlite
agents.set_tracing_disabled(True)

HELLO = [{"role": "user", "content": "Hello."}]
PLAIN = {"input_tokens": 1_000, "output_tokens": 200}
CHAT = {"prompt_tokens": 1_000, "completion_tokens": 200, "total_tokens": 1_200}
REASONING = {"completion_tokens_details": {"reasoning_tokens": 8_000}, "total_tokens": 9_200}
HOUR = {
    "cache_creation_input_tokens": 10_000,
    "cache_creation": {"ephemeral_1h_input_tokens": 10_000},
}
AUDIO = {"prompt_tokens_details": {"audio_tokens": 800, "cached_tokens": 600}}
SEARCHES = {"server_tool_use": {"web_search_requests": 3, "web_fetch_requests": 0}}
UNCACHED = {"cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}
ASIDE = {"input_tokens": 10_000, "output_tokens": 1_000, **UNCACHED}
TURN = {"type": "message", **PLAIN, **UNCACHED}
COMPACTION = {"iterations": [{"type": "compaction", **ASIDE}, TURN]}
ADVICE = {"iterations": [{"type": "advisor_message", "model": "claude-opus-4-8", **ASIDE}, TURN]}

# The API, the model, the reply's fields, its dollars and its tokens. Rates are for a million.
REPLIES = {
    # 3 read and 15 written. xAI counts reasoning beside the completion, and a gateway within it.
    "reasoning": ("chat", "grok-4", {"usage": CHAT | REASONING}, "0.126", 9_200),
    "reasoning within": (
        "chat",
        "grok-4",
        {"usage": CHAT | REASONING | {"completion_tokens": 8_200}},
        "0.126",
        9_200,
    ),
    # 2.50 and 20, which is twice the usual.
    "priority": ("responses", "gpt-5", {"service_tier": "priority"}, "0.00065", 120),
    "priority chat": ("chat", "gpt-5", {"service_tier": "priority"}, "0.00065", 120),
    # 1.25 and 10, and a cent for a search.
    "web search": (
        "responses",
        "gpt-5",
        {"tool_usage": {"web_search": {"num_requests": 2}}},
        "0.020325",
        120,
    ),
    # 10 and 50, which is twice the usual.
    "fast": ("messages", "claude-opus-4-8", {"usage": PLAIN | {"speed": "fast"}}, "0.02", 1_200),
    # 3 and 15, 6 into the cache for an hour, and a cent for a search.
    "hour": ("messages", "claude-sonnet-4-5", {"usage": PLAIN | HOUR}, "0.066", 11_200),
    "searches": ("messages", "claude-sonnet-4-5", {"usage": PLAIN | SEARCHES}, "0.036", 1_200),
    "compaction": ("messages", "claude-sonnet-4-5", {"usage": PLAIN | COMPACTION}, "0.051", 12_200),
    # The advisor's are 5 and 25.
    "advisor": ("messages", "claude-sonnet-4-6", {"usage": PLAIN | ADVICE}, "0.081", 12_200),
    # At least 400 of the audio tokens are cached: 32 for the others, 0.40 cached, 16 written.
    "cached audio": ("chat", "gpt-realtime", {"usage": CHAT | AUDIO}, "0.01624", 1_200),
}


async def directly(api, model):
    if api == "messages":
        await message(HELLO, model=model, max_tokens=9)
    else:
        await (chat if api == "chat" else respond)(HELLO, model=model)


async def with_pydantic_ai(api, model):
    prefix = "anthropic" if api == "messages" else f"openai-{api}"
    is_advised = model == REPLIES["advisor"][1]
    advisor = [NativeTool(AdvisorTool(model="claude-opus-4-8"))] if is_advised else []
    agent = pydantic_ai.Agent(f"{prefix}:{model}", capabilities=advisor)
    await for_pydantic_ai.durable(agent).run("Hello.")


async def with_the_agents_sdk(api, model):
    kind = agents.OpenAIChatCompletionsModel if api == "chat" else agents.OpenAIResponsesModel
    await agents.Runner.run(agents.Agent("clerk", model=kind(model, AsyncOpenAI())), "Hello.")


@pytest.fixture
def play(database, durable, task):
    def play(function, **options):
        async def conversation():
            await function()

        run = start(task(WorkflowTask, conversation).s(), **options)
        durable.drain()
        run.refresh_from_db()
        return run

    return play


@pytest.mark.parametrize(
    ("ask", "name"),
    [
        (ask, name)
        for ask in (directly, with_pydantic_ai, with_the_agents_sdk)
        for name, (api, *_) in REPLIES.items()
        if (ask, api) != (with_the_agents_sdk, "messages")
    ],
)
def test_all_that_is_billed_is_counted(play, server, ask, name):
    api, model, fields, usd, tokens = REPLIES[name]
    server.fail_next(fields=fields)

    assert play(lambda: ask(api, model)).state == "completed"

    charge = Charge.objects.get()
    assert (dollars(charge.nano_usd), charge.tokens) == (Decimal(usd), tokens)


def test_a_cost_that_a_gateway_states_is_taken(play, server):
    server.fail_next(fields={"usage": CHAT | {"logfire_ai_gateway": {"cost": "0.5"}}})
    play(lambda: with_pydantic_ai("chat", "gpt-4o"))
    assert dollars(Charge.objects.get().nano_usd) == Decimal("0.5")


def delegating_in_pydantic_ai(is_streamed):
    async def research() -> str:
        expert = pydantic_ai.Agent("openai-chat:gpt-4o")
        if not is_streamed:
            return (await expert.run("Look.")).output
        async with expert.run_stream("Look.") as stream:
            return await stream.get_output()

    lead = pydantic_ai.Agent("openai-chat:gpt-4o", tools=[research])
    return for_pydantic_ai.durable(lead, tools={"research": PaidTask}).run("Go.")


def delegating_in_the_agents_sdk(is_streamed):
    @agents.function_tool
    async def research() -> str:
        expert = agents.Agent("expert", model=agents.OpenAIResponsesModel("gpt-4o", AsyncOpenAI()))
        desk = agents.Agent("desk", model="gpt-4o", handoffs=[expert])
        if not is_streamed:
            return (await agents.Runner.run(desk, "Look.")).final_output
        result = agents.Runner.run_streamed(desk, "Look.")
        async for _ in result.stream_events():
            pass
        return result.final_output

    lead = agents.Agent("lead", model="gpt-4o", tools=[research])
    return agents.Runner.run(openai_agents.durable(lead, tools={"research": PaidTask}), "Go.")


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("team", [delegating_in_pydantic_ai, delegating_in_the_agents_sdk])
def test_an_agent_inside_a_tool_counts_against_the_budget(play, server, team, is_streamed):
    server.script = lambda request: (
        Reply(calls=[(request.tools[0], {})])
        if request.tools
        else Reply("Facts.", input_tokens=10**6)
    )

    run = play(lambda: team(is_streamed), budget=Budget(usd=1))

    assert run.reason == "budget"
    small = len(server.requests) - 1
    assert sum(charge.tokens for charge in Charge.objects.all()) == 1_000_020 + 120 * small
