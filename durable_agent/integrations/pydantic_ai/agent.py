"""What users call. Their agent is wrapped, and never changed."""

import math
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from pydantic_ai import Tool
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.durable_exec import replay_scope

from durable_agent.errors import InvalidValue, Unsupported
from durable_agent.integrations.agents import steps
from durable_agent.integrations.agents.live_text import muted_except_own_requests, show_checked
from durable_agent.integrations.agents.steps import ToolKind
from durable_agent.integrations.agents.tools import check_kinds, function_of
from durable_agent.integrations.pydantic_ai import live_text, marks
from durable_agent.rules.model_apis import LOST_ANSWERS_BOUGHT_AGAIN
from durable_agent.rules.policies import Backoff, Duration, Limit
from durable_agent.tasks import PaidTask

Deps = TypeVar("Deps")
Output = TypeVar("Output")


def durable(
    agent: AbstractAgent[Deps, Output],
    *,
    tools: Mapping[str, ToolKind] | None = None,
    name: str | None = None,
    timeout: Duration = PaidTask.timeout,
    retries: Backoff = PaidTask.retries,
    limit: Limit | None = None,
    repeat_unknown: int = LOST_ANSWERS_BOUGHT_AGAIN,
) -> AbstractAgent[Deps, Output]:
    """Wrap an agent, so that in a `WorkflowTask` each model request and tool call is a step.

    `tools` states the kinds of its tools by name, such as `{"refund": SendTask}`, and `name` begins
    the names of its steps. The other options are those of a `PaidTask`, for its model requests.
    `repeat_unknown` is 1 by default.
    """
    if not isinstance(agent, AbstractAgent) or isinstance(agent, _Durable):
        raise InvalidValue(f"durable() was given a {type(agent).__name__}. Give the Agent itself.")
    options = steps.model_options(timeout, retries, limit, repeat_unknown)
    return _Durable(agent, name or agent.name or "agent", check_kinds(tools), options)


def as_tool(task: Any, *, name: str | None = None, description: str | None = None) -> Tool[Any]:
    """A task as a tool, with its own name, docstring, parameters and options."""
    # The task is the step, and has its own timeout. The agent's would hide how the call ended.
    return Tool(
        function_of(task),
        name=name,
        description=description,
        durable=False,
        timeout=math.inf,
        metadata={marks.TASK_KIND: task.step_spec.kind.value},
    )


def _each_type(output: Any) -> list[Any]:
    """An agent's output type may be a list of types, a union, or an alias of one."""
    output = getattr(output, "__value__", output)
    is_union = get_origin(output) in (Union, UnionType, Annotated)
    if is_union or (isinstance(output, Sequence) and not isinstance(output, str)):
        members = get_args(output) if is_union else output
        return [one for member in members for one in _each_type(member)]
    return [output]


class _Durable(WrapperAgent[Deps, Output]):
    """Every way of running an agent goes through `iter`."""

    def __init__(
        self,
        agent: AbstractAgent[Deps, Output],
        name: str,
        kinds: dict[str, ToolKind],
        options: dict[str, Any],
    ) -> None:
        super().__init__(agent)
        self._steps_name, self._kinds, self._options = name, kinds, options

    @asynccontextmanager
    async def iter(self, *args: Any, **given: Any) -> AsyncIterator[Any]:
        # It needs Django's apps, which an agent's module may be imported before.
        from durable_agent.integrations.agents import delegates
        from durable_agent.integrations.pydantic_ai.capability import Durability

        if not steps.in_workflow():
            raise Unsupported(
                f"The durable agent {self._steps_name!r} was run outside a workflow's own "
                "function, where nothing would be stored or reviewed. Run it in a WorkflowTask. "
                "A tool that runs it needs durable=False."
            )
        delegates.install()
        output_types = _each_type(given.get("output_type") or self.output_type)
        ours = Durability(self._steps_name, self._kinds, self._options, output_types)
        given["capabilities"] = [*(given.get("capabilities") or ()), ours]
        prompt = args[0] if args else given.get("user_prompt")
        with (
            steps.agents_branch(self._steps_name, prompt),
            replay_scope(),
            muted_except_own_requests(),
        ):
            async with self.wrapped.iter(*args, **given) as run:
                yield run
            if ours.checks and run.result and live_text.is_prose(run.result, output_types):
                await show_checked(self._steps_name, run.result.output)
