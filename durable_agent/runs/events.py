"""Delivering an event to a run. One that comes before its `wait_for` is kept, in order."""

from contextlib import suppress
from functools import partial
from typing import Any
from uuid import UUID

from durable_agent import access, codec, db, tenants
from durable_agent.celery import wakeups
from durable_agent.codec import storage
from durable_agent.errors import Conflict, InvalidValue
from durable_agent.evidence.hashes import salted, sha256
from durable_agent.models import Event, Run, key_holders, visibility
from durable_agent.rules import permissions
from durable_agent.rules.people import Person
from durable_agent.rules.states import AT_THE_GATE, HEARS_EVENTS, Reason
from durable_agent.runs import drafts, emitting, workflow_calls
from durable_agent.steps import context
from durable_agent.store import activity, feed, transitions
from durable_agent.store.loaded import locked, locked_together
from durable_agent.tenants import Tenant
from durable_agent.text import storable


def notify(
    run_or_key: Run | UUID | str, name: str, data: Any, user: Any, key: str | None, emit: bool
) -> Any:
    """In a workflow's own function it is a step, so that a replay does not deliver it again."""
    workflow_calls.check_name(name, "An event")
    if key is not None and not (isinstance(key, str) and key):
        raise InvalidValue(f"An event's key is {key!r:.60}. Give text that is not empty, or None.")
    tree = codec.encode(data, "The event's data")
    codec.check_size(tree, "The event's data")
    feed_json = emitting.json_for_feed(name, tree) if emit else None
    deliver = partial(_deliver, run_or_key, name, tree, user, key, feed_json)
    if context.flow():
        target = run_or_key.pk if isinstance(run_or_key, Run) else run_or_key
        return workflow_calls.notify(name, [str(target), tree], deliver)
    return deliver()


def _deliver(
    run_or_key: Run | UUID | str,
    name: str,
    tree: codec.Tree,
    user: Any,
    key: str | None,
    feed_json: str | None,
) -> bool:
    by = access.require(user, permissions.NOTIFY)
    run_id, sender = _find(run_or_key, user), None
    if (step := context.active()) or key:
        event = f"event:{run_id}:{name}:{sha256(codec.bare_text(tree))}"
        sender = step.next_start_key(event) if step and not key else f"{event}:{key}"
    woken = _store(run_id, name, codec.dumps(tree, run=run_id), sender, by, feed_json)
    wakeups.announce_each(woken or [])
    return woken is not None


def _store(
    run_id: UUID,
    name: str,
    data_json: str,
    sender: str | None,
    by: Person | None,
    feed_json: str | None,
) -> list[Run] | None:
    """Store the event. Returns the runs to wake, or None if the run has ended.

    An event from a `sender` that has delivered before is dropped, so a retried step does not double
    it.
    """
    with locked(run_id) as run:
        if run.row.erased_at:
            if data_json.startswith(storage.PREFIX):
                db.on_commit(partial(storage.delete, run.id))
            return None
        sender_hash = salted(run.row.salt, sender) if sender else None
        if sender and Event.objects.filter(sender_hash=sender_hash).exists():
            return []
        if run.row.has_ended:
            return None
        event = Event(
            run_id=run.id,
            name=storable(name),
            name_hash=sha256(name),
            data_json=data_json,
            sender_hash=sender_hash,
            created_at=run.now,
        )
        run.add(event)
        if feed_json is not None:
            feed.add_event(run.id, name, feed_json)
        activity.record("notify", by, run.id, name)
        woken = [run.row]
        if run.row.waits_for(Reason.CHILDREN):
            woken += _wake_descendants_at_the_gate(run.id)
        if run.row.waits_for(*HEARS_EVENTS):
            transitions.wake(run)
    return woken


def _wake_descendants_at_the_gate(run_id: UUID) -> list[Run]:
    """Wake the descendants whose sends wait, since the event may change a `precondition`."""
    woken = []
    for ids in db.chunks(list(Run.objects.family([run_id]))[1:]):
        with locked_together(
            Run.objects.locked().filter(pk__in=ids, reason__in=AT_THE_GATE)
        ) as runs:
            for run in runs:
                transitions.wake(run)
                woken.append(run.row)
    return woken


def _find(run_or_key: Run | UUID | str, user: Any) -> UUID:
    if isinstance(run_or_key, Run):
        access.require_visible(user, run_or_key)
        return run_or_key.pk
    visible, step = visibility.runs(user), context.active()
    with suppress(ValueError):
        if visible.filter(pk=(run_id := UUID(str(run_or_key)))).exists():
            return run_id
    labels = {**(drafts.heritage(step.run_id).labels if step else {}), **tenants.labels_here()}
    if (run := key_holders.find_by_key(visible, str(run_or_key), Tenant.of(labels))) is None:
        raise Conflict(
            f"No run has the key or id {str(run_or_key)!r}. Start it before you notify it."
        )
    return run.pk
