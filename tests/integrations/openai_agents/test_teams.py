"""Hand-offs, agents as tools and guardrails."""

import pytest
from agents import (
    GuardrailFunctionOutput,
    RunContextWrapper,
    Runner,
    function_tool,
    handoff,
    input_guardrail,
    output_guardrail,
)

from durable_agent import SendTask, StepTask, resume, start
from durable_agent.integrations.openai_agents import durable as wrap
from tests.integrations.openai_agents.desk import (
    REFUND,
    by_agent,
    calling,
    clerk,
    look_up,
    refund,
    steps_of,
)

TO_BILLING, TO_CLERK = ("transfer_to_billing", {}), ("transfer_to_clerk", {})
ASK = ("ask", {"input": "Refund A1."})


@pytest.mark.parametrize("link", [lambda agent: agent, handoff], ids=["agent", "handoff"])
def test_a_cycle_of_hand_offs(play, server, link, durable, admin_user, provider):
    first, billing = clerk(), clerk(refund, name="billing")
    first.handoffs.append(link(billing))
    billing.handoffs.append(link(first))
    server.script = calling(TO_BILLING, TO_CLERK, TO_BILLING, REFUND)

    run = play(wrap(first, tools={"refund": SendTask}))
    assert (run.reason, provider.received["refund"]) == ("approval", [])

    assert durable.approve(run, admin_user).result.endswith("refund-1")
    assert steps_of(run) == [
        *("clerk:model", "billing:model", "clerk:model#2"),
        *("billing:model#2", "billing:refund", "billing:model#3"),
    ]
    assert len(server.requests) == 5
    assert (billing.tools, billing.model) == ([refund], "gpt-4o-mini")


def test_the_last_agent_keeps_the_stated_kinds(workflow, durable, server, provider):
    first = clerk(look_up, handoffs=[clerk(refund, name="billing")])

    @workflow
    async def converse():
        agent = wrap(first, tools={"look_up": StepTask, "refund": SendTask})
        result = await Runner.run(agent, "Hello")
        await Runner.run(result.last_agent, "Refund it.")

    hands_off, refunds = calling(TO_BILLING), calling(REFUND)
    server.script = lambda request: (hands_off if request.number < 3 else refunds)(request)
    run = start(converse.s())
    durable.drain()

    run.refresh_from_db()
    assert (run.reason, provider.received["refund"]) == ("approval", [])


@pytest.fixture
def manager(server):
    server.script = by_agent(clerk=calling([ASK, ASK]), billing=calling(REFUND))
    asking = clerk(refund, name="billing").as_tool("ask", "Ask billing.")
    return wrap(clerk(asking), tools={"refund": SendTask})


def test_an_agent_as_a_tool_takes_its_own_steps(play, server, manager, durable, admin_user):
    run = play(manager)
    assert (run.reason, len(server.requests)) == ("approval", 3)

    durable.approve(run, admin_user)
    assert sorted(durable.approve(run, admin_user).result.split(" | ")) == ["refund-1", "refund-2"]
    assert len(server.requests) == 6


def test_its_failed_request_is_not_told_to_the_caller(play, server, manager):
    server.script = by_agent(clerk=calling(ASK), billing=calling(REFUND))
    server.fail_next()
    server.fail_next(status=401)

    run = play(manager)
    assert (run.state, len(server.requests)) == ("failed", 2)

    resume(run)
    assert (play(manager, run).reason, len(server.requests)) == ("approval", 3)


async def judge(context, agent, text):
    verdict = await Runner.run(clerk(name="judge"), text)
    return GuardrailFunctionOutput(None, tripwire_triggered=verdict.final_output == "Bad.")


def test_guardrails_that_call_models_take_steps(play, server, durable, admin_user):
    server.script = by_agent(clerk=calling(REFUND), judge=lambda request: "Fine.")
    guarded = clerk(
        refund,
        input_guardrails=[input_guardrail(judge), input_guardrail(judge)],
        output_guardrails=[output_guardrail(judge)],
    )

    run = durable.approve(play(wrap(guarded, tools={"refund": SendTask})), admin_user)

    assert (run.result, len(server.requests)) == ("refund-1", 5)
    assert steps_of(run)[:3] == ["judge:model", "judge:model#2", "clerk:model"]


def test_a_tripwire_stops_the_agent_before_it_is_paid_for(play, server):
    server.script = lambda request: "Bad."

    run = play(clerk(input_guardrails=[input_guardrail(judge)]))

    assert (run.error.name, steps_of(run)) == ("InputGuardrailTripwireTriggered", ["judge:model"])


@pytest.mark.slow
def test_a_crash_anywhere_repeats_nothing(workflow, durable, server, admin_user, provider):
    agent = wrap(clerk(refund), tools={"refund": SendTask}, repeat_unknown=0)
    server.script = calling(REFUND)
    durable.enable_sending()

    @workflow
    async def converse():
        return (await Runner.run(agent, "Hello")).final_output

    def reset():
        provider.reset()
        server.requests.clear()

    report = durable.check_crashes(
        lambda: durable.approve(start(converse.s()), admin_user),
        effects=lambda: (len(server.requests), provider.received["refund"]),
        reset=reset,
    )

    assert len(report.points) > 10
    assert (len(server.requests), provider.received["refund"]) == (2, ["A1"])


def test_needs_approval_keeps_the_context_across_a_hand_off(workflow, durable, server, admin_user):
    @function_tool(needs_approval=True)
    def refund(run: RunContextWrapper[dict], order: str) -> str:
        run.context["refunded"] += 1
        return "Done."

    @workflow
    async def converse():
        totals = {"refunded": 0}
        await Runner.run(clerk(handoffs=[clerk(refund, name="billing")]), "Hello", context=totals)
        return totals

    server.script = calling(TO_BILLING, REFUND, REFUND)
    run = durable.approve(start(converse.s()), admin_user)

    assert durable.approve(run, admin_user).result == {"refunded": 2}
    assert len(server.requests) == 4
