"""Who or what may repeat, reconcile or compensate an operation, as the rules stand now."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from durable_agent.evidence.verdicts import SAFE_ACTION, Verdict
from durable_agent.models import Operation
from durable_agent.reports.operation_record import Effect, last_under_key, when
from durable_agent.rules import recovery
from durable_agent.rules.policies import ProviderKey
from durable_agent.rules.recovery import Move
from durable_agent.rules.states import OperationState, RunState
from durable_agent.runs import refusals
from durable_agent.runs.resolving import compensator
from durable_agent.sends import resolutions
from durable_agent.steps.spec import StepSpec
from durable_agent.store.loaded_operation import LoadedOperation
from durable_agent.text import short_name

_PERSON = "person with resolve_operation"
_BY_RESUMING = "A person with resume_run, by resuming its run."
_BY_A_WORKER = "A worker, once the gate lets it through."
_NOBODY_REPEATS: dict[str, str] = {
    OperationState.DONE: "Nobody: it took effect.",
    OperationState.ABANDONED: "Nobody: it was given up.",
    OperationState.IN_FLIGHT: "Nobody, while an attempt is in flight.",
}


@dataclass(frozen=True)
class RecoveryOptions:
    """Who may do each of these, as text with one line for each way of doing it."""

    repeat: str
    reconcile: str
    compensate: str


def of(seen: LoadedOperation, spec: StepSpec | None, effects: Sequence[Effect]) -> RecoveryOptions:
    return RecoveryOptions(
        _repeat(seen, spec), _reconcile(seen, spec), _compensate(seen, spec, effects)
    )


def safe_action(operation: Operation, verdict: Verdict, options: RecoveryOptions) -> str:
    """The verdict's own advice, unless nobody could follow it for this operation."""
    is_tried_again = options.repeat in (_BY_RESUMING, _BY_A_WORKER)
    if verdict == Verdict.NO_EFFECT and not is_tried_again:
        return "None: it had no effect, and will not be tried."
    if verdict == Verdict.UNCERTAIN and operation.state == OperationState.ABANDONED:
        return "Take it that it may have happened. It will not be tried again."
    return SAFE_ACTION[verdict]


def _repeat(seen: LoadedOperation, spec: StepSpec | None) -> str:
    operation, run = seen.row, seen.run.row
    is_unknown = operation.state == OperationState.UNKNOWN
    if operation.state in _NOBODY_REPEATS:
        return _NOBODY_REPEATS[operation.state]
    if resolutions.holds_orphaned_key(operation):
        return f"Another run with its business key, once a {_PERSON} frees that key."
    if run.erased_at:
        return "Nobody: its payload is erased."
    if run.state == RunState.FAILED and is_unknown:
        return f"Only a {_PERSON}, and its run must then be resumed."
    if run.state == RunState.FAILED and _a_resume_reaches(seen):
        if refusal := refusals.of_resuming_with_children([run], seen.run.now).get(run.pk):
            return f"Nobody, as it stands. {refusal.told_of(run.pk)}"
        return _BY_RESUMING
    if run.has_ended:
        return "Nobody: its run has ended."
    if operation.state == OperationState.REFUSED:
        return "Nobody: the provider turned it down."
    if not is_unknown:
        return _BY_A_WORKER
    until = resolutions.resend_waits_until(operation, seen.open_attempts, seen.run.now)
    person = f"{_PERSON}, from {when(until)}." if until else f"{_PERSON}."
    unattended = list(_unattended(seen, spec)) if spec and not operation.dispute else []
    return "\n".join([*unattended, f"A {person}"]) if unattended else f"Only a {person}"


def _a_resume_reaches(seen: LoadedOperation) -> bool:
    return any(step.operation_id == seen.id for step in refusals.steps_to_reopen([seen.run.row]))


def _unattended(seen: LoadedOperation, spec: StepSpec) -> Iterator[str]:
    """The ways in which an unknown outcome is repeated with no person."""
    key = _key(seen, spec)
    now = replace(seen.facts(key, spec.seconds_to_land), state=OperationState.UNKNOWN)
    move = recovery.next_move(now, spec.retries, spec.repeat_unknown)
    if seen.run.row.state == RunState.BLOCKED:  # A worker has looked already, and stopped.
        move = Move.STOP
    if key and move == Move.CALL_UNDER_KEY:
        expiry = recovery.key_expiry(key, seen.attempts, seen.run.now)
        latest = expiry - timedelta(seconds=spec.seconds_to_land)
        yield f"A worker, under the provider key, until {when(latest)}."
    elif move == Move.CALL:
        yield "A worker, because the task has repeat_unknown left."
    if spec.lookup and (counts_from := recovery.absence_counts_from(seen.open_attempts)):
        cleared = replace(now, state=OperationState.PENDING, outcomes=[], unknown_outages=0)
        if recovery.next_move(cleared, spec.retries, spec.repeat_unknown) == Move.CALL:
            yield f"A worker, if its lookup proves an absence after {when(counts_from)}."


def _key(seen: LoadedOperation, spec: StepSpec) -> ProviderKey | None:
    """The provider key. If a function gives it, a page goes by the last attempt's."""
    if not callable(spec.provider_key):
        return spec.provider_key
    last = last_under_key(seen)
    if last is None or last.key_expires_at is None:
        return None
    return ProviderKey(last.key_scope, last.key_expires_at - seen.attempts[0].started_at)


def _reconcile(seen: LoadedOperation, spec: StepSpec | None) -> str:
    operation = seen.row
    if operation.state == OperationState.IN_FLIGHT:
        return f"Its worker, which has until {when(seen.attempts[-1].deadline)}."
    if not resolutions.allowed(operation):
        return "Nothing is open. Later evidence is still recorded."
    if operation.dispute or operation.state != OperationState.UNKNOWN:
        return f"A {_PERSON}."
    others = f"A {_PERSON}, the provider through observe(), or the worker's own late result."
    is_asked = spec and spec.lookup and not seen.run.row.has_ended
    return f"Its lookup, which is asked again by itself.\n{others}" if is_asked else others


def _compensate(seen: LoadedOperation, spec: StepSpec | None, effects: Sequence[Effect]) -> str:
    if spec is None:
        return f"Not known: this process has no task named {seen.row.task}."
    if (undo := compensator(seen.row)) is None:
        return "Nobody: its compensate= is no send." if spec.compensate else "None declared."
    way = f"A person with compensate_operation, by starting {short_name(undo)}"
    if any(effect.is_named for effect in effects):
        return f"{way}, which passes the gate."
    return f"{way}, once the provider's id for an effect is on record."
