"""Copies of an agent, and of all that it hands off to, whose models and tools take steps."""

import copy
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from agents import Agent, FunctionTool, Handoff, InputGuardrail, Model, RunContextWrapper, Tool
from agents.sandbox import SandboxAgent

from durable_agent.errors import Unsupported
from durable_agent.integrations.agents.steps import in_workflow
from durable_agent.integrations.agents.tools import refuse_unknown_names
from durable_agent.integrations.openai_agents import models, tools
from durable_agent.integrations.openai_agents.scope import Options, scope
from durable_agent.tasks import SendTask


class _Durable:
    """The options are on the class, since `clone()` keeps only that and the SDK's own fields."""

    durability: ClassVar[Options]
    original_class: ClassVar[Any]
    stated_names: ClassVar[set[str]]  # In its own `tools=`, and not inherited.

    async def get_all_tools(self: Any, run_context: RunContextWrapper[Any]) -> list[Tool]:
        """The SDK calls this at each turn, and it gives the tools of MCP servers too."""
        if not in_workflow() or (run := scope.get(None)) is None:
            raise Unsupported(
                f"The durable agent {self.name!r} was run where its calls would go around the "
                "ledger. Give it to Runner.run() in a WorkflowTask, and not in a step or a tool."
            )
        if not all(map(_takes_steps, [self.model, *self.handoffs])):
            raise Unsupported(
                f"The agent {self.name!r} was given a model or a hand-off while it ran. "
                "Set them before Runner.run(), and switch a hand-off with is_enabled=."
            )
        run.agent, run.options = self.name, self.durability
        run.computes_instructions = callable(self.instructions)
        run.checks_output = run.checks_every_output or bool(self.output_guardrails)
        found = await self.original_class.get_all_tools(self, run_context)
        run.send_tasks = tools.send_tasks_among(found)
        return [tools.as_steps(tool, self.name, self.durability.kinds) for tool in found]


def with_options(agent: Any, options: Options, stated_names: Iterable[str] = ()) -> Any:
    base = getattr(agent, "original_class", type(agent))
    facts = {"durability": options, "original_class": base, "stated_names": {*stated_names}}
    twin: Any = object.__new__(type(base.__name__, (_Durable, base), facts))
    vars(twin).update(vars(agent))
    return twin


class Copies:
    """One for each agent and its options, so that a cycle of hand-offs stays a cycle."""

    def __init__(self) -> None:
        self._made: list[tuple[Agent[Any], Any]] = []
        self._checked: dict[int, Agent[Any]] = {}  # By `id`, which holding the agent keeps unique.

    async def check_names(self, agent: Agent[Any], context: Any) -> None:
        """A misspelt name in `tools=` would leave a send with no review."""
        for one in _reachable(agent, set(self._checked)):
            if stated := getattr(one, "stated_names", None):
                await _check_names(one, stated, context)
            self._checked[id(one)] = one

    def of(self, agent: Agent[Any], inherited: Options) -> Any:
        options = inherited | getattr(agent, "durability", Options())
        for original, twin in self._made:
            if original is agent and twin.durability == options:
                return twin
        if isinstance(agent, SandboxAgent):
            raise Unsupported(
                f"{agent.name!r} is a SandboxAgent, whose workspace a replay could not rebuild. "
                "Run it in the body of one PaidTask."
            )
        twin = with_options(agent, options)
        self._made.append((agent, twin))
        twin.model = models.as_steps(agent.model)
        twin.model_settings = models.with_timeout_in_step(agent.model_settings)
        twin.input_guardrails = not_in_parallel(agent.input_guardrails)
        twin.handoffs = [self._handoff(one, options) for one in agent.handoffs]
        return twin

    def _handoff(self, given: Agent[Any] | Handoff[Any, Any], options: Options) -> Any:
        if isinstance(given, Agent):
            return self.of(given, options)
        handoff = copy.copy(given)
        choose = getattr(given.on_invoke_handoff, "choose", given.on_invoke_handoff)
        handoff.on_invoke_handoff = _Transfer(choose, self, options)
        if target := _target(given):
            handoff._agent_ref = weakref.ref(self.of(target, options))
        return handoff


class CopiesInATool(Copies):
    """For an agent that a tool's body runs. Only the models change, as it is all one step."""

    def of(self, agent: Agent[Any], inherited: Options) -> Any:
        for original, twin in self._made:
            if original is agent:
                return twin
        twin = copy.copy(agent)
        self._made.append((agent, twin))
        twin.model = models.as_steps(agent.model)
        twin.handoffs = [self._handoff(one, inherited) for one in agent.handoffs]
        return twin


@dataclass
class _Transfer:
    choose: Any
    copies: Copies
    options: Options

    async def __call__(self, context: RunContextWrapper[Any], arguments: str) -> Any:
        chosen = await self.choose(context, arguments)
        await self.copies.check_names(chosen, context.context)  # It may be known only now.
        return self.copies.of(chosen, self.options)


def not_in_parallel(guardrails: list[InputGuardrail[Any]] | None) -> list[InputGuardrail[Any]]:
    """A race between a guardrail and the model could end otherwise on a replay."""
    return [replace(one, run_in_parallel=False) for one in guardrails or ()]


async def _check_names(agent: Agent[Any], stated: set[str], context: Any) -> None:
    agents = list(_reachable(agent, set()))
    names = {tool.name for one in agents for tool in one.tools}
    for one in agents:
        if one.mcp_servers and stated - names:
            names |= {tool.name for tool in await one.get_mcp_tools(RunContextWrapper(context))}
    refuse_unknown_names(stated - names, agent.name, names)


def refuse_sends(agent: Agent[Any], options: Options) -> None:
    """For an agent that a tool's body runs, where nothing can wait for a review."""
    for one in _reachable(agent, set()):
        for tool in one.tools:
            if options.kinds.get(tool.name) is SendTask:
                raise Unsupported(
                    f"{agent.name!r} was run inside a tool, where {tool.name} would have no "
                    "review. Give it to the calling agent with agent.as_tool() instead."
                )


def _reachable(agent: Any, seen: set[int]) -> Iterator[Agent[Any]]:
    if agent is not None and id(agent) not in seen:
        seen.add(id(agent))
        yield agent
        called = [tool._agent_instance for tool in agent.tools if isinstance(tool, FunctionTool)]
        for other in [*called, *map(_target, agent.handoffs)]:
            yield from _reachable(other, seen)


def _target(handoff: Any) -> Any:
    """None for a `Handoff` that was built by hand, and chooses its agent when it is called."""
    return handoff if isinstance(handoff, Agent) else handoff._agent_ref and handoff._agent_ref()


def _takes_steps(part: object) -> bool:
    if isinstance(part, Handoff):
        return isinstance(part.on_invoke_handoff, _Transfer)
    return not isinstance(part, Agent | Model) or isinstance(part, _Durable | models.StepModel)
