"""What a person needs in order to resolve an operation, for its page and for `durable show`.

The docs call these the five facts: its identity, its payload, its attempts, its effects, and who
may repeat, reconcile or compensate it.
"""

from dataclasses import dataclass

from durable_agent import db
from durable_agent.models import Operation, Run
from durable_agent.reports import operation_record, recovery_options
from durable_agent.reports.operation_record import Effect, Tried
from durable_agent.reports.recovery_options import RecoveryOptions
from durable_agent.reports.viewers import ANYONE, Viewer
from durable_agent.rules import causes
from durable_agent.steps.spec import find_spec
from durable_agent.store.loaded import LoadedRun
from durable_agent.store.loaded_operation import LoadedOperation

MAX_SHARERS = 10


@dataclass(frozen=True)
class Facts:
    """Its identity and payload hash are on the operation itself."""

    dispute: str | None
    business_key: str | None
    sharers: list[Run]  # The first other runs that reached its business key.
    attempts: list[Tried]
    provider_key: str
    effects: list[Effect]
    who_may: RecoveryOptions


def facts_of(operation: Operation, viewer: Viewer = ANYONE) -> Facts:
    spec = find_spec(operation.task)
    runs = Run.objects.only("state", "erased_at")
    run = runs.annotate(clock=db.Now()).get(pk=operation.run_id)
    run.now = run.clock
    # An attempt that began since the row was read is not the one that a resolution would quote.
    attempts = list(operation.attempts.filter(number__lte=operation.attempt_count))
    seen = LoadedOperation(operation, LoadedRun(run))
    seen.attempts = attempts
    effects = operation_record.effects(operation, viewer)
    sharing = operation.steps.exclude(run=run).values("run_id")
    return Facts(
        dispute=_dispute(operation),
        business_key=operation_record.business_key(operation),
        sharers=list(viewer.limit(runs).filter(pk__in=sharing).order_by("pk")[:MAX_SHARERS]),
        attempts=operation_record.attempts(seen),
        provider_key=operation_record.provider_key(seen, spec),
        effects=effects,
        who_may=recovery_options.of(seen, spec, effects),
    )


def _dispute(operation: Operation) -> str | None:
    if operation.dispute:
        return causes.DISPUTED[operation.dispute](step=operation.step_name).detail
    if operation.accepted_effects > 1:
        return "A person has accepted its effects as they are."
    return None
