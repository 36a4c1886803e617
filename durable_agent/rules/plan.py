"""A canvas as it is stored, and where each of its steps must run."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self
from uuid import UUID

from durable_agent import codec
from durable_agent.codec import Tree
from durable_agent.evidence.hashes import as_tree, input_hash, sha256
from durable_agent.text import short_name

GROUP = "celery.group"

_NESTED = ("branches", "callbacks", "errbacks")


@dataclass
class PlanNode:
    """One task of a chain. Unless it is immutable, the result before it is its first argument.

    A group is a node too, whose `branches` run as child runs.
    """

    task: str
    id: str
    args: list[Tree] = field(default_factory=list)
    kwargs: dict[str, Tree] = field(default_factory=dict)
    immutable: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    branches: list["Plan"] = field(default_factory=list)
    callbacks: list["Plan"] = field(default_factory=list)
    errbacks: list["Plan"] = field(default_factory=list)

    def given(self, args: Sequence[Tree], kwargs: Mapping[str, Tree] | None = None) -> "PlanNode":
        """With these before its own arguments, as Celery completes a partial signature."""
        if self.task == GROUP:
            return replace(self, branches=[branch.given(args, kwargs) for branch in self.branches])
        if self.immutable:
            return self
        more: dict[str, Any] = {
            "args": [*args, *self.args],
            "kwargs": {**self.kwargs, **(kwargs or {})},
        }
        return PlanNode(**vars(self) | more)


@dataclass(frozen=True)
class Plan:
    nodes: list[PlanNode]

    @classmethod
    def loads(cls, text: str) -> Self:
        return cls._from_tree(codec.loads(text))

    @classmethod
    def _from_tree(cls, tree: Tree) -> Self:
        for node in tree["links"]:
            for name in node.keys() & _NESTED:
                node[name] = [cls._from_tree(plan) for plan in node[name]]
        return cls([PlanNode(**node) for node in tree["links"]])

    def dumps(self, run: UUID | None = None) -> str:
        return codec.dumps(self._to_tree(), f"The input of {self.title}", run=run)

    def _to_tree(self) -> Tree:
        nodes = [{key: value for key, value in vars(node).items() if value} for node in self.nodes]
        for node in nodes:
            for name in node.keys() & _NESTED:
                node[name] = [plan._to_tree() for plan in node[name]]
        return {"links": nodes}

    def given(self, args: Sequence[Tree], kwargs: Mapping[str, Tree] | None = None) -> "Plan":
        return Plan([self.nodes[0].given(args, kwargs), *self.nodes[1:]])

    @property
    def title(self) -> str:
        return " | ".join(short_name(node.task) for node in self.nodes)

    @property
    def input_hash(self) -> str:
        """Equal for two starts of the same work, whatever their task ids and queues.

        Compare it with a stored one by `is_same_input`.
        """
        work = [
            [
                node.task,
                node.args,
                node.kwargs,
                node.immutable,
                *(as_tree(b.input_hash) for b in node.branches),
            ]
            for node in self.nodes
        ]
        return input_hash(work, length=64)

    def uses_result_of(self, position: int) -> bool:
        return position + 1 < len(self.nodes) and not self.nodes[position + 1].immutable


class Route(NamedTuple):
    """What the message that runs a step must carry.

    Runs whose routes are equal, but for priority, share a *lane*: a wake-up for one serves any.
    """

    queue: str | None = None
    exchange: str | None = None
    routing_key: str | None = None
    priority: int | None = None
    time_limit: float | None = None
    soft_time_limit: float | None = None
    rate_limited_task: str | None = None
    rank: int = 0  # The priority as a place in the lane, lowest first on every broker.

    @staticmethod
    @lru_cache(maxsize=1024)
    def loads(text: str) -> "Route":
        return Route(**json.loads(text))

    def dumps(self) -> str:
        return _route_json(self)

    @property
    def lane(self) -> str:
        return _lane(self)


@lru_cache(maxsize=1024)
def _route_json(route: Route) -> str:
    return json.dumps({key: value for key, value in route._asdict().items() if value is not None})


@lru_cache(maxsize=1024)
def _lane(route: Route) -> str:
    return sha256(route._replace(priority=None, rank=0).dumps())[:16]
