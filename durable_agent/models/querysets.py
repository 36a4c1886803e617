"""The queries that recur, each under one name."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self
from uuid import UUID

from django.db import models
from django.db.models import Exists, F, OuterRef, Q

from durable_agent import db, tenants
from durable_agent.models.identifiers import Identifier
from durable_agent.models.indexes import UNINDEXED
from durable_agent.rules.identifiers import About
from durable_agent.rules.people import Person
from durable_agent.rules.states import (
    ENDED,
    FINAL,
    IN_DOUBT,
    IN_LEDGER,
    UNDECIDED,
    ApprovalState,
    OperationState,
    RunState,
    StepState,
)

if TYPE_CHECKING:
    from durable_agent.models import Approval, Operation, Run, Step  # noqa: F401  Type arguments.

#: A run's columns that may be large, and that no rule reads.
OUTCOME_COLUMNS = ("result_json", "error_json", "earlier_error_json")

# Written as a range, so that every database finds these rows by their index.
IS_DISPUTED = Q(dispute__gt="")
IS_UNKNOWN = Q(state=OperationState.UNKNOWN)
NEEDS_RESOLVING = IS_UNKNOWN | IS_DISPUTED
IS_UNSETTLED = Q(state=OperationState.IN_FLIGHT) | NEEDS_RESOLVING
#: A condition on attempts: `Attempt.result` is one of `IN_DOUBT`, so it may have had an effect.
ATTEMPT_IN_DOUBT = Q(reported__in=IN_DOUBT) | Q(reported="", lost_at__isnull=False)
IS_PENDING_APPROVAL = Q(state=ApprovalState.PENDING)
IS_SUPERSEDED = Q(state=StepState.SUPERSEDED)


def made_by(user: Any) -> Q:
    """A condition on decisions.

    With django-tenants the name must match too, since each schema may have a user with this id.
    """
    person = Person.of(user)
    return Q(user_id=person.id) & (Q() if tenants.schema() is None else Q(username=person.name))


class RunQuerySet(models.QuerySet["Run"]):
    def about(self, identifiers: About) -> Self:
        """The runs that concern this identifier, or any of several.

        A run concerns its own and its inherited `about=`, and that of its paid calls and sends.
        Identifiers match whole, in any letter case. `Ada <ada@example.com>` counts as its address,
        and `42` is the same as `"42"`.

        It makes a query at once, so async code calls it with `sync_to_async`. It raises
        `Unreadable` if this process lacks an encryption key that it would need. It misses the runs
        from version 0.1.0 until `durable reindex` has read them.
        """
        found = Identifier.objects.using(self.db).naming(identifiers)
        return self.filter(pk__in=found.values("run"))

    def unindexed(self) -> Self:
        """Those that `about` would miss, since they were stored before runs had identifiers."""
        return self.filter(UNINDEXED)

    def unfinished(self) -> Self:
        """The runs that are queued, running, waiting or blocked."""
        return self.filter(finished_at=None)

    def unfinished_or_failed(self) -> Self:
        """The runs that may still need their code, since a failed run can be resumed."""
        return self.filter(state__in=[state for state in RunState if state not in FINAL])

    def children_of(self, step: "Step") -> Self:
        """The child runs that this fan-out waits for."""
        return self.filter(parent_id=step.run_id, parent_position=step.position)

    def awaited(self) -> Self:
        """Unfinished children of a fan-out that is open. Those of a failed one may be resumed."""
        return self.unfinished().filter(
            parent__steps__position=F("parent_position"), parent__steps__state=StepState.PENDING
        )

    def started_by_step(self, step: "Step") -> Self:
        """The runs that this step started, and does not wait for."""
        return self.filter(origin_id=step.run_id, origin_position=step.position)

    def locked(self, *, skip_locked: bool = False) -> Self:
        """Lock the rows until the transaction ends. Each gets the database's time as `now`."""
        no_key = db.connection().features.has_select_for_no_key_update
        rows: Any = self.select_for_update(skip_locked=skip_locked, no_key=no_key)
        locked: Self = rows.defer("plan_json", *OUTCOME_COLUMNS).annotate(now=db.Now())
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


class StepQuerySet(models.QuerySet["Step"]):
    def current(self) -> Self:
        """All the steps but those that a revision has replaced."""
        return self.exclude(IS_SUPERSEDED)

    def superseded(self) -> Self:
        """The steps that a revision has replaced."""
        return self.filter(IS_SUPERSEDED)


class OperationQuerySet(models.QuerySet["Operation"]):
    def calls(self) -> Self:
        """The paid calls and sends, without the rows behind workflows' `approval()`."""
        return self.filter(kind__in=IN_LEDGER)

    def unknown(self) -> Self:
        """The operations of which nobody knows whether they took effect."""
        return self.filter(IS_UNKNOWN)

    def left_unknown(self) -> Self:
        """Unknown, and no worker is going to repeat it, as one would under a key in an outage."""
        return self.unknown().filter(run__state__in=[RunState.BLOCKED, *ENDED])

    def disputed(self) -> Self:
        """The operations whose evidence shows a duplicate, a wrong outcome or a key conflict."""
        return self.filter(IS_DISPUTED)

    def needing_resolution(self) -> Self:
        """The operations that are unknown or disputed, so that a person may `resolve` them."""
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


class ApprovalQuerySet(models.QuerySet["Approval"]):
    def pending(self) -> Self:
        """The open approvals. One whose time is up stays pending until a worker gets to its run."""
        return self.filter(IS_PENDING_APPROVAL)

    def held(self) -> Self:
        """The approvals that nobody can decide until a revision has shown whether they stand."""
        return self.filter(state=ApprovalState.HELD)

    def undecided(self) -> Self:
        """Pending, or held and so perhaps pending again soon."""
        return self.filter(state__in=UNDECIDED)

    def decidable(self) -> Self:
        """The approvals that are pending, and have not expired."""
        return self.pending().unexpired()

    def unexpired(self) -> Self:
        return self.filter(Q(expires_at=None) | Q(expires_at__gt=db.Now()))

    def not_decided_by(self, user: Any) -> Self:
        """The approvals that this user has not approved, edited or rejected."""
        decisions = self.model._meta.get_field("decisions").related_model._default_manager  # type: ignore[union-attr]
        return self.filter(~Exists(decisions.filter(made_by(user), approval=OuterRef("pk"))))
