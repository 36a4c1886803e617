"""Calls of tools with `needs_approval` wait for a person in the admin.

Each call is put to review when the SDK asks whether it needs approval. So a turn's reviews are open
together, beside those of its sends, and a call runs as soon as it is approved.
"""

import asyncio
import json
from collections.abc import Iterable
from typing import Any

from agents import FunctionTool, RunContextWrapper, RunResult, RunState, ToolApprovalItem
from agents.util._approvals import evaluate_function_tool_approval

from durable_agent.integrations.agents import steps
from durable_agent.integrations.agents.conversation import ToolCall
from durable_agent.integrations.agents.tools import review, was_put_to_review
from durable_agent.integrations.openai_agents.messages import parsed
from durable_agent.integrations.openai_agents.scope import scope


async def must_interrupt(
    tool: FunctionTool, context: RunContextWrapper[Any], arguments: dict[str, Any], call_id: str
) -> bool:
    """The copied tool's `needs_approval`. The SDK takes a rejection only at an interruption."""
    # The SDK requires approval if the function would get other arguments than the policy sees, as
    # when "5000" becomes 5000. It cannot tell that from our copy, so we ask it about the original.
    verdict = await evaluate_function_tool_approval(tool, context, json.dumps(arguments), call_id)
    if verdict.outcome == "invoke":
        return False
    run = scope.get()
    if run.checks_before_approval or run.has_asked_at_interruption:
        return True
    if tool.qualified_name in run.send_tasks:
        run.left_to_sends.add(call_id)
        return False
    with steps.branch(call_id):
        rejection = await review(tool.name, arguments, agent=run.agent)
    if rejection:
        run.rejections[call_id] = rejection
    return bool(rejection)


def has_asked_at_interruption(calls: Iterable[ToolCall]) -> bool:
    """Whether version 0.1.0 asked about one of a turn's calls. Its replay must do the same for all.

    That puts the turn's results in another order, which the next request may be stored with.
    """
    return any(was_put_to_review(call["name"], call["arguments"]) for call in calls)


async def decided(result: RunResult) -> RunState[Any]:
    """The state to go on from, once each call that interrupted the run has its answer."""
    state, calls = result.to_state(), result.interruptions
    rejections = await asyncio.gather(*map(_rejection_of, calls))
    for call, rejection in zip(calls, rejections, strict=True):
        if rejection:
            state.reject(call, rejection_message=rejection)
        else:
            state.approve(call)
    return state


async def _rejection_of(call: ToolApprovalItem) -> str | None:
    run, call_id = scope.get(), call.call_id or ""
    shown = call.name or "", parsed(call.arguments or "")
    if call_id in run.rejections:
        return run.rejections.pop(call_id)
    # Version 0.1.0 asked here for a send task too, and a replay must follow that answer.
    if call_id and call.qualified_name in run.send_tasks and not was_put_to_review(*shown):
        run.left_to_sends.add(call_id)
        return None
    with steps.branch(call_id):
        return await review(*shown)
