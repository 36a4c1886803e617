"""The queries that recur, each under one name."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self
from uuid import UUID

from django.db import models
from django.db.models import Q

from durable_agent import db
from durable_agent.rules.states import OperationState

if TYPE_CHECKING:
    from durable_agent.models import Operation, Run, Step  # noqa: F401  Type arguments, below.

# Written as a range, so that every database finds these rows by their index.
IS_DISPUTED = Q(dispute__gt="")
NEEDS_RESOLVING = Q(state=OperationState.UNKNOWN) | IS_DISPUTED
IS_UNSETTLED = Q(state=OperationState.IN_FLIGHT) | NEEDS_RESOLVING


class RunQuerySet(models.QuerySet["Run"]):
    def unfinished(self) -> Self:
        return self.filter(finished_at=None)

    def children_of(self, step: "Step") -> Self:
        """The child runs that this fan-out waits for."""
        return self.filter(parent_id=step.run_id, parent_position=step.position)

    def started_by_step(self, step: "Step") -> Self:
        """The runs that this step started, and does not wait for."""
        return self.filter(origin_id=step.run_id, origin_position=step.position)

    def locked(self, *, skip_locked: bool = False) -> Self:
        """Lock the rows until the transaction ends. Each gets the database's time as `now`."""
        no_key = db.connection().features.has_select_for_no_key_update
        rows: Any = self.select_for_update(skip_locked=skip_locked, no_key=no_key)
        locked: Self = rows.defer("plan_json", "result_json", "error_json").annotate(now=db.Now())
        return locked

    def family(self, run_ids: Iterable[UUID], *, with_started: bool = False) -> dict[UUID, UUID]:
        """These runs and their descendants, parents first, each with the one that it stems from.

        `with_started` includes the runs that their steps started. On a `locked()` QuerySet, each
        generation is locked before the next is looked for, so none can be added meanwhile.
        """
        found = generation = {pk: pk for pk in run_ids}
        ties = ["parent_id", "origin_id"] if with_started else ["parent_id"]
        while generation := {
            child: generation[parent]
            for parents in db.chunks(list(generation))
            for tie in ties
            for child, parent in self.filter(**{f"{tie}__in": parents}).values_list("pk", tie)
        }:
            found = found | generation
        return found


class OperationQuerySet(models.QuerySet["Operation"]):
    def disputed(self) -> Self:
        """The evidence shows a duplicate, a wrong outcome or a key conflict."""
        return self.filter(IS_DISPUTED)

    def needing_resolution(self) -> Self:
        """Unknown or disputed, so a person may resolve it."""
        return self.filter(NEEDS_RESOLVING)

    def unsettled(self) -> Self:
        """Unknown, disputed or still in flight."""
        return self.filter(IS_UNSETTLED)

    def open(self) -> Self:
        """Unsettled, or yet to be called."""
        return self.filter(Q(state=OperationState.PENDING) | IS_UNSETTLED)

    def released(self, key_hash: str) -> Self:
        """Those that once held this business key. The first condition is that of their index."""
        return self.filter(~Q(key_hash=""), key_hash=key_hash, held_key=None)
