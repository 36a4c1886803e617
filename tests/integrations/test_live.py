"""An agent in `with live():`, in each framework, with the real clients and a model on loopback."""

import asyncio
from contextlib import nullcontext
from dataclasses import replace

import agents
import pydantic_ai
import pytest
from agents.testing import ScriptedModel, assistant_message
from langchain.agents import create_agent
from langchain.agents.middleware import (
    AgentMiddleware,
    PIIMiddleware,
    before_model,
    wrap_model_call,
)
from langchain.agents.structured_output import ProviderStrategy
from langchain_anthropic import ChatAnthropic
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.tools import StructuredTool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from openai import AsyncOpenAI
from pydantic import BaseModel
from pydantic_ai.capabilities import Hooks, ProcessHistory
from pydantic_ai.direct import model_request
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel

from durable_agent import WorkflowTask, live, notify, wait_for
from durable_agent.integrations import openai_agents  # noqa: F401
from durable_agent.integrations.langchain import Durable
from durable_agent.integrations.openai import chat
from durable_agent.integrations.pydantic_ai import durable as wrap
from durable_agent.models import Attempt
from tests.conftest import on_postgresql
from tests.integrations.pydantic_ai.script import names
from tests.support.feeds import half_way, stored, written
from tests.support.model_server import Reply
from tests.support.model_server_formats import Chat
from tests.support.world import advance, drain, fresh, started

pytestmark = on_postgresql
agents.set_tracing_disabled(True)

ANSWER = " ".join(f"word{number}" for number in range(40))
CLAUDE = "claude-sonnet-5-5"
QUESTION = {"messages": ["Help."]}


def note(text: str) -> str:
    """Keep a note."""
    return "Noted."


async def run_pydantic(agent, prompt="Help."):
    return (await wrap(agent).run(prompt)).output


async def run_sdk(agent, prompt="Help.", **options):
    return (await agents.Runner.run(agent, prompt, **options)).final_output


def graph(model, tools=(), *middleware, **options):
    return create_agent(model, tools, middleware=[*middleware, Durable()], **options)


async def run_graph(agent, prompt="Help."):
    return (await agent.ainvoke({"messages": [prompt]}))["messages"][-1].text


async def pydantic_stream():
    async with wrap(pydantic_ai.Agent("openai-chat:gpt-4o")).run_stream("Help.") as stream:
        return await stream.get_output()


def with_pydantic(model):
    return lambda: run_pydantic(
        pydantic_ai.Agent(model, tools=[note], model_settings={"max_tokens": 99})
    )


def with_sdk(model):
    return lambda: run_sdk(agents.Agent("desk", model=model(), tools=[agents.function_tool(note)]))


def with_langchain(model):
    return lambda: run_graph(graph(model(), [note]))


def completions():
    return agents.OpenAIChatCompletionsModel("gpt-4o", AsyncOpenAI())


AGENTS = {
    "pydantic-chat": with_pydantic("openai-chat:gpt-4o"),
    "pydantic-responses": with_pydantic("openai-responses:gpt-4o"),
    "pydantic-messages": with_pydantic(f"anthropic:{CLAUDE}"),
    "sdk-chat": with_sdk(completions),
    "sdk-responses": with_sdk(lambda: "gpt-4o"),
    "langchain-chat": with_langchain(lambda: ChatOpenAI(model="gpt-4o")),
    "langchain-responses": with_langchain(
        lambda: ChatOpenAI(use_responses_api=True, model="gpt-4o")
    ),
    "langchain-messages": with_langchain(lambda: ChatAnthropic(model=CLAUDE)),
}
# Other ways to run an agent. Those that are no coroutines need a plain workflow.
WAYS = {
    "run_sync": lambda: wrap(pydantic_ai.Agent("openai-chat:gpt-4o")).run_sync("Help.").output,
    "Runner.run_sync": lambda: agents.Runner.run_sync(agents.Agent("desk"), "Help.").final_output,
    "invoke": lambda: graph(ChatOpenAI()).invoke(QUESTION)["messages"][-1].text,
    "stream": lambda: "".join(
        message.text
        for message, _ in graph(ChatAnthropic(model=CLAUDE)).stream(
            QUESTION, stream_mode="messages"
        )
    ),
    "model": lambda: Durable().model(ChatOpenAI(streaming=True)).invoke("Help.").text,
    "run_stream": lambda: asyncio.run(pydantic_stream()),
}


@pytest.fixture
def conversation(database, task, server):
    """Gives a workflow that awaits a function in a live block, and then waits for an event."""
    server.script = lambda request: ANSWER

    def define(function, is_live=True):
        async def conversation():
            with live() if is_live else nullcontext():
                result = await function()
            await wait_for("again")
            return result

        return task(WorkflowTask, conversation).s()

    return define


@pytest.fixture
def play(conversation):
    return lambda *args, **kwargs: replayed(started(conversation(*args, **kwargs)))


def replayed(run):
    advance(60)
    notify(run, "again")
    drain()
    return fresh(run)


def answers(*texts):
    return [("answer", text) for text in texts]


def are_streams(server):
    return [bool(one.body.get("stream")) for one in server.requests]


def is_a_beginning(text):
    return ANSWER.startswith(text) and 0 < len(text) < len(ANSWER)


@pytest.mark.parametrize("name", AGENTS)
def test_text_arrives_as_it_is_written_and_the_steps_are_the_same(conversation, play, server, name):
    def script(request):
        if request.results:
            return Reply("Done.", cached_tokens=40)
        return Reply(ANSWER, [("note", {"text": "SECRET"})], thinking="SECRET")

    def stored_steps(run):
        steps = [(one.name, one.input_hashes, one.result) for one in run.steps.order_by("position")]
        for _, _, result in steps[0], steps[2]:
            del result["native"]  # The framework's own, which holds times and random ids.
        return steps, list(run.charges.order_by("pk").values_list("nano_usd", "tokens"))

    server.script = script
    whole = play(AGENTS[name], is_live=False)
    assert (stored(whole), are_streams(server)) == ([], [False, False])

    server.requests.clear()
    with half_way(server, conversation(AGENTS[name])) as run:
        assert is_a_beginning(written(run))
    run = replayed(run)

    assert (stored(run), are_streams(server)) == (answers(ANSWER, "Done."), [True, True])
    assert (run.result, stored_steps(run)) == ("Done.", stored_steps(whole))
    assert [(one.nano_usd > 0, one.tokens) for one in run.charges.all()] == [(True, 120)] * 2


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_run_an_agent_is_live(database, task, server, way):
    def conversation():
        with live():
            return WAYS[way]()

    server.script = lambda request: ANSWER
    with half_way(server, task(WorkflowTask, conversation).s()) as run:
        assert is_a_beginning(written(run))
    assert (fresh(run).result, stored(run)) == (ANSWER, answers(ANSWER))


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        *((name, "short") for name in AGENTS if name not in ("sdk-chat", "langchain-responses")),
        ("pydantic-messages", "error"),
        ("sdk-chat", "error"),
        ("langchain-responses", "cut"),
    ],
)
@pytest.mark.slow
def test_a_stream_that_fails_is_taken_back(conversation, server, name, fault):
    for change in {"status": 500}, {"fault": "early error"}, {"fault": fault}:
        server.fail_next(**change)
    run = started(conversation(AGENTS[name]))
    for _ in range(3):
        assert [kind for kind, _ in stored(run) if kind != "retract"] == []
        advance(60)

    assert [one for one in stored(run) if one[0] != "retract"] == answers(ANSWER)
    outcomes = Attempt.objects.order_by("number").values_list("reported", flat=True)
    assert list(outcomes) == ["not_sent", "not_sent", "unknown", "success"]
    assert len(server.requests) == 4


@pytest.mark.parametrize("name", ["langchain-chat", "sdk-chat"])
def test_a_stream_may_repeat_the_role_and_not_number_its_calls(play, server, monkeypatch, name):
    """So does Gemini's compatible endpoint."""

    def loosely(*args, events=Chat.events):
        for event in events(*args):
            for choice in () if isinstance(event, str) else event["choices"]:
                choice["delta"]["role"] = "assistant"
                for call in choice["delta"].get("tool_calls", ()):
                    del call["index"]
            yield event

    monkeypatch.setattr(Chat, "events", loosely)
    calls = [("note", {"text": text}) for text in "ab"]
    server.script = lambda request: " ".join(request.results) or Reply("One moment.", calls)
    run = play(AGENTS[name])
    assert (stored(run), len(server.requests)) == (answers("One moment.", "Noted. Noted."), 2)


def tells(request):
    """Whoever is asked for help calls its first tool once. Anybody else is told a secret."""
    if "Help." not in str(request.body):
        return "SECRET"
    if request.tools and not request.results:
        return Reply(calls=[(request.tools[0], {"input": "Look."})])
    return ANSWER


async def ask_aside(*_):
    await chat([{"role": "user", "content": "Judge."}], model="gpt-4o")


def pydantic_team(in_tool):
    async def ask(input: str) -> str:
        return await in_tool(lambda: run_pydantic(pydantic_ai.Agent("openai-chat:gpt-4o"), input))

    async def summarise(ctx: pydantic_ai.RunContext, messages):
        await ask_aside()
        await model_request(ctx.model, [pydantic_ai.ModelRequest.user_text_prompt("Sum up.")])
        return messages

    tools, capabilities = [pydantic_ai.Tool(ask, durable=False)], [ProcessHistory(summarise)]
    return run_pydantic(
        pydantic_ai.Agent("openai-chat:gpt-4o", tools=tools, capabilities=capabilities)
    )


def sdk_team(in_guardrail):
    @agents.input_guardrail
    async def judge(*_):
        await ask_aside()
        await in_guardrail(lambda: run_sdk(agents.Agent("judge"), "Judge."))
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=False)

    tools = [agents.Agent("expert").as_tool("ask", "Ask an expert.")]
    return run_sdk(agents.Agent("desk", tools=tools, input_guardrails=[judge]))


def langchain_team(in_tool):
    async def ask(input: str) -> str:
        """Ask an expert."""
        return await in_tool(lambda: run_graph(graph(ChatOpenAI()), input))

    @before_model
    async def summarise(state, runtime):
        await ask_aside()

    @wrap_model_call
    async def select(request, handler):
        await Durable().model(request.model).ainvoke("Select.")
        return await handler(request)

    tool = StructuredTool.from_function(coroutine=ask, metadata={"durable": False})
    return run_graph(graph(ChatOpenAI(), [tool], summarise, select))


@pytest.mark.parametrize("team", [pydantic_team, sdk_team, langchain_team])
def test_other_models_are_heard_only_in_a_block_of_their_own(play, server, team):
    async def in_its_own_block(function):
        with live():
            return await function()

    server.script = tells
    assert stored(play(lambda: team(lambda function: function()))) == answers(ANSWER)
    assert stored(play(lambda: team(in_its_own_block))) == answers("SECRET", ANSWER)


class Verdict(BaseModel):
    refund: bool


def test_structured_output_is_not_shown(play, server):
    async def decide():
        for output in pydantic_ai.PromptedOutput(Verdict), Verdict:
            await run_pydantic(pydantic_ai.Agent("openai-chat:gpt-4o", output_type=output))
        await run_sdk(agents.Agent("desk", output_type=Verdict))
        await run_graph(graph(ChatOpenAI(), response_format=ProviderStrategy(Verdict)))
        for model in ChatOpenAI(model="gpt-4o"), ChatAnthropic(model=CLAUDE):
            structured = (
                Durable().model(model).with_structured_output(Verdict, method="json_schema")
            )
            await structured.ainvoke("Decide.")
        return "decided"

    server.script = lambda request: '{"refund": true}'
    run = play(decide)
    assert (run.result, stored(run), len(server.requests)) == ("decided", [], 6)


def refusing_secrets(text: str) -> str:
    if "SECRET" in text:
        raise pydantic_ai.ModelRetry("Say it again.")
    return text


def validated():
    agent = pydantic_ai.Agent("openai-chat:gpt-4o")
    agent.output_validator(refusing_secrets)
    return agent


def with_a_text_function():
    return pydantic_ai.Agent(
        "openai-chat:gpt-4o", output_type=pydantic_ai.TextOutput(refusing_secrets)
    )


def hooked():
    def check(ctx, *, request_context, response):
        refusing_secrets(response.text)
        return response

    return pydantic_ai.Agent("openai-chat:gpt-4o", capabilities=[Hooks(after_model_request=check)])


def falling_back():
    def is_secret(response: pydantic_ai.ModelResponse) -> bool:
        return "SECRET" in response.text

    models = "openai-chat:gpt-4o", "openai-chat:gpt-4o-mini"
    return pydantic_ai.Agent(FallbackModel(*models, fallback_on=is_secret))


@pytest.mark.parametrize("agent", [validated, with_a_text_function, hooked, falling_back])
def test_pydantic_ai_shows_an_answer_once_it_has_passed_its_check(play, server, agent):
    server.fail_next(text="SECRET")
    assert stored(play(lambda: run_pydantic(agent()))) == answers(ANSWER)
    assert are_streams(server) == [False, False]


def test_a_checked_stream_is_shown_once_it_has_passed(play, server):
    async def converse():
        async with wrap(validated()).run_stream("Help.") as stream:
            return await stream.get_output()

    run = play(converse)
    assert (stored(run), names(run)[:2]) == (answers(ANSWER), ["agent:model", "agent:answer"])


def test_a_checked_output_that_came_from_a_tool_is_not_shown(play, server):
    @agents.output_guardrail
    def anything(context, agent, output):
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=False)

    async def converse():
        agent = pydantic_ai.Agent("openai-chat:gpt-4o", output_type=[str, note])
        agent.output_validator(refusing_secrets)
        desk = agents.Agent(
            "desk", tools=[agents.function_tool(note)], output_guardrails=[anything]
        )
        desk.tool_use_behavior = "stop_on_first_tool"
        return [await run_pydantic(agent), await run_sdk(desk)]

    server.script = lambda request: Reply(calls=[(request.tools[0], {"text": "Draft"})])
    run = play(converse)
    assert (run.result, stored(run)) == (["Noted.", "Noted."], [])


def test_a_fallback_model_is_live(conversation, server):
    server.fail_next(status=500)
    agent = pydantic_ai.Agent(FallbackModel("openai-chat:gpt-4o", f"anthropic:{CLAUDE}"))
    with half_way(server, conversation(lambda: run_pydantic(agent))) as run:
        assert is_a_beginning(written(run))
    assert stored(run) == answers(ANSWER)


def test_a_hand_off_is_heard_once_its_guardrails_have_passed(play, server):
    @agents.output_guardrail
    def no_secrets(context, agent, output):
        return agents.GuardrailFunctionOutput(None, tripwire_triggered="SECRET" in output)

    def handing_off(answer, guardrails):
        server.fail_next(text="One moment.", calls=[("transfer_to_billing", {})])
        server.fail_next(text=answer)
        billing = agents.Agent("billing", output_guardrails=guardrails)
        return stored(play(lambda: run_sdk(agents.Agent("triage", handoffs=[billing]))))

    assert handing_off(ANSWER, []) == answers("One moment.", ANSWER)
    assert handing_off(ANSWER, [no_secrets]) == answers("One moment.", ANSWER)
    assert handing_off("SECRET", [no_secrets]) == answers("One moment.")

    server.fail_next(text="SECRET")
    config = agents.RunConfig(output_guardrails=[no_secrets])
    assert stored(play(lambda: run_sdk(agents.Agent("desk"), run_config=config))) == []


def test_middleware_whose_model_calls_would_be_heard_is_refused(play, server):
    class Drafting(AgentMiddleware):
        async def awrap_model_call(self, request, handler):
            await request.model.ainvoke("Draft.")
            return await handler(request)

    run = play(lambda: run_graph(create_agent(ChatOpenAI(), middleware=[Durable(), Drafting()])))
    assert ("Put Durable last" in run.error.message, stored(run)) == (True, [])


def test_what_langchain_keeps_out_of_its_stream_is_not_shown(play, server):
    async def converse():
        model = Durable().model(ChatOpenAI())
        await model.with_config(tags=["nostream"]).ainvoke("Draft.")
        redacting = PIIMiddleware("email", apply_to_output=True)
        return await run_graph(graph(ChatOpenAI(), [], redacting))

    server.script = lambda request: "Ask ann@example.com"
    run = play(converse)
    assert (run.result, stored(run)) == ("Ask [REDACTED_EMAIL]", [])


def test_a_graph_built_by_hand_shows_its_nodes_and_not_its_tools(play, server):
    async def ask(input: str) -> str:
        """Ask an expert."""
        return (await steps.model(ChatOpenAI()).ainvoke(input)).text

    async def think(state):
        model = steps.model(ChatOpenAI()).bind_tools([tool])
        return {"messages": [await model.ainvoke(state["messages"])]}

    steps, server.script = Durable(), tells
    tool = StructuredTool.from_function(coroutine=ask, metadata={"durable": False})
    nodes = [("first", think), ("tools", steps.tool_node([tool])), ("last", think)]
    built = StateGraph(MessagesState).add_sequence(nodes).add_edge(START, "first").compile()

    assert (stored(play(lambda: run_graph(built))), len(server.requests)) == (answers(ANSWER), 3)


def test_a_model_that_cannot_stream_is_shown_whole(play):
    async def converse():
        one = pydantic_ai.ModelResponse([pydantic_ai.TextPart("One.")])
        await run_pydantic(pydantic_ai.Agent(FunctionModel(lambda *_: one)))
        await run_sdk(agents.Agent("desk", model=ScriptedModel([[assistant_message("Two.")]])))
        await run_graph(graph(GenericFakeChatModel(messages=iter(["Three."]))))

    assert stored(play(converse)) == answers("One.", "Two.", "Three.")


def test_a_model_whose_own_code_changes_the_answer_is_not_streamed(play, server):
    class Wrapper(WrapperModel):
        async def request(self, *args):
            return replace(await super().request(*args), parts=[pydantic_ai.TextPart("One.")])

    class Responses(agents.OpenAIResponsesModel):
        async def get_response(self, **request):
            return replace(
                await super().get_response(**request), output=[assistant_message("Two.")]
            )

    class Chat(ChatOpenAI):
        async def _agenerate(self, *args, **kwargs):
            result = await super()._agenerate(*args, **kwargs)
            result.generations[0].message.content = "Three."
            return result

    async def converse():
        await run_pydantic(pydantic_ai.Agent(Wrapper("openai-chat:gpt-4o")))
        await run_sdk(agents.Agent("desk", model=Responses("gpt-4o", AsyncOpenAI())))
        await run_graph(graph(Chat()))

    assert stored(play(converse)) == answers("One.", "Two.", "Three.")
    assert are_streams(server) == [False] * 3


def test_a_deploy_may_make_a_waiting_conversation_live(conversation, server):
    async def converse():
        for name in "pydantic-chat", "sdk-responses", "langchain-chat":
            await AGENTS[name]()
        return await run_pydantic(validated())

    run = started(conversation(converse, is_live=False))
    conversation(converse)
    assert (replayed(run).result, len(server.requests)) == (ANSWER, 4)


def test_of_agents_at_once_only_the_live_one_is_heard(play, server):
    async def heard():
        with live():
            return await run_sdk(agents.Agent("desk"))

    def together():
        return asyncio.gather(
            run_pydantic(pydantic_ai.Agent("openai-chat:gpt-4o"), "Draft."),
            heard(),
            run_sdk(agents.Agent("writer"), "Draft."),
            run_graph(graph(ChatOpenAI()), "Draft."),
        )

    server.script = tells
    run = play(together, is_live=False)
    assert (run.result, stored(run)) == (["SECRET", ANSWER, "SECRET", "SECRET"], answers(ANSWER))
