"""What is on record about an operation: its attempts, its keys and its effects."""

from dataclasses import dataclass
from datetime import datetime

from django.utils import timezone

from durable_agent import db
from durable_agent.models import Attempt, Observation, Operation, Run
from durable_agent.reports import statements
from durable_agent.reports.viewers import ANYONE, Viewer
from durable_agent.rules.states import IN_DOUBT, Action, Presumed, RunState
from durable_agent.steps.spec import StepSpec
from durable_agent.store.loaded_operation import LoadedOperation

WITNESSES = {
    Observation.WORKER: "its worker",
    Observation.PERSON: "a person",
    Observation.LOOKUP: "its lookup",
    Observation.OUTSIDE: "the provider",
}
_PRESUMED: dict[str, str] = {
    Presumed.RETRY: "Presumed: it arrived as a Celery retry, so an earlier try may have been made.",
    Presumed.RESTORE: "Presumed: the database was restored, and may lack a call that was made.",
    Presumed.REMAKE: "Presumed: a restored run started this run, and may have done so before. "
    "That call would have had another idempotency key.",
    Presumed.RECHECK: "Presumed: its lookup no longer confirms that earlier tries had no effect.",
}


@dataclass(frozen=True)
class Tried:
    attempt: Attempt
    notes: list[str]


@dataclass(frozen=True)
class Effect:
    ref: str
    is_named: bool  # False if the ref only stands in for the provider's id.
    sources: list[str]
    undoing: Run | None  # The latest run that was started to compensate for it.
    shows_undoing: bool  # False if the viewer may not see that run.

    @property
    def origin(self) -> str:
        told = f"Reported by {' and by '.join(WITNESSES[source] for source in self.sources)}"
        return f"{told}." if self.is_named else f"{told}, with no id of the provider's."

    @property
    def is_seen_to(self) -> bool:
        """Its compensation is under way or done."""
        called_off = (RunState.REJECTED, RunState.CANCELLED)
        return self.undoing is not None and self.undoing.state not in called_off


def when(moment: datetime) -> str:
    return timezone.localtime(db.aware(moment)).strftime("%Y-%m-%d %H:%M:%S %Z")


def attempts(seen: LoadedOperation) -> list[Tried]:
    absences = [one for one in seen.row.observations.all() if one.kind == Observation.ABSENCE]
    return [Tried(attempt, _notes(attempt, absences)) for attempt in seen.attempts]


def effects(operation: Operation, viewer: Viewer = ANYONE) -> list[Effect]:
    names = operation.effect_names
    seen = [one for one in operation.observations.all() if one.kind == Observation.EFFECT]
    stand_ins = {one.ref for one in seen if one.is_stand_in}
    asked = statements.resolutions(operation, Action.COMPENSATE)
    undoing = {one["effect"]: str(one["byRun"]) for one in asked}
    runs = {str(run.pk): run for run in Run.objects.filter(pk__in=undoing.values()).only("state")}
    shown = {pk for pk, run in runs.items() if viewer.sees(run.pk)}
    return [
        Effect(
            ref,
            is_named=ref not in stand_ins,
            sources=list(dict.fromkeys(one.source for one in seen if names.get(one.ref) == ref)),
            undoing=runs.get(undoing.get(ref, "")),
            shows_undoing=undoing.get(ref) in shown,
        )
        for ref in dict.fromkeys(names.values())
    ]


def last_under_key(seen: LoadedOperation) -> Attempt | None:
    return next((one for one in reversed(seen.attempts) if one.key_expires_at), None)


def provider_key(seen: LoadedOperation, spec: StepSpec | None) -> str:
    if (last := last_under_key(seen)) and last.key_expires_at:
        ends = "expired" if last.key_expires_at <= seen.run.now else "expires"
        expiry = f"It {ends} at {when(last.key_expires_at)}."
        key = last.idempotency_key if last.key_number else "The operation's id"
        return f"{key}, within {last.key_scope}. {expiry}"
    if spec and spec.provider_key:
        return "Declared, but no attempt on record was made under it."
    return "None declared, so nothing says that the provider would drop a repeat."


def business_key(operation: Operation) -> str | None:
    if not operation.key_hash:
        return None
    if operation.held_key:
        return "Held: a run that reaches the same key makes no call of its own."
    return "Released: a run that reaches the same key opens its own operation."


def _notes(attempt: Attempt, absences: list[Observation]) -> list[str]:
    notes = []
    if attempt.presumed:
        notes.append(_PRESUMED[attempt.presumed])
    elif attempt.lost_at:
        notes.append(f"Its worker had not reported by {when(attempt.lost_at)}.")
    if attempt.key_number:
        notes.append(f"After a refusal, its idempotency key is {attempt.idempotency_key}.")
    if attempt.key_expires_at:
        notes.append(f"Key: {attempt.key_scope}, until {when(attempt.key_expires_at)}.")
    cleared = next((one for one in absences if one.attempt_number >= attempt.number), None)
    if cleared and attempt.result in IN_DOUBT:
        witness = WITNESSES[cleared.source].capitalize()
        notes.append(f"{witness} found no effect at {when(cleared.observed_at)}.")
    return notes
