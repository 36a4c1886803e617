"""The OpenAI Agents SDK. In a workflow, each model request and each tool call is a stored step.

Importing this makes it so for every `Runner.run` in a workflow's function, as a guardrail's own
code calls that too. Anywhere else, an agent that is not wrapped runs as it always did.
"""

from collections.abc import Mapping
from typing import Any, TypeVar, cast

from agents import Agent
from agents.run import get_default_agent_runner, set_default_agent_runner

from durable_agent.errors import InvalidValue
from durable_agent.integrations.agents.steps import ToolKind, model_options
from durable_agent.integrations.agents.tools import check_kinds
from durable_agent.integrations.openai_agents.copies import with_options
from durable_agent.integrations.openai_agents.runner import DurableRunner
from durable_agent.integrations.openai_agents.scope import Options
from durable_agent.integrations.openai_agents.tools import as_tool

__all__ = ["as_tool", "durable"]

AnyAgent = TypeVar("AnyAgent", bound=Agent[Any])

set_default_agent_runner(DurableRunner(get_default_agent_runner()))


def durable(
    agent: AnyAgent, *, tools: Mapping[str, ToolKind] | None = None, **options: Any
) -> AnyAgent:
    """A copy of the agent that runs only in a workflow.

    `tools` states kinds by name, such as `{"search": StepTask, "refund": SendTask}`. The options
    are a `PaidTask`'s, for each model request: `timeout`, `retries`, `limit` and `repeat_unknown`.
    Both also hold for the agents that this one hands off to, or calls.
    """
    if not isinstance(agent, Agent):
        raise InvalidValue(
            f"durable() was given {agent!r}. Give an Agent of the OpenAI Agents SDK."
        )
    checked = model_options(**options)
    stated = Options(check_kinds(tools), {name: checked[name] for name in options})
    earlier = getattr(agent, "durability", Options())
    names = {*getattr(agent, "stated_names", ()), *stated.kinds}
    return cast(AnyAgent, with_options(agent, earlier | stated, names))
