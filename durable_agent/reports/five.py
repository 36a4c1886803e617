"""The five facts about an operation."""

from dataclasses import dataclass

from durable_agent import db
from durable_agent.models import Operation, Run
from durable_agent.reports import evidence, powers
from durable_agent.reports.evidence import Effect, Tried
from durable_agent.reports.powers import Powers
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
    who_may: Powers


def facts_of(operation: Operation, viewer: Viewer = ANYONE) -> Facts:
    spec = find_spec(operation.task)
    runs = Run.objects.only("state", "erased_at")
    run = runs.annotate(clock=db.Now()).get(pk=operation.run_id)
    run.now = run.clock
    # An attempt that began since the row was read is not the one that a resolution would quote.
    attempts = list(operation.attempts.filter(number__lte=operation.attempt_count))
    seen = LoadedOperation(operation, LoadedRun(run))
    seen.attempts = attempts
    effects = evidence.effects(operation, viewer)
    sharing = operation.steps.exclude(run=run).values("run_id")
    return Facts(
        dispute=_dispute(operation),
        business_key=evidence.business_key(operation),
        sharers=list(viewer.limit(runs).filter(pk__in=sharing).order_by("pk")[:MAX_SHARERS]),
        attempts=evidence.attempts(seen),
        provider_key=evidence.provider_key(seen, spec),
        effects=effects,
        who_may=powers.over(seen, spec, effects),
    )


def _dispute(operation: Operation) -> str | None:
    if operation.dispute:
        return causes.DISPUTED[operation.dispute](step=operation.step_name).detail
    if operation.accepted_effects > 1:
        return "A person has accepted its effects as they are."
    return None
