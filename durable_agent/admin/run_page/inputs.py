"""What a run was started with, for each task of its chain."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from durable_agent import codec, registry
from durable_agent.rules.plan import PlanNode


@dataclass(frozen=True)
class Given:
    node: PlanNode
    takes_result: bool
    branch: str  # Such as "branch 2 of 5", inside a group.

    @property
    def arguments(self) -> list[tuple[str, Any]]:
        node, types = self.node, registry.types_of(self.node.task)
        named = [(types.name_at(at), tree) for at, tree in enumerate(node.args, self.takes_result)]
        return [(name, codec.decode(tree)) for name, tree in [*named, *node.kwargs.items()]]


def given(nodes: Sequence[PlanNode], *, follows: bool = False, branch: str = "") -> Iterator[Given]:
    for place, node in enumerate(nodes):
        has_result = follows or place > 0
        if node.args or node.kwargs:
            yield Given(node, has_result and not node.immutable, branch)
        for number, plan in enumerate(node.branches, 1):
            which = f"branch {number:,} of {len(node.branches):,}"
            yield from given(plan.nodes, follows=has_result, branch=which)
