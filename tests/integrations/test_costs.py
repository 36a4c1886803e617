"""A reply costs the same whichever way it was asked for. The sums are from the price lists."""

import subprocess
import sys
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
from durable_agent.rules.money import dollars
from tests.conftest import on_postgresql
from tests.support.model_server import Reply

pytestmark = on_postgresql
agents.set_tracing_disabled(True)

HELLO = [{"role": "user", "content": "Hello."}]
PLAIN = {"input_tokens": 1_000, "output_tokens": 200}
CHAT = {"prompt_tokens": 1_000, "completion_tokens": 200, "total_tokens": 1_200}
REASONING = {"completion_tokens_details": {"reasoning_tokens": 8_000}, "total_tokens": 9_200}
BRIEF = {"completion_tokens_details": {"reasoning_tokens": 100}, "total_tokens": 1_300}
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
    "brief reasoning": ("chat", "grok-4", {"usage": CHAT | BRIEF}, "0.0075", 1_300),
    "brief reasoning within": (
        "chat",
        "grok-4",
        {"usage": CHAT | BRIEF | {"completion_tokens": 300}},
        "0.0075",
        1_300,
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


def test_reasoning_beside_a_streamed_completion_is_counted(play, server):
    async def ask():
        agent = for_pydantic_ai.durable(pydantic_ai.Agent("openai-chat:grok-4"))
        async with agent.run_stream("Hello.") as stream:
            await stream.get_output()

    server.script = lambda request: Reply("Hello.", fields={"usage": CHAT | BRIEF})
    play(ask)

    charge = Charge.objects.get()
    assert (dollars(charge.nano_usd), charge.tokens) == (Decimal("0.0075"), 1_300)


def test_a_cost_that_a_gateway_states_is_taken(play, server):
    server.fail_next(fields={"usage": CHAT | {"logfire_ai_gateway": {"cost": "0.5"}}})
    play(lambda: with_pydantic_ai("chat", "gpt-4o"))
    assert dollars(Charge.objects.get().nano_usd) == Decimal("0.5")


async def a_pydantic_agent() -> str:
    return (await pydantic_ai.Agent("openai-chat:gpt-4o").run("Look.")).output


async def a_streamed_pydantic_agent() -> str:
    async with pydantic_ai.Agent("openai-chat:gpt-4o").run_stream("Look.") as stream:
        return await stream.get_output()


def desk():
    expert = agents.Agent("expert", model=agents.OpenAIResponsesModel("gpt-4o", AsyncOpenAI()))
    return agents.Agent("desk", model="gpt-4o", handoffs=[expert])


async def an_sdk_agent() -> str:
    return (await agents.Runner.run(desk(), "Look.")).final_output


async def a_streamed_sdk_agent() -> str:
    result = agents.Runner.run_streamed(desk(), "Look.")
    async for _ in result.stream_events():
        pass
    return result.final_output


def a_sync_sdk_agent() -> str:
    return agents.Runner.run_sync(desk(), "Look.").final_output


def in_pydantic_ai(tool):
    is_task = isinstance(tool, PaidTask)
    tools = [for_pydantic_ai.as_tool(tool) if is_task else tool]
    lead = pydantic_ai.Agent("openai-chat:gpt-4o", tools=tools)
    kinds = {} if is_task else {tool.__name__: PaidTask}
    return for_pydantic_ai.durable(lead, tools=kinds).run("Go.")


def in_the_agents_sdk(tool):
    is_task = isinstance(tool, PaidTask)
    tools = [openai_agents.as_tool(tool) if is_task else agents.function_tool(tool)]
    lead = agents.Agent("lead", model="gpt-4o", tools=tools)
    kinds = {} if is_task else {tool.__name__: PaidTask}
    return agents.Runner.run(openai_agents.durable(lead, tools=kinds), "Go.")


@pytest.mark.parametrize("lead", [in_pydantic_ai, in_the_agents_sdk])
@pytest.mark.parametrize(
    ("tool", "is_task"),
    [
        (a_pydantic_agent, False),
        (a_pydantic_agent, True),
        (a_streamed_pydantic_agent, False),
        (an_sdk_agent, False),
        (an_sdk_agent, True),
        (a_streamed_sdk_agent, False),
        (a_sync_sdk_agent, False),
    ],
)
@pytest.mark.slow
def test_an_agent_inside_a_tool_counts_against_the_budget(play, server, task, lead, tool, is_task):
    server.script = lambda request: (
        Reply(calls=[(request.tools[0], {})])
        if request.tools
        else Reply("Facts.", input_tokens=10**6)
    )
    tool = task(PaidTask, tool) if is_task else tool

    run = play(lambda: lead(tool), budget=Budget(usd=1))

    assert run.reason == "budget"
    small = len(server.requests) - 1
    assert sum(charge.tokens for charge in Charge.objects.all()) == 1_000_020 + 120 * small


@pytest.mark.parametrize(
    ("lead", "tool"), [(in_pydantic_ai, an_sdk_agent), (in_the_agents_sdk, a_pydantic_agent)]
)
def test_the_other_frameworks_client_does_not_retry(play, server, lead, tool):
    server.fail_next(calls=[(tool.__name__, {})])
    server.fail_next(status=500)

    assert (play(lambda: lead(tool)).reason, len(server.requests)) == ("unknown_outcome", 2)


IMPORTING_IN_A_TOOL = """
import sys
import pydantic_ai
import pytest
from durable_agent import WorkflowTask, start
from durable_agent.integrations.pydantic_ai import durable as wrap
from durable_agent.models import Charge
from tests.conftest import task
from tests.integrations.conftest import server

@pytest.mark.django_db
def test(server, durable, task):
    async def research() -> None:
        assert "agents" not in sys.modules
        import agents
        agents.set_tracing_disabled(True)
        await agents.Runner.run(agents.Agent("expert", model="gpt-4o"), "Look.")

    async def conversation():
        await wrap(pydantic_ai.Agent("openai-chat:gpt-4o", tools=[research])).run("Go.")

    server.fail_next(calls=[("research", {})])
    start(task(WorkflowTask, conversation).s())
    durable.drain()
    assert sum(charge.tokens for charge in Charge.objects.all()) == 3 * 120
"""


@pytest.mark.slow
def test_the_other_framework_is_left_for_the_tool_to_import(database, tmp_path):
    (file := tmp_path / "test_importing.py").write_text(IMPORTING_IN_A_TOOL)
    command = [sys.executable, "-m", "pytest", "-c", "pyproject.toml", file]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
