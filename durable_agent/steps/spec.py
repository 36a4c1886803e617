"""The frozen description of a step that the task classes hand down."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from celery import Task

from durable_agent import registry
from durable_agent.codec import Tree, Types
from durable_agent.rules.conversations import Conversation
from durable_agent.rules.failures import Classifier
from durable_agent.rules.policies import Backoff, Limit, ProviderKey, Review
from durable_agent.rules.states import Kind

Option = Callable[..., Any]


@dataclass(frozen=True)
class StepSpec:
    task: Task  # None for a wait or a fan-out, which has no body.
    kind: Kind
    types: Types
    retries: Backoff = field(default_factory=Backoff)
    limit: Limit | None = None
    atomic: bool = False
    runs_at_once: bool = False  # In async code, the next step may begin while its body runs.
    # Tasks that do the same work as another kind, so that their completed steps stand for its own.
    also_stored_as: tuple[str, ...] = ()

    timeout: float = 0
    settle: float = 0
    repeat_unknown: int = 0
    errors: Classifier | None = None
    ref: Option | None = None
    channel: str | Option | None = None
    key: Option | None = None
    about: Option | None = None
    volatile: tuple[str, ...] = ()
    provider_key: ProviderKey | Option | None = None
    lookup: Option | None = None
    look_for: Option | None = None
    outcome: Option | None = None

    review: Review | Option | None = None
    title: str | None = None
    score: Option | None = None
    preview: Option | None = None
    precondition: Option | None = None
    verify: Option | None = None
    compensate: Any = None  # A send task, or its name.

    conversation: Conversation | None = None  # For a model call, whose settings may change.
    # For a model call: the text in its result. No step without this is ever live.
    text_of: Callable[[Any], str] | None = None
    as_messages: Option | None = None  # From its arguments to chat messages, for the run's page.

    @property
    def seconds_to_land(self) -> float:
        """For how long after its start an attempt may still take effect at the provider."""
        return self.timeout + self.settle

    def ask(self, option: Option, payload: Mapping[str, Tree]) -> Any:
        """Call an option with fresh copies of the task's arguments, which it is free to change.

        It may leave out the task's trailing parameters that have defaults.
        """
        args, kwargs = self.types.arguments(*self.types.spread(payload))
        wanted = inspect.signature(option).parameters
        kinds = [parameter.kind for parameter in wanted.values()]
        if inspect.Parameter.VAR_POSITIONAL not in kinds:
            room = sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)
            named = {self.types.name_at(i): args[i] for i in range(room, len(args))}
            args, kwargs = args[:room], named | kwargs
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            kwargs = {name: value for name, value in kwargs.items() if name in wanted}
        return option(*args, **kwargs)


def find_spec(name: str) -> StepSpec | None:
    task = registry.find_task(name)
    if task is None:
        return None
    return getattr(task, "step_spec", None) or _plain(task)


@cache
def _plain(task: Task) -> StepSpec:
    return StepSpec(
        task, Kind.PLAIN, Types(task.name), runs_at_once=inspect.iscoroutinefunction(task.run)
    )
