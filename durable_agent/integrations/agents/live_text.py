"""What viewers get of an agent that is run in `with live():`: its own answers, and nothing else.

An agent's run calls much other code that may ask a model: tools, other agents, guardrails, hooks.
A list of those would miss one. So the block is switched off for the whole run, and on again only
for the agent's own requests. Code that should be heard too has a `with live():` of its own.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from durable_agent.integrations.agents import steps
from durable_agent.steps import live
from durable_agent.tasks import StepTask

_is_agent_live: ContextVar[bool] = ContextVar("durable_agent.agents.is_live", default=False)


@contextmanager
def muted_except_own_requests() -> Iterator[None]:
    """Around an agent's run."""
    token = _is_agent_live.set(live.is_on())
    try:
        with live.switched(on=False):
            yield
    finally:
        _is_agent_live.reset(token)


def own_request(*, may_be_shown: bool = True) -> AbstractContextManager[None]:
    """Around a request of the agent itself.

    It may not be shown if its text is structured output, or has yet to pass a check.
    """
    return live.switched(on=may_be_shown and _is_agent_live.get())


async def show_checked(agent: str, output: object) -> None:
    """Give viewers the output of an agent whose requests were held back for its checks.

    It is a step, so that it is shown once however often the workflow is replayed.
    """

    async def body() -> object:
        return output

    if _is_agent_live.get() and isinstance(output, str):
        with own_request():
            await steps.call_tool(
                f"{agent}:answer", body, tool="answer", arguments=output, kind=StepTask, text_of=str
            )
