"""What holds while one `Runner.run` lasts."""

import asyncio
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from durable_agent.integrations.agents.steps import ToolKind


@dataclass(frozen=True)
class Options:
    kinds: dict[str, ToolKind] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)

    def __or__(self, nearer: "Options") -> "Options":
        return Options(self.kinds | nearer.kinds, self.model | nearer.model)


@dataclass
class Scope:
    """The SDK does not tell a model which agent asks, so each agent says so as its turn begins."""

    agent: str
    options: Options
    checks_before_approval: bool  # Tools' guardrails run before a person is asked.
    checks_every_output: bool  # The run's config has output guardrails.
    checks_output: bool = False  # It has, or the agent has.
    holds_an_answer: bool = False  # This turn ended in text, which viewers get if it passes them.
    computes_instructions: bool = False
    has_asked_at_interruption: bool = False  # In this turn, on an earlier pass.
    calls: set[asyncio.Task[Any]] = field(default_factory=set)  # Of tools, until they end.
    send_tasks: set[str] = field(default_factory=set)  # Names of tools of this turn.
    left_to_sends: set[str] = field(default_factory=set)  # Ids of calls that still need approval.
    rejections: dict[str, str] = field(default_factory=dict)  # By call id, until the SDK is told.


scope: ContextVar[Scope] = ContextVar("durable_agent.openai_agents.scope")
