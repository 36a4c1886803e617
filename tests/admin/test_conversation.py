"""A run as a conversation, from what the real SDKs and frameworks store."""

import random

import pytest

import durable_agent
from durable_agent import Budget, PaidTask, SendTask, StepTask, WorkflowTask, current
from durable_agent.models import Payload
from durable_agent.reports import messages
from tests.admin.browser import PHONE, fits
from tests.admin.pages import url
from tests.admin.test_queries import queries_of
from tests.conftest import on_sqlite
from tests.integrations.conftest import server  # noqa: F401
from tests.integrations.sdks.apis import calling, each_api, tool_loop
from tests.support.world import approved, fresh, pending, started

MARKUP = '<img src="http://127.0.0.1:9/x.png"> ![x](http://127.0.0.1:9/y.png)'
LOOK_UP, REFUND = ("look_up", {"order": 7}), ("refund", {"amount": 5})
TOOLS_SAID = [
    ("user", "", "Hello"),
    ("assistant", "", "One moment."),
    ("tool call", "look_up", '{"order": 7}'),
    ("tool result", "look_up", "Charged twice."),
    ("assistant", "", "One moment."),
    ("tool call", "refund", '{"amount": 5}'),
    ("send", "", "approved"),
    ("tool result", "refund", "Refunded."),
    ("assistant", "", "Charged twice. Refunded."),
]


def look_up(order: int) -> str:
    return "Charged twice."


def refund(amount: int) -> str:
    return "Refunded."


def opened(user, run, **query):
    return user.open(url(run, "conversation"), **query)


def said(page):
    found = []
    for turn in page.response.context["turns"].rows:
        found += [(one.role, one.name, one.text) for one in (*turn.asked, *turn.answered)]
        found += [("send", "", review.state) for review in turn.reviews]
    return found


@pytest.fixture
def model(server):  # noqa: F811
    server.script = calling(LOOK_UP, REFUND)
    return server


@pytest.fixture
def chatting(task):
    """A user's own paid task, which takes OpenAI-style messages and returns text."""

    def ask(history: list[dict]) -> str:
        current().spend(usd="0.01", tokens=10)
        return f"Answer to {history[-1]['content']}"

    def chat(turns: int, opening: str = "Be brief.", kept: int = 1000):
        history = []
        for turn in range(turns):
            history.append({"role": "user", "content": f"q{turn}"})
            answer = Ask([{"role": "system", "content": opening}, *history[-kept:]])
            history.append({"role": "assistant", "content": answer})

    Ask = task(PaidTask, ask)
    return task(WorkflowTask, chat)


@on_sqlite
@each_api
def test_the_plain_sdks(database, root, task, model, reviewer, api):
    task(StepTask, look_up, name="look_up")
    task(SendTask, refund, name="refund")
    run = started(tool_loop.s(api))
    assert url(pending(run)) in opened(root, run).links

    page = opened(root, approved(run, reviewer, note="It is owed."))

    assert said(page) == TOOLS_SAID
    assert "reviewer approve" in page.text
    assert "It is owed." in page.text
    assert page.text.count(", 120 tokens") == 3


@on_sqlite
def test_pydantic_ai(database, root, task, model, reviewer):
    from pydantic_ai import Agent

    from durable_agent.integrations.pydantic_ai import durable

    plain = Agent("openai:gpt-4o", name="desk", instructions="Help.", tools=[look_up, refund])
    agent = durable(plain, tools={"look_up": StepTask, "refund": SendTask})

    async def support():
        return (await agent.run("Hello")).output

    run = approved(started(task(WorkflowTask, support).s()), reviewer)
    assert said(opened(root, run)) == [("system", "", "Help."), *TOOLS_SAID]


@on_sqlite
def test_the_agents_sdk_with_a_hand_off(database, root, task, model, reviewer):
    from agents import Agent, RunConfig, Runner, function_tool

    from durable_agent.integrations.openai_agents import durable

    model.script = calling(("transfer_to_billing", {}), REFUND)
    billing = Agent("billing", instructions="Pay.", model="gpt-4o", tools=[function_tool(refund)])
    triage = Agent("triage", instructions="Sort.", model="gpt-4o", handoffs=[billing])
    agent = durable(triage, tools={"refund": SendTask})

    async def support():
        config = RunConfig(tracing_disabled=True)
        return (await Runner.run(agent, "Hello", run_config=config)).final_output

    run = approved(started(task(WorkflowTask, support).s()), reviewer)
    assert said(opened(root, run))[:-1] == [
        ("system", "", "Sort."),
        *TOOLS_SAID[:2],
        ("hand-off", "transfer_to_billing", "{}"),
        ("tool result", "transfer_to_billing", '{"assistant": "billing"}'),
        ("system", "", "Pay."),
        *TOOLS_SAID[4:-1],
    ]


def test_a_users_own_task_and_the_call_that_a_budget_holds(database, root, chatting):
    run = started(chatting.s(2), budget=Budget(calls=1))
    assert url(run, "conversation") in root.open(url(run)).links
    page = opened(root, run)
    assert [text for *_, text in said(page)] == ["Be brief.", "q0", "Answer to q0", "q1"]
    assert url(run, "budget") in page.forms


@on_sqlite
@pytest.mark.parametrize("kept", [1000, 3], ids=["whole history", "trimmed"])
def test_pages_tell_each_message_once_at_one_cost(database, root, chatting, kept, monkeypatch):
    monkeypatch.setattr("durable_agent.admin.runs.TURNS_PER_PAGE", 5)
    opening = "Be brief. " * 200
    short, long = (started(chatting.s(turns, opening, kept)) for turns in (3, 14))

    pages = [opened(root, long, conversation=number) for number in (3, 2, 1)]
    turns = [text for turn in range(14) for text in (f"q{turn}", f"Answer to q{turn}")]
    assert [text for page in pages for *_, text in said(page)] == [opening, *turns]
    few, many = (queries_of(root, url(run, "conversation"), database) for run in (short, long))
    assert len(few) == len(many)


@on_sqlite
def test_it_needs_view_payload_and_survives_loss(database, root, visitor, chatting):
    run, looker = started(chatting.s(2)), visitor("view_run")
    assert url(run, "conversation") not in looker.open(url(run)).links
    assert ("q0" in opened(looker, run).html, "q0" in opened(root, run).html) == (False, True)

    Payload.objects.filter(operation=run.steps.first().operation).update(result_json="@erased")
    assert "This value was erased" in opened(root, run).text
    durable_agent.erase(fresh(run))
    assert "payloads were erased" in opened(root, run).text
    assert "This run $0.02" in root.open(url(run)).text


@on_sqlite
def test_a_paid_call_with_no_messages_is_no_conversation(database, root, task):
    def search(people: list[dict]) -> str:
        return "found"

    run = started(task(PaidTask, search).s([{"role": "admin", "content": "x"}]))
    assert url(run, "conversation") not in root.open(url(run)).links
    assert said(opened(root, run)) == []
    assert "found" in opened(root, run).text


def test_no_shape_raises():
    chance = random.Random(1)
    keys = "role content tool_calls function name arguments id type kind thinking summary text "
    keys += "output call_id options tool_use_id choices message messages input instructions"
    leaves = [None, 1, "", "{", "[" * 5000, "user", "tool", "function_call", "tool_use", "image"]

    def tree(depth):
        if not depth or chance.random() < 0.3:
            return chance.choice(leaves)
        if chance.random() < 0.4:
            return [tree(depth - 1) for _ in range(chance.randrange(3))]
        return {key: tree(depth - 1) for key in chance.sample(keys.split(), 6)}

    for _ in range(1000):
        history = [{"role": "user", "content": tree(3)}, tree(3)]
        for one in [*messages.asked({"messages": history}), *messages.answered(tree(3))]:
            assert {type(field) for field in vars(one).values()} == {str}


def test_a_models_text_stays_text_on_a_phone(site, transactional_db, admin_user, chatting, request):
    run = started(chatting.s(2, MARKUP + "x" * 300), budget=Budget(calls=1))
    page = request.getfixturevalue("browse")(admin_user, url(run), width=PHONE, dark=True)
    assert fits(page)
    page.get_by_role("link", name="Conversation").click()
    assert MARKUP in page.inner_text(".da-conversation")
    assert (page.locator(".da-conversation img").count(), fits(page)) == (0, True)

    page.get_by_label("Paid calls").fill("2")
    page.get_by_role("button", name="Raise the budget").click()
    page.get_by_text("Set the budget to 2 paid calls.", exact=True).wait_for()


def own_agent(task, as_messages):
    """An agent with types of its own, and a model that reports no tokens."""

    def think(question: str, found: list[str]) -> dict | str:
        return found[0] if found else {"tool": "look_up", "arguments": {"order": 7}}

    def agent():
        Think("Hello", [])
        return Think("Hello", ["Charged twice."])

    Think = task(PaidTask, think, as_messages=as_messages)
    return started(task(WorkflowTask, agent).s())


@on_sqlite
def test_a_task_with_types_of_its_own_says_what_its_messages_are(database, root, task):
    def as_messages(question, found):
        yield {"role": "user", "content": question}
        for text in found:
            call = {"id": "made-up", "function": {"name": "look_up", "arguments": '{"order":7}'}}
            yield {"role": "assistant", "tool_calls": [call]}
            yield {"role": "tool", "tool_call_id": "made-up", "content": text}

    run = own_agent(task, as_messages)

    assert url(run, "conversation") in root.open(url(run)).links
    assert said(opened(root, run)) == [
        ("user", "", "Hello"),
        ("tool call", "look_up", '{"order": 7}'),
        ("tool result", "look_up", "Charged twice."),
        ("assistant", "", "Charged twice."),
    ]


@on_sqlite
@pytest.mark.parametrize(
    ("as_messages", "finding"),
    [(lambda: 1 / 0, "raised ZeroDivisionError"), (lambda: ["Hello"], "gave no messages")],
)
def test_a_faulty_as_messages_is_named_on_the_page(database, root, task, as_messages, finding):
    page = opened(root, own_agent(task, as_messages))

    assert f"as_messages= of test.think {finding}" in page.text
