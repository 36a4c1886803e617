"""From a draft to a stored run, or to the run that has its key already."""

import secrets
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from uuid import UUID

from django.db import IntegrityError

from durable_agent import codec, db
from durable_agent.celery import surplus, wakeups
from durable_agent.codec import storage
from durable_agent.errors import Conflict
from durable_agent.evidence import keys
from durable_agent.evidence.hashes import is_same_input, salted, sha256
from durable_agent.models import BudgetUsage, Run, key_holders
from durable_agent.models.base import new_id
from durable_agent.models.key_holders import Asker
from durable_agent.rules import causes
from durable_agent.rules.budgets import BudgetLimits
from durable_agent.rules.causes import Stop
from durable_agent.rules.failures import Failure
from durable_agent.rules.identifiers import Description
from durable_agent.rules.plan import Plan, Route
from durable_agent.rules.states import RunState
from durable_agent.store import identifiers, notices, starts, transitions
from durable_agent.text import storable


class Started(NamedTuple):
    run: Run
    needs_wake_up: bool


@dataclass(frozen=True)
class Draft:
    """A run that is yet to be inserted."""

    plan: Plan
    route: Route
    hold: Stop | None = None
    key: str | None = None
    asker: Asker | None = None  # Who has chosen the key. None for one that this app makes up.
    started_by_id: Any = None
    labels: Mapping[str, Any] = field(default_factory=dict)
    description: Description = field(default_factory=Description)
    deadline: float | None = None
    failure: Failure | None = None
    origin_position: int | None = None  # The position of the step that starts it.
    trace: str = ""
    is_local: bool = False  # Its starter works on it in place, so it always needs its own wake-up.
    limits: BudgetLimits | None = None
    # False if the router raised. `route` then only takes it to a worker, which asks the router
    # again.
    is_routed: bool = True

    @property
    def moments(self) -> dict[str, float | None]:
        """The run's times, in seconds from now."""
        deadlines = [node.options.get("deadline") for node in self.plan.nodes] + [self.deadline]
        return {
            "created_at": 0,
            "queued_at": 0,
            "parked_at": 0 if self.hold else None,
            "due_at": (self.hold.seconds or 0) if self.hold else transitions.FIRST_REMINDER_SECONDS,
            "deadline_at": min((one for one in deadlines if one is not None), default=None),
            "finished_at": 0 if self.failure else None,
        }


def heritage(run_id: UUID) -> Run:
    """Load only those columns of a run that it passes on to the runs that it starts."""
    passed_on = ("labels", "started_by", "signing_key_id", "shared_budget_id", "restored_at")
    return Run.objects.only("state", "salt", "tenant_hash", "has_about", *passed_on).get(pk=run_id)


def build(draft: Draft, origin: Run | None) -> Run:
    """The unsaved row, without its times, which the database's clock sets.

    It inherits its origin's signing key. Otherwise a copy of the site could send through the
    children of runs that it does not trust. It inherits `restored_at` too: the origin may have
    started this same work after the backup was made, and this run would then repeat those calls.
    """
    plan, hold, key, first = draft.plan, draft.hold, draft.key, draft.plan.nodes[0]
    versions = [node.options["version"] for node in plan.nodes if "version" in node.options]
    run = Run.unsaved(
        id=(run_id := new_id()),
        chain=plan.title,
        task=first.task,
        plan_json=plan.dumps(run_id),
        input_hash=plan.input_hash,
        salt=secrets.token_hex(16),
        key=storable(key or ""),
        key_hash=None if key is None else sha256(key),
        tenant_hash=draft.asker.tenant_hash if draft.asker else "",
        labels={**(origin.labels if origin else {}), **draft.labels},
        started_by_id=draft.started_by_id or (origin.started_by_id if origin else None),
        signing_key_id=origin.signing_key_id if origin else keys.signer().id,
        restored_at=origin.restored_at if origin else None,
        origin_id=origin.id if origin and draft.origin_position is not None else None,
        origin_position=draft.origin_position,
        version=storable(str(versions[0])) if versions else "",
        trace=draft.trace,
        result_id=plan.nodes[-1].id,
        state=hold.state if hold else RunState.QUEUED,
        **(hold.columns if hold else {}),
        **transitions.route_columns(f"0:{first.task}" if draft.is_routed else "", draft.route),
    )
    if failure := draft.failure:
        vars(run).update(causes.UNRUNNABLE(error=str(failure)).columns)
        run.state, run.error_json = RunState.FAILED, failure.dumps()
    return run


def create(draft: Draft, origin: Run | None = None) -> Started:
    """Insert a run in the caller's transaction, or find the one with its key.

    An erased run keeps its key, and stands for any input, since nothing is left to compare.
    A title and `about` are not input: the run that is found gets them too.
    """
    if draft.key is None:
        return _insert(build(draft, origin), draft, origin)
    key = _without_values(draft.key, origin)
    if (first := key_holders.of_start_key(key, draft.asker)) is None:
        run = build(replace(draft, key=key), origin)
        try:
            with db.transaction():
                return _insert(run, draft, origin)
        except IntegrityError:
            if run.plan_json.startswith(storage.PREFIX):
                storage.delete(run.id)
            if (first := key_holders.of_start_key(key, draft.asker)) is None:
                raise
    if draft.asker and not key_holders.may_share(first, draft.asker):
        # This comes before the input is compared, or the error would confirm a guess at that input.
        raise Conflict(
            f"The key {key!r} is taken by a run that this start may not see. Give the run its "
            "tenant's label, or choose another key."
        )
    if (work := codec.opened(first.input_hash)) and not is_same_input(work, draft.plan.input_hash):
        raise Conflict(
            f"The key {key!r} already started the run {first.id}, with other tasks or input. "
            "Start that same work again, or choose another key."
        )
    if any(draft.description):
        identifiers.amend(first.id, draft.description)
        first.refresh_from_db(fields=["given_title", "has_about"])
    return Started(first, needs_wake_up=False)


def _without_values(key: str, origin: Run | None) -> str:
    """Salt a key that a step made up, whose hash of the input could confirm a guess at it."""
    if origin is None or not key.startswith(prefix := f"step:{origin.id}:"):
        return key
    if not origin.salt:
        raise Conflict(f"The run {origin.id} is erased, so its step may start no other.")
    return prefix + salted(origin.salt, key)


def _insert(run: Run, draft: Draft, origin: Run | None) -> Started:
    """A run that a step starts with no budget of its own shares its origin's, if that has one."""
    if draft.limits:
        # The budget is inserted before the run, so that no paid call can start without it.
        BudgetUsage.objects.create(id=run.id, is_set=True, **draft.limits.columns)
    elif (
        origin
        and run.origin_id
        and BudgetUsage.objects.filter(pk=origin.budget_id, is_set=True).exists()
    ):
        run.shared_budget_id = origin.budget_id
    rows = identifiers.for_new_run(run, draft.description, identifiers.passed_on_by(origin))
    # The run and its identifiers commit together, or an erasure could miss the run.
    with db.transaction() if rows else nullcontext():
        is_in_a_backlog = starts.insert(run, draft.moments, surplus.MAX_FOR_A_LANE)
        identifiers.insert(rows)
    if draft.failure:  # Such a start has a key, so this is in the insert's transaction.
        notices.note_failed_start(run)
    is_served = (
        is_in_a_backlog
        and wakeups.are_shared(draft.route)
        and not (draft.is_local or draft.failure)
    )
    return Started(run, needs_wake_up=not is_served)
