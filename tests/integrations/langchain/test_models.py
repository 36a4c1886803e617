"""LangChain's model calls as paid steps, with the real clients and a model on loopback."""

from datetime import date
from decimal import Decimal

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    ModelFallbackMiddleware,
    ModelRetryMiddleware,
    SummarizationMiddleware,
)
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_anthropic import ChatAnthropic
from langchain_core.language_models import FakeListChatModel
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

from durable_agent import Backoff, PaidTask, SendTask, StepTask, WorkflowTask, sleep, start
from durable_agent.integrations import prices
from durable_agent.integrations.langchain import Durable
from durable_agent.models import Attempt, Charge, Payload, Run
from tests.conftest import on_postgresql
from tests.integrations.langchain.shop import FIND, REFUND, find_order, refund, sync_and_async
from tests.integrations.pydantic_ai.script import calling, fresh, names
from tests.support.model_server import Reply
from tests.support.model_server_formats import FORMATS

pytestmark = on_postgresql

MODELS = {
    "chat": lambda **more: ChatOpenAI(model="gpt-4o", **more),
    "responses": lambda **more: ChatOpenAI(model="gpt-4o", use_responses_api=True, **more),
    "anthropic": lambda **more: ChatAnthropic(model="claude-sonnet-4-5", **more),
}
# For 60 new tokens, 40 cached ones and 20 written ones, at the makers' prices.
COSTS = {"chat": "0.0004", "responses": "0.0004", "anthropic": "0.000492"}


@pytest.mark.parametrize(
    ("api", "way", "streaming"),
    [
        ("chat", "invoke", False),
        ("chat", "ainvoke", True),
        ("responses", "invoke", True),
        ("anthropic", "invoke", False),
    ],
)
@pytest.mark.slow
def test_an_attempt_is_one_request_and_has_its_cost(server, converse, durable, api, streaming):
    server.script = lambda request: Reply("Hello there.", cached_tokens=40)
    server.fail_next(status=500)
    model = MODELS[api](streaming=streaming)

    run = converse(create_agent(model, name="support", middleware=[Durable()]))
    assert (run.reason, len(server.requests)) == ("retry", 1)
    durable.advance(5)

    assert (fresh(run).result, names(run)) == ("Hello there.", ["support:model"])
    assert [bool(one.body.get("stream")) for one in server.requests] == [streaming] * 2
    charge = Charge.objects.get(nano_usd__gt=0)
    assert (charge.usd, charge.tokens) == (Decimal(COSTS[api]), 120)
    assert "key-for-tests" not in str(list(Payload.objects.values()))


@pytest.mark.parametrize(
    ("api", "way", "streaming", "fault"),
    [
        ("chat", "invoke", False, {"status": 307}),
        ("anthropic", "ainvoke", False, {"status": 307}),
        ("chat", "invoke", True, {"fault": "short"}),
        ("anthropic", "invoke", True, {"fault": "error"}),
    ],
)
def test_an_answer_that_may_be_lost_is_not_bought_again_unasked(
    server, converse, durable, api, streaming, fault
):
    server.script = lambda request: "One two three four five six seven eight."
    server.fail_next(**fault)
    middleware = [ModelRetryMiddleware(initial_delay=0), Durable(repeat_unknown=0)]

    run = converse(create_agent(MODELS[api](streaming=streaming), middleware=middleware))
    durable.advance(3600)

    assert (fresh(run).reason, len(server.requests)) == ("unknown_outcome", 1)


@pytest.mark.parametrize("has_input", [True, False])
def test_a_stream_is_priced_only_if_langchain_has_all_its_counts(
    server, converse, monkeypatch, has_input
):
    events, usage = FORMATS["messages"].events, {"input_tokens": 100, "output_tokens": 20}

    def with_all_counts(request, whole):
        for event in events(request, whole):
            yield event | {"usage": usage} if event["type"] == "message_delta" else event

    if has_input:
        monkeypatch.setattr(FORMATS["messages"], "events", with_all_counts)
    converse(create_agent(MODELS["anthropic"](streaming=True), middleware=[Durable()]))

    charge = Charge.objects.get()
    assert (charge.is_unpriced, charge.nano_usd) == ((False, 600_000) if has_input else (True, 0))


def test_the_users_model_keeps_its_retries(server, converse, model):
    converse(create_agent(model, middleware=[Durable()]))
    server.fail_next(status=500, headers={"retry-after-ms": "1"})
    assert (model.invoke("Hi").text, len(server.requests)) == ("Hello there.", 3)


def test_a_model_that_retries_by_itself_is_refused(converse):
    class Retrying(FakeListChatModel):
        max_retries: int = 2

    run = converse(create_agent(Retrying(responses=["Hi."]), middleware=[Durable()]))
    assert (run.state, "Construct it with max_retries=0" in run.detail) == ("failed", True)
    run = converse(create_agent(Retrying(responses=["Hi."], max_retries=0), middleware=[Durable()]))
    assert run.result == "Hi."


def test_a_request_that_cannot_be_built_leaves_nothing_in_doubt(server, converse, model):
    run = converse(create_agent(model.bind(no_such_option=1), middleware=[Durable()]))
    assert (run.state, "no_such_option" in run.detail, server.requests) == ("failed", True, [])


def test_a_deploy_leaves_stored_turns_standing(server, converse, durable, reviewer, provider):
    def track(parcel: str) -> str:
        """Where a parcel is."""
        return "in Leeds"

    def alert(parcel: str, urgent: bool = False) -> str:
        """Tell the carrier."""
        return f"alert {provider.call('alert')}"

    def stricter(order: int, shop: str) -> str:
        """Look an order up."""

    stricter.__name__ = "find_order"
    first = [FIND, ("track", {"parcel": "p"}), ("alert", {"parcel": "p"}), ("made_up", {})]
    turns = {0: Reply(calls=first), 4: Reply(calls=[REFUND])}
    server.script = lambda request: turns.get(len(request.results), " | ".join(request.results))
    middleware = [Durable(tools={"refund": SendTask, "find_order": StepTask})]
    tools = [find_order, track, alert, refund]
    run = converse(create_agent(MODELS["chat"](), tools, system_prompt="A.", middleware=middleware))
    model = MODELS["anthropic"](temperature=0.5)
    middleware = [Durable(tools={"refund": SendTask, "alert": SendTask})]
    converse.graph = create_agent(
        model, [stricter, alert, refund], system_prompt="B.", middleware=middleware
    )

    assert durable.approve(run, reviewer).state == "completed", run.detail

    found, tracked, alerted, made_up, refunded = run.result.split(" | ")
    assert (found, tracked, alerted, refunded) == ("found 1", "in Leeds", "alert 1", "refunded 1")
    assert "try one of [find_order, track, alert, refund]" in made_up
    assert [one.body["model"] for one in server.requests] == ["gpt-4o"] * 2 + ["claude-sonnet-4-5"]
    assert (server.requests[-1].body["system"], provider.received["find_order"]) == ("B.", [1])


def test_another_question_blocks_the_replay(server, model, database, durable, task):
    questions = ["Where is it?"]

    def ask():
        Durable().model(model).invoke(questions[-1])
        sleep(60)

    run = start(task(WorkflowTask, ask).s())
    durable.drain()
    questions.append("Who has it?")
    durable.advance(60)
    assert (fresh(run).reason, len(server.requests)) == ("input_changed", 1)


class Verdict(BaseModel):
    due: date = Field(alias="dueOn")


@pytest.mark.parametrize(
    ("strategy", "reply"),
    [
        (ProviderStrategy, Reply('{"dueOn": "2027-01-02"}')),
        (ToolStrategy, Reply(calls=[("Verdict", {"dueOn": "2027-01-02"})])),
    ],
)
def test_structured_output_is_equal_on_a_replay(server, converse, durable, model, strategy, reply):
    server.script = lambda request: reply
    agent = create_agent(model, response_format=strategy(Verdict), middleware=[Durable()])

    converse(agent, then=lambda: sleep(60))
    durable.advance(60)

    first, again = converse.states
    assert (
        first["structured_response"] == again["structured_response"] == Verdict(dueOn="2027-01-02")
    )
    assert (first["messages"][1], len(server.requests)) == (again["messages"][1], 1)


@pytest.mark.parametrize(
    ("text", "state"), [('{"dueOn": "2027-01-02"}', "completed"), ("{}", "failed")]
)
def test_a_models_own_structured_output_is_bought_once(
    server, model, database, durable, task, text, state
):
    server.script, judge = (
        lambda request: text,
        Durable().model(model).with_structured_output(Verdict),
    )

    def ask():
        verdict = judge.invoke("When?")
        sleep(60)
        assert verdict == Verdict(dueOn="2027-01-02")

    run = start(task(WorkflowTask, ask).s())
    durable.advance(3600)
    assert (fresh(run).state, len(server.requests), Charge.objects.get().tokens) == (state, 1, 120)


@sync_and_async
def test_a_stream_gives_the_same_on_a_replay(server, database, durable, task, way):
    server.script, passes = calling(FIND), []
    agent = create_agent(MODELS["chat"](streaming=True), [find_order], middleware=[Durable()])
    question = {"messages": ["Help."]}

    def chat():
        passes.append([part.text for part, _ in agent.stream(question, stream_mode="messages")])
        sleep(60)

    async def achat():
        parts = agent.astream(question, stream_mode="messages")
        passes.append([part.text async for part, _ in parts])
        await sleep(60)

    start(task(WorkflowTask, chat if way == "invoke" else achat).s())
    durable.advance(60)
    assert (passes, len(server.requests)) == ([["", "found 1", "found 1"]] * 2, 2)


def test_a_fallback_is_a_step_of_its_own(server, converse, durable, model):
    server.script = lambda request: Reply(
        "Hi.", status=500 if "gpt" in request.body["model"] else 200
    )
    fallback = ModelFallbackMiddleware(MODELS["anthropic"]())
    ours = Durable(retries=Backoff(attempts=2, deadline=60))

    run = converse(create_agent(model, middleware=[fallback, ours]), then=lambda: sleep(60))
    durable.advance(120)

    assert (fresh(run).result, names(run)) == ("Hi.", ["agent:model", "agent:model#2", "sleep"])
    assert len(server.requests) == Attempt.objects.count() == 3


@pytest.mark.parametrize("way", ["ainvoke"])
def test_middleware_may_ask_only_a_durable_model(server, converse, durable, model):
    server.script = lambda request: (
        Reply(calls=[FIND]) if len(server.requests) == 1 else "In short."
    )
    ours = Durable()

    def summarizing(model):
        summaries = SummarizationMiddleware(model, trigger=("messages", 3), keep=("messages", 2))
        return create_agent(ours.model(model), [find_order], middleware=[summaries, ours])

    with pytest.raises(pytest.fail.Exception, match=r"tried to ask gpt-4o \(put Durable last"):
        converse(summarizing(model), then=lambda: sleep(60))
    assert len(server.requests) == 1

    converse.graph = summarizing(ours.model(model))
    durable.advance(3600)
    durable.advance(60)
    assert (Run.objects.get().result, len(server.requests)) == ("In short.", 3)


def test_a_tool_is_charged_with_the_models_that_it_asks(server, converse, model, monkeypatch):
    monkeypatch.setattr(prices, "_own", {})
    prices.set_price("helper", input=1, output=1)
    ours, helper = Durable(tools={"research": PaidTask}), ChatOpenAI(model="helper")

    def research() -> str:
        """Ask around."""
        return helper.invoke("Well?").text + ours.model(helper).invoke("And?").text

    server.script = lambda request: calling(("research", {}))(request) if request.tools else "Hm."
    run = converse(create_agent(model, [research], middleware=[ours]))

    assert (run.result, names(run)) == (
        "Hm.Hm.",
        ["agent:model", "agent:research", "agent:model#2"],
    )
    assert Charge.objects.get(tokens=240).usd == Decimal("0.00024")
