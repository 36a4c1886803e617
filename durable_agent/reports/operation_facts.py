"""What a person needs in order to resolve an operation, for its page and for `durable show`.

The docs call these the five facts: its identity, its payload, its attempts, its effects, and who
may repeat, reconcile or compensate it.
"""

from dataclasses import dataclass, replace

from durable_agent import db, registry
from durable_agent.codec import examples
from durable_agent.models import Operation, Run
from durable_agent.models.querysets import OUTCOME_COLUMNS
from durable_agent.reports import operation_record, recovery_options
from durable_agent.reports.operation_record import Effect, Tried
from durable_agent.reports.recovery_options import RecoveryOptions
from durable_agent.reports.viewers import ANYONE, Viewer
from durable_agent.rules import causes
from durable_agent.rules.policies import Clues
from durable_agent.rules.states import Action
from durable_agent.runs import refusals
from durable_agent.sends import clues, resolutions
from durable_agent.steps.spec import find_spec
from durable_agent.store.loaded import LoadedRun
from durable_agent.store.loaded_operation import LoadedOperation

MAX_SHARERS = 10


@dataclass(frozen=True)
class Facts:
    """Its identity and payload hash are on the operation itself."""

    dispute: str | None
    #: Why no worker goes on with it, though `who_may` names one.
    halted: str | None
    business_key: str | None
    sharers: list[Run]  # The first other runs that reached its business key.
    attempts: list[Tried]
    provider_key: str
    effects: list[Effect]
    who_may: RecoveryOptions
    safe_action: str
    #: The resolutions that would be accepted now, from a person with the permission.
    acceptable: list[Action]
    #: What to look for at the provider, while a person has that to do.
    clues: Clues
    result_example: str | None


def facts_of(operation: Operation, viewer: Viewer = ANYONE) -> Facts:
    spec = find_spec(operation.task)
    runs = Run.objects.only("state", "erased_at")
    own = Run.objects.defer("plan_json", *OUTCOME_COLUMNS).annotate(clock=db.Now())
    run = own.get(pk=operation.run_id)
    run.now = run.clock
    # An attempt that began since the row was read is not the one that a resolution would quote.
    attempts = list(operation.attempts.filter(number__lte=operation.attempt_count))
    seen = LoadedOperation(operation, LoadedRun(run))
    seen.attempts = attempts
    effects = operation_record.effects(operation, viewer)
    sharing = operation.steps.exclude(run=run).values("run_id")
    who_may = recovery_options.of(seen, spec, effects)
    allowed = resolutions.allowed(operation, run)
    found = clues.of(operation, attempts[-1]) if allowed and attempts else Clues()
    return Facts(
        dispute=_dispute(operation, run),
        halted=viewer.fleet.obstacle(run) if seen.is_open else None,
        business_key=operation_record.business_key(operation),
        sharers=list(viewer.limit(runs).filter(pk__in=sharing).order_by("pk")[:MAX_SHARERS]),
        attempts=operation_record.attempts(seen),
        provider_key=operation_record.provider_key(seen, spec),
        effects=effects,
        who_may=who_may,
        safe_action=recovery_options.safe_action(operation, operation.verdict, who_may),
        acceptable=[
            action
            for action in allowed
            if not resolutions.why_not(operation, action, run, attempts, run.now)
        ],
        clues=found if viewer.of(run).sees_payloads else replace(found, details={}),
        result_example=examples.of_result(registry.types_of(operation.task)) if allowed else None,
    )


def _dispute(operation: Operation, run: Run) -> str | None:
    if operation.dispute:
        said = causes.DISPUTED[operation.dispute](step=operation.step_name).detail
        return said.replace(" or cancel the run", "") if refusals.of_cancelling(run) else said
    if operation.accepted_effects > 1:
        return "A person has accepted its effects as they are."
    return None
