"""Revising a run: going through it again, with new input or with some steps done anew.

`revise` raises the run's `revision`, sets aside the steps that are to be redone, and queues the
run. Its replay then reuses each step whose input is the same, and calls `supersede` for one whose
input has changed. A step that has sent is never replaced unless a person names it in `resend`.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from uuid import UUID

from django.core.exceptions import PermissionDenied
from django.db.models import Q

from durable_agent import codec, db, registry
from durable_agent.access import person_of
from durable_agent.celery import results, wakeups
from durable_agent.errors import Conflict, InvalidValue
from durable_agent.evidence.hashes import without_notes
from durable_agent.evidence.verdicts import Verdict
from durable_agent.models import Operation, Run, Step
from durable_agent.models.ledger import is_absent_by_lookup
from durable_agent.models.querysets import RunQuerySet
from durable_agent.rules import permissions, withdrawals
from durable_agent.rules.people import Person
from durable_agent.rules.plan import GROUP, Plan
from durable_agent.rules.states import (
    Action,
    Kind,
    OperationState,
    RunState,
    StepState,
)
from durable_agent.runs import endings, refusals, starting
from durable_agent.sends import holds, ledger
from durable_agent.store import activity, ancestry, feed, receipts, transitions
from durable_agent.store.loaded import LoadedRun, locked
from durable_agent.text import short_name

#: In `keep`, it stands for every paid call that has its result.
ALL_PAID = "all-paid"
# In the options of a plan's first task: the last revision that brought new data.
_NEW_DATA = "new_data_in"
_CAN_BE_UNDONE = (Kind.STEP, Kind.PLAIN, Kind.PAID)


@dataclass(frozen=True)
class Revision:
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


# A person revises a run


def revise(
    run: Run, new_input: list[Any], names: Mapping[str, Sequence[str]], user: Any, note: str
) -> Run:
    """`new_input` is a list of one value, or empty, since None is a valid input too."""
    for what, listed in names.items():
        if isinstance(listed, str):
            raise InvalidValue(f"{what}= is one string. Write [{listed!r}].")
    if names["resend"] and not (user and user.has_perm(permissions.RESOLVE) and note.strip()):
        raise PermissionDenied(
            f"Sending again needs a user with {permissions.RESOLVE}, and a note."
        )
    plan = _with_input(run.plan, *new_input) if new_input else None
    person = person_of(user, note) if user else None
    return _revise(
        run.pk, Revision(plan, names["redo"], names["keep"], names["resend"], person, note)
    )


def _revise(run_id: UUID, revision: Revision) -> Run:
    """Revise the run and, if a fan-out ended it, the children that failed or were rejected."""
    with locked(run_id) as run:
        stopped_at = run.row.failed_step
        _open_revision(run, revision)
        results.forget(run.row)
        wakeups.announce(run.row)
        fan_outs = run.row.steps.filter(kind=Kind.CHILDREN, state=StepState.PENDING)
        for step in fan_outs.filter(name=stopped_at):
            children = Run.objects.children_of(step)
            stopped = children.filter(state__in=[RunState.FAILED, RunState.REJECTED])
            for child_id in stopped.values_list("pk", flat=True):
                _revise(child_id, Revision(None, (), (), (), revision.person, ""))
    return run.row


def _open_revision(run: LoadedRun, revision: Revision) -> None:
    """Queue the run under its next revision. A worker that holds it loses its lease."""
    row = run.row
    _check_settled(run)
    live = list(row.steps.current().select_related("operation"))
    redo, resend = (
        [_named(row, live, name) for name in names] for names in (revision.redo, revision.resend)
    )
    keep = _to_keep(row, live, revision.keep, but={*redo, *resend})
    _check_named(redo, keep)
    stopped = [step for step in live if _stopped_the_run(row, step)]
    fields: dict[str, Any] = {"result_json": None}
    if revision.plan or redo or resend:
        fields["plan_json"] = _with_new_data(revision.plan or row.plan, row).dumps(run.id)
        # A result that was kept may depend on the data that changes now, so it is kept no more. A
        # send stays kept, unless the input is new.
        (row.steps if revision.plan else row.steps.filter(kind=Kind.PAID)).update(is_kept=False)
    if row.deadline_at and row.deadline_at <= run.now:
        fields["deadline_at"] = None
    counts = {"revision": row.revision + 1, "restarts": row.restarts + 1}
    transitions.reopen(run, routed_step="", parked_at=None, woken_from="", **counts, **fields)
    for step in resend:
        _record_order(run, step, revision)
    for step in set(stopped) - {*redo, *resend, *keep}:
        if step.kind == Kind.CHILDREN:  # The fan-out keeps its children, and waits for them again.
            row.steps.filter(pk=step.pk).update(state=StepState.PENDING)
        elif not has_sent(step):
            set_aside(run, step)
    for step in {*redo, *resend} - set(keep):
        set_aside(run, step)
        for holder in row.operations.filter(step_name=step.name).exclude(held_key=None):
            # Even a call with no effect so far may land late. It keeps its `key_hash`, so that the
            # key's next holder finds it among its `forerunners`.
            key_hash = holder.key_hash if holder.verdict == Verdict.NO_EFFECT else ""
            ledger.change(run, run.operation(holder.id), held_key=None, key_hash=key_hash)
    kept = [_undo_redo(run, step) if step in stopped else step for step in set(keep)]
    for ids in db.chunks([step.pk for step in kept]):
        row.steps.filter(pk__in=ids).update(is_kept=True)
    holds.update(run)
    below = Run.objects.filter(Q(parent=run.id) | Q(origin_id=run.id))
    holds.update_families(list(below.values_list("pk", flat=True)))
    activity.record("revise", revision.person, run.id, str(revision))


def _undo_redo(run: LoadedRun, failed: Step) -> Step:
    """Bring back the result that a step had before it was run again and failed, if it had one.

    Otherwise a task that cannot run twice would leave its run stuck until a deploy mends it.
    """
    if (before := before_redo(failed)) is None:
        return failed
    if _made_by(before).filter(state=RunState.CANCELLED).exists():
        raise Conflict(
            f"The earlier result of {short_name(failed.name)} cannot be kept, because a run that "
            "it started is cancelled. Mend the step and resume the run, or start a new run."
        )
    set_aside(run, failed)
    run.row.steps.filter(pk=before.pk).update(state=StepState.COMPLETED)
    return before


def before_redo(failed: Step) -> Step | None:
    """The step as it was when it last had a result, if `keep` could bring that back."""
    earlier = Step.objects.superseded().filter(run=failed.run_id, name=failed.name)
    with_result = earlier.filter(kind__in=_CAN_BE_UNDONE).exclude(result_json=None)
    before = with_result.defer("result_json").last()
    return None if before is None or has_sent(failed) else before


def _with_input(plan: Plan, value: Any) -> Plan:
    """The input is the first task's first argument, however it was passed."""
    first, tree = plan.nodes[0], codec.encode(value, "The new input")
    name = registry.types_of(first.task).name_at(0)
    if first.task == GROUP:
        raise InvalidValue("A run that begins with a group has no one input. Revise its children.")
    if name in first.kwargs:
        first = replace(first, kwargs={**first.kwargs, name: tree})
    else:
        first = replace(first, args=[tree, *first.args[1:]])
    starting.check(plan := Plan([first, *plan.nodes[1:]]))
    return plan


def _with_new_data(plan: Plan, run: Run) -> Plan:
    first = plan.nodes[0]
    marked = replace(first, options={**first.options, _NEW_DATA: run.revision + 1})
    return Plan([marked, *plan.nodes[1:]])


def _to_keep(run: Run, steps: Sequence[Step], names: Sequence[str], but: set[Step]) -> list[Step]:
    """The steps that `names` means. `ALL_PAID` leaves out those in `but`, which are redone."""
    named = [_named(run, steps, name) for name in names if name != ALL_PAID]
    if ALL_PAID not in names:
        return named
    paid = [step for step in steps if step.kind == Kind.PAID and step.state == StepState.COMPLETED]
    return [*named, *(step for step in paid if step not in but)]


def _check_settled(run: LoadedRun) -> None:
    """Raise if the run cannot be revised now, as when a call is in flight or in doubt.

    The runs below it are locked first, so that none begins a call after it was checked.
    """
    ancestry.lock_with_descendants(
        list(Run.objects.filter(origin_id=run.id).values_list("pk", flat=True))
    )
    refusals.enforce(refusals.of_revising(run.row, ancestry.lock_with_descendants([run.id])))


def _check_named(redo: Sequence[Step], keep: Sequence[Step]) -> None:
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


def _record_order(run: LoadedRun, step: Step, revision: Revision) -> None:
    """Record the decision to resend, on each send of the step and of the runs that it made.

    An operation that the step only shared with another run, by a business key, gets no receipt.
    """
    person, note = revision.person, revision.note
    assert person is not None
    for sent in [one for one in _calls(step) if one.kind == Kind.SEND]:
        if sent.run_id == run.id:
            receipts.record_decision(run, sent, Action.RESEND, person, note)
        elif sent.id != step.operation_id:
            with locked(sent.run_id) as owner:
                receipts.record_decision(owner, sent, Action.RESEND, person, note)


def _stopped_the_run(run: Run, step: Step) -> bool:
    """Whether the step's error ended the run, or its call was given up. It is then tried anew."""
    given_up = step.operation is not None and step.operation.state == OperationState.ABANDONED
    return step.name in run.failed_steps or (given_up and step.state == StepState.PENDING)


def _named(run: Run, steps: Sequence[Step], name: str) -> Step:
    found = [s for s in steps if s.name == name] or [s for s in steps if short_name(s.name) == name]
    if len(found) != 1:
        names = ", ".join(step.name for step in (found or steps)[:20]) or "none"
        finding = "several steps" if found else "no step"
        raise InvalidValue(f"The run {run.id} has {finding} named {name!r}. Choose from: {names}.")
    return found[0]


# The replay of a revised run


def has_new_data_for(step: Step, plan: Plan) -> bool:
    """Whether new input, `redo` or `resend` has been ordered since the step was last passed."""
    return bool(plan.nodes[0].options.get(_NEW_DATA, 0) > step.revision)


def supersede(step: Step, run: LoadedRun, successors: Sequence[Plan] | None = None) -> bool:
    """Set aside a step whose input has changed. False if replacing it would send again.

    For a fan-out, `successors` are the plans of the one that takes its place.
    """
    run.require_lock()
    ancestry.lock_with_descendants(_runs_of(step))
    can_go = not has_sent(step) if successors is None else can_replace(step, successors)
    if can_go:
        set_aside(run, step)
    return can_go


def can_replace(fan_out: Step, plans: Sequence[Plan]) -> bool:
    """Whether a fan-out can be replaced by one with these plans without sending anything again.

    Each child that has sent must have completed and be asked for again, so that it is taken over.
    """
    if not has_sent(fan_out):
        return True
    others = set(_runs_of(fan_out)) - set(to_take_over(fan_out, plans))
    return not _has_a_send(_calls_of(list(others)), fan_out)


def to_take_over(fan_out: Step, plans: Sequence[Plan]) -> list[UUID | None]:
    """For each plan, a completed child of the fan-out that did the same work."""
    done: defaultdict[str, list[UUID]] = defaultdict(list)
    completed = Run.objects.children_of(fan_out).filter(state=RunState.COMPLETED)
    for work, pk in completed.order_by("-place").values_list("input_hash", "pk"):
        done[work].append(pk)
    wanted = (plan.input_hash for plan in plans)
    alike = (done[work] or done[without_notes(work)] for work in wanted)
    return [same.pop() if same else None for same in alike]


def reuse(step: Step, run: LoadedRun) -> None:
    """Mark the step as passed by this revision, which releases the approvals held for it."""
    run.require_lock()
    run.save_step(step)
    holds.update(run)
    holds.update_families(_runs_of(step))


def set_aside(run: LoadedRun, step: Step) -> None:
    """Mark the step as superseded, and withdraw its text, its runs and its unsent operation."""
    run.row.steps.filter(position=step.position).update(state=StepState.SUPERSEDED)
    if step.state == StepState.COMPLETED:
        feed.end_text(run.id, step.position, "")
    endings.disown(_runs_of(step), run.id)
    if step.operation_id == step.own_operation_id:
        operation = run.operation(step.own_operation_id)
        if operation.row.state == OperationState.PENDING:
            ledger.void_approval(run, operation, withdrawals.REVISED)
            ledger.settle(run, operation, give_up=True)


# What a step has sent


def has_sent(step: Step) -> bool:
    """Whether the step, or a run that it made, has sent or may have."""
    return _has_a_send(_calls(step), step)


def may_have_called(step: Step) -> bool:
    """Whether the runs that the step made have attempted a call, or still might."""
    return _made_by(step).unfinished().exists() or any(one.attempt_count for one in _calls(step))


def _has_a_send(calls: Iterator[Operation], step: Step) -> bool:
    """Whether any of these calls is a send that may have had an effect.

    A lookup's `Absent()` clears only the step's own send, because its replacement asks the lookup
    again. The runs that replace the step's runs know nothing of those runs' calls, so they could
    not ask.
    """
    return any(
        one.verdict != Verdict.NO_EFFECT
        or (one.id != step.operation_id and is_absent_by_lookup(one.observations.all()))
        for one in calls
        if one.kind == Kind.SEND
    )


def _calls(step: Step) -> Iterator[Operation]:
    """The step's own operation, or those of the runs that it made."""
    if step.operation_id:
        operation = Operation.objects.get(pk=step.operation_id)
        if operation.run_id == step.run_id or step.state == StepState.COMPLETED:
            # An unfinished step with another run's operation has only waited for it.
            yield operation
    yield from _calls_of(_runs_of(step))


def _calls_of(run_ids: list[UUID]) -> Iterator[Operation]:
    for ids in db.chunks(list(Run.objects.family(run_ids, with_started=True))):
        yield from Operation.objects.filter(run__in=ids, attempt_count__gt=0)


def _made_by(step: Step) -> RunQuerySet:
    """Its children, or the runs that it started."""
    if step.kind == Kind.CHILDREN:
        return Run.objects.children_of(step)
    return Run.objects.started_by_step(step)


def _runs_of(step: Step) -> list[UUID]:
    return list(_made_by(step).values_list("pk", flat=True))
