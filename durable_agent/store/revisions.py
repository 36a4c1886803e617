"""Opening a new revision of a run, and setting its steps aside."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from django.db.models import Q

from durable_agent.errors import Conflict, InvalidValue
from durable_agent.evidence.verdicts import Verdict
from durable_agent.models import Operation, Run, Step
from durable_agent.rules.plan import Plan
from durable_agent.rules.states import (
    Action,
    ApprovalState,
    Kind,
    OperationState,
    RunState,
    StepState,
)
from durable_agent.store import (
    activity,
    approvals,
    children,
    db,
    endings,
    leases,
    observations,
    operations,
    receipts,
    runs,
    starts,
)
from durable_agent.store.leases import Lease
from durable_agent.store.receipts import Person
from durable_agent.text import short_name


@dataclass(frozen=True)
class Changes:
    plan: Plan | None
    redo: Sequence[str]
    keep: Sequence[str]
    resend: Sequence[str]
    person: Person | None
    note: str

    def __str__(self) -> str:
        named = {"redo": self.redo, "keep": self.keep, "resend": self.resend}
        said = [f"{how} {', '.join(map(short_name, one))}" for how, one in named.items() if one]
        return "; ".join(["new input", *said] if self.plan else said)


def revise(run_id: UUID, changes: Changes) -> Run:
    """Takes the lease away, so a step that is running now stores nothing."""
    with db.transaction():
        run = runs.lock(run_id)
        _check_settled(run)
        live = list(run.steps.exclude(state=StepState.SUPERSEDED).select_related("operation"))
        redo, keep, resend = (
            [_named(run, live, name) for name in names]
            for names in (changes.redo, changes.keep, changes.resend)
        )
        for step in redo:
            if has_sent(step):
                raise Conflict(
                    f"{short_name(step.name)} has sent, or may have, and redo never sends again. "
                    "To send it a second time, name it in resend."
                )
        for step in keep:
            if step.kind == Kind.CHILDREN and step.state != StepState.COMPLETED:
                raise Conflict(
                    f"{short_name(step.name)} has no result to keep yet. Revise its children one "
                    "by one, or name it in resend."
                )
        stopped = [step for step in live if _stopped_the_run(run, step)]
        fields: dict[str, Any] = {"result_json": None, "error_json": None, "failed_step": ""}
        if changes.plan:
            fields["plan_json"] = changes.plan.dumps(run.id)
            run.steps.update(is_kept=False)
        if run.deadline_at and run.deadline_at <= run.now:
            fields["deadline_at"] = None
        fields["restarts"] = run.restarts + 1
        runs.queue(run, revision=run.revision + 1, crashes=0, routed_step="", **fields)
        for step in resend:
            _record_order(step, changes)
        for step in set(stopped) - {*redo, *resend, *keep}:
            if step.kind == Kind.CHILDREN:  # It joins again, with the children that it has.
                run.steps.filter(pk=step.pk).update(state=StepState.PENDING)
            elif not has_sent(step):
                _set_aside(run, step)
        for step in {*redo, *resend} - set(keep):
            _set_aside(run, step)
            for operation in run.operations.filter(step_name=step.name).exclude(held_key=None):
                # One with no effect may have a late one, so the key's next holder must find it.
                key_hash = operation.key_hash if operation.verdict == Verdict.NO_EFFECT else ""
                operations.change(operation, held_key=None, key_hash=key_hash)
        run.steps.filter(pk__in=[step.pk for step in keep]).update(is_kept=True)
        activity.record("revise", changes.person, run.id, str(changes))
    return run


def _record_order(step: Step, changes: Changes) -> None:
    assert changes.person is not None
    for sent in [one for one in _calls(step) if one.kind == Kind.SEND]:
        if sent.run_id == step.run_id or sent.id != step.operation_id:  # Not one that it shared.
            run = runs.lock(sent.run_id)
            receipts.record_decision(run, sent, Action.RESEND, changes.person, changes.note)


def supersede(lease: Lease, step: Step) -> bool:
    """Set aside a step whose input a revision has changed. False if it has sent. Safe to repeat."""
    with db.transaction():
        run = leases.lock(lease)
        children.lock_family(_runs_of(step))
        if has_sent(step):
            return False
        _set_aside(run, step)
    return True


def spawn(
    lease: Lease, step: Step, drafts: Sequence[starts.Draft], replacing: Step | None
) -> list[Run] | None:
    """Start a fan-out, perhaps in place of a revised one. None if that would send again."""
    with db.transaction():
        if replacing is None:
            return children.spawn(lease, step, drafts, None)
        run = leases.lock(lease)
        children.lock_family(_runs_of(replacing))
        if not can_replace(replacing, [draft.plan for draft in drafts]):
            return None
        _set_aside(run, replacing)
        return children.spawn(lease, step, drafts, replacing.position)


def can_replace(fan_out: Step, plans: Sequence[Plan]) -> bool:
    """Each child that has sent must have completed and be asked for again, so it is taken over."""
    if not has_sent(fan_out):
        return True
    taken_over = set(children.to_take_over(fan_out.run_id, fan_out.position, plans))
    others = set(children.of(fan_out).values_list("pk", flat=True)) - taken_over
    return not any(_has_a_send(_calls_of([pk]), fan_out) for pk in others)


def void_unreached(lease: Lease) -> None:
    """A revised run is about to wait, so nobody should be asked about content that may change."""
    with db.transaction():
        run = leases.lock(lease)
        unreached = run.steps.filter(revision__lt=run.revision).values("operation")
        for approval in run.approvals.filter(state=ApprovalState.PENDING, operation__in=unreached):
            approvals.void(run, approval, "The run was revised.")


def has_sent(step: Step) -> bool:
    return _has_a_send(_calls(step), step)


def _has_a_send(calls: Iterator[Operation], step: Step) -> bool:
    """A lookup's `Absent()` is enough only for the step's own send, whose successor asks again.

    The runs that replace the step's runs know nothing of their calls, so they could not ask.
    """
    return any(
        one.verdict != Verdict.NO_EFFECT
        or (one.id != step.operation_id and observations.is_absent_by_lookup(one))
        for one in calls
        if one.kind == Kind.SEND
    )


def may_have_called(step: Step) -> bool:
    """Whether the runs that the step made have attempted a call, or still might."""
    unfinished = Run.objects.filter(pk__in=_runs_of(step)[:500], finished_at=None)
    return unfinished.exists() or any(one.attempt_count for one in _calls(step))


def _calls(step: Step) -> Iterator[Operation]:
    """The step's own operation, or those of the runs that it made."""
    if step.operation_id:
        operation = operations.fetch(step.operation_id)
        if operation.run_id == step.run_id or step.state == StepState.COMPLETED:
            yield operation  # Otherwise it only waited for another run's.
    yield from _calls_of(_runs_of(step))


def _calls_of(run_ids: list[UUID]) -> Iterator[Operation]:
    for batch in db.chunks(children.family(run_ids, with_started=True)):
        yield from Operation.objects.filter(run__in=batch, attempt_count__gt=0)


def _runs_of(step: Step) -> list[UUID]:
    """Its children, or the runs that it started."""
    started = Run.objects.filter(origin_id=step.run_id, origin_position=step.position)
    made = children.of(step) if step.kind == Kind.CHILDREN else started
    return list(made.values_list("pk", flat=True))


def _set_aside(run: Run, step: Step) -> None:
    run.steps.filter(position=step.position).update(state=StepState.SUPERSEDED)
    for batch in db.chunks(_runs_of(step)):
        for made in runs.locking().filter(pk__in=batch, finished_at=None):
            endings.cancel(made, f"The run {run.id}, which started it, was revised.")
    if step.operation_id == operations.id_for(step):
        operation = operations.fetch(operations.id_for(step))
        if operation.state == OperationState.PENDING:
            approvals.void_all(run, operation, "The run was revised.")
            operations.settle(run, operation, state=OperationState.ABANDONED)


def _check_settled(run: Run) -> None:
    if run.state == RunState.CANCELLED:
        raise Conflict(f"The run {run.id} is cancelled. To do it again, start a new run.")
    if run.plan.links[0].options.get("unrunnable"):
        raise Conflict(f"The run {run.id} cannot go on: its message could not be run at all.")
    children.check_not_disowned(run)
    open_ = Q(state__in=[OperationState.IN_FLIGHT, OperationState.UNKNOWN]) | Q(dispute__gt="")
    for batch in db.chunks(children.lock_family([run.id])):
        if operation := Operation.objects.filter(open_, run__in=batch).first():
            raise Conflict(
                f"{operation} is {operation.dispute or operation.state}, so the run cannot be "
                "revised yet. Wait for its outcome, or resolve it."
            )
    if run.state == RunState.RUNNING and run.steps.filter(state=StepState.RUNNING).exists():
        raise Conflict(f"The run {run.id} is inside a plain task. Revise it when that has ended.")


def _stopped_the_run(run: Run, step: Step) -> bool:
    """The error that ended the run is asked again. One that a workflow caught stays history."""
    given_up = step.operation is not None and step.operation.state == OperationState.ABANDONED
    return step.name == run.failed_step or (given_up and step.state == StepState.PENDING)


def _named(run: Run, steps: Sequence[Step], name: str) -> Step:
    found = [s for s in steps if s.name == name] or [s for s in steps if short_name(s.name) == name]
    if len(found) != 1:
        names = ", ".join(step.name for step in (found or steps)[:20]) or "none"
        finding = "several steps" if found else "no step"
        raise InvalidValue(f"The run {run.id} has {finding} named {name!r}. Choose from: {names}.")
    return found[0]
