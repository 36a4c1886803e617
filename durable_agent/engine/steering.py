"""An operator's commands, each followed by the wake-ups that it calls for."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import UUID

from django.core.exceptions import PermissionDenied

from durable_agent import codec, registry, tenants
from durable_agent.engine import access, calling, context, results, starting, sweeper, wakeups
from durable_agent.engine.calling import check_name
from durable_agent.engine.decisions import person_of
from durable_agent.engine.patience import patiently
from durable_agent.engine.spec import find_spec
from durable_agent.errors import Conflict, InvalidValue
from durable_agent.evidence.hashes import sha256
from durable_agent.models import Run
from durable_agent.rules import permissions
from durable_agent.rules.budgets import Ceiling
from durable_agent.rules.plan import GROUP, Plan
from durable_agent.rules.policies import DEFAULT_SETTLE
from durable_agent.rules.states import Kind, RunState, StepState
from durable_agent.store import (
    channels,
    children,
    db,
    events,
    key_holders,
    revisions,
    runs,
    spending,
    starts,
    steering,
    visibility,
)
from durable_agent.store.receipts import Person
from durable_agent.store.revisions import Changes
from durable_agent.tenants import Tenant


def cancel(run_id: UUID, detail: str, by: Person | None = None) -> Run:
    run = steering.cancel(run_id, detail, by)
    wakeups.announce(run)
    return run


def revoke(result_ids: Iterable[str]) -> bool:
    """Cancel the runs behind these Celery ids. False if there are none."""
    found = list(Run.objects.filter(result_id__in=result_ids).values_list("pk", flat=True))
    for run_id in found:
        with suppress(Conflict):  # As in Celery, revoking what has ended does nothing.
            cancel(run_id, "Revoked through Celery.")
    return bool(found)


def resume(run_id: UUID, by: Person | None) -> Run:
    """A fan-out that failed goes on by resuming the children that failed it."""
    with db.transaction():
        before = runs.lock(run_id)
        run = steering.resume(run_id, by)
        if before.state == RunState.FAILED:
            results.forget(run)  # Before the commit, so that it cannot erase the next result.
            for step in run.steps.filter(kind=Kind.CHILDREN, state=StepState.PENDING):
                for child in children.of(step).filter(state=RunState.FAILED).only("pk"):
                    resume(child.pk, by)
    wakeups.announce(run)
    return run


def revise(
    run: Run, new_input: list[Any], names: Mapping[str, Sequence[str]], user: Any, note: str
) -> Run:
    """`new_input` holds the new input, if there is one."""
    for what, listed in names.items():
        if isinstance(listed, str):
            raise InvalidValue(f"{what}= is one string. Write [{listed!r}].")
    if names["resend"] and not (user and user.has_perm(permissions.RESOLVE) and note.strip()):
        raise PermissionDenied(
            f"Sending again needs a user with {permissions.RESOLVE}, and a note."
        )
    plan = _with_input(run.plan, *new_input) if new_input else None
    person = person_of(user, note) if user else None
    changes = Changes(plan, names["redo"], names["keep"], names["resend"], person, note)
    with db.transaction():
        return _revise(run.pk, changes)


def _revise(run_id: UUID, changes: Changes) -> Run:
    """A fan-out that ended the run joins again, once the children that ended it have gone on."""
    stopped_at = runs.lock(run_id).failed_step
    run = revisions.revise(run_id, changes)
    results.forget(run)
    wakeups.announce(run)
    for step in run.steps.filter(kind=Kind.CHILDREN, state=StepState.PENDING, name=stopped_at):
        stopped = children.of(step).filter(state__in=[RunState.FAILED, RunState.REJECTED])
        for child_id in stopped.values_list("pk", flat=True):
            _revise(child_id, Changes(None, (), (), (), changes.person, ""))
    return run


def _with_input(plan: Plan, value: Any) -> Plan:
    """The input is the first task's first argument, however it was passed."""
    first, tree = plan.links[0], codec.encode(value, "The new input")
    name = registry.types_of(first.task).name_at(0)
    if first.task == GROUP:
        raise InvalidValue("A run that begins with a group has no one input. Revise its children.")
    if name in first.kwargs:
        first = replace(first, kwargs={**first.kwargs, name: tree})
    else:
        first = replace(first, args=[tree, *first.args[1:]])
    starting.check(plan := Plan([first, *plan.links[1:]]))
    return plan


def notify(run_or_key: Run | UUID | str, name: str, data: Any, user: Any) -> Any:
    check_name(name, "An event")
    tree = codec.encode(data, "The event's data")
    codec.check_size(tree, "The event's data")
    deliver = partial(_deliver, run_or_key, name, tree, user)
    if context.flow():
        target = run_or_key.pk if isinstance(run_or_key, Run) else run_or_key
        return calling.notify(name, [str(target), tree], deliver)
    return deliver()


def _deliver(run_or_key: Run | UUID | str, name: str, tree: codec.Tree, user: Any) -> bool:
    by = access.require(user, permissions.NOTIFY)
    run_id, sender = _find(run_or_key, user), None
    if step := context.active():
        sender = step.next_start_key(f"event:{run_id}:{name}:{sha256(codec.bare_text(tree))}")
    data_json = codec.dumps(tree, run=run_id)
    woken = events.deliver(run_id, name, data_json, sender, by)
    for run in woken or []:
        wakeups.announce(run)
    return woken is not None


def _find(run_or_key: Run | UUID | str, user: Any) -> UUID:
    if isinstance(run_or_key, Run):
        access.require_visible(user, run_or_key)
        return run_or_key.pk
    visible, step = visibility.runs(user), context.active()
    with suppress(ValueError):
        if visible.filter(pk=(run_id := UUID(str(run_or_key)))).exists():
            return run_id
    labels = {**(starts.heritage(step.run_id).labels if step else {}), **tenants.labels_here()}
    if (run := key_holders.find_by_key(visible, str(run_or_key), Tenant.of(labels))) is None:
        raise Conflict(
            f"No run has the key or id {str(run_or_key)!r}. Start it before you notify it."
        )
    return run.pk


def adopt(run_id: UUID, by: Person | None, *, restored: bool) -> Run:
    def settle_of(task: str) -> float:
        return spec.settle if (spec := find_spec(task)) else DEFAULT_SETTLE

    run = steering.adopt(run_id, by, restored=restored, settle_of=settle_of)
    wakeups.announce(run)
    return run


def set_budget(run_id: UUID, ceiling: Ceiling, by: Person | None) -> None:
    spending.set_budget(run_id, ceiling, by)
    db.on_commit(sweeper.wake_sharers)


def pause(channel: str, by: Person | None) -> None:
    patiently(lambda: channels.pause(channel, by))


def unpause(channel: str, by: Person | None) -> None:
    patiently(lambda: channels.unpause(channel, by))
    db.on_commit(sweeper.wake_due)
