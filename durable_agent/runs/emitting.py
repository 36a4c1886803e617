"""`emit()`: an event of the project's own, in its run's feed.

It is no step, so a deploy may add or remove one under a run in flight, and async code does not
await it. A workflow's events are counted by name instead, and a replay skips as many as it has.
"""

import sys
from contextlib import nullcontext
from functools import partial
from typing import Any

from durable_agent import codec
from durable_agent.celery import event_loops
from durable_agent.errors import InvalidValue, Unsupported
from durable_agent.evidence.hashes import sha256
from durable_agent.runs import side_effects, workflow_calls
from durable_agent.runs.workflows import Flow
from durable_agent.steps import context
from durable_agent.steps.call import Suspend
from durable_agent.store import connections, feed
from durable_agent.store.leases import Lease

MAX_DATA_BYTES = 64_000
MAX_NAMES = 200  # In one workflow, since each has a count.


def emit(name: str, data: Any) -> None:
    step = context.active()
    if step is None or not step.is_body:
        raise Unsupported(
            "emit() was called outside a run, or in an option. Call it in a workflow or in the "
            "body of a durable task. To reach a run from outside, use notify()."
        )
    workflow_calls.check_name(name, "An event")
    data_json = json_for_feed(name, codec.encode(data, _data_of(name)))
    if step.flow:
        _from_a_workflow(step.flow, step.step, name, data_json)
    else:
        event_loops.blocking(partial(_from_a_step, step.lease, name, data_json))


def json_for_feed(name: str, tree: codec.Tree) -> str:
    data_json = codec.dumps(tree, what := _data_of(name))
    if (size := len(data_json.encode())) > MAX_DATA_BYTES:
        raise InvalidValue(
            f"{what} has {size:,} bytes, and the limit is {MAX_DATA_BYTES:,}. "
            "Emit an id or a link in its place."
        )
    return data_json


def _data_of(name: str) -> str:
    return f"The data of the event {name!r}"


def _from_a_step(lease: Lease, name: str, data_json: str) -> None:
    """Add the event at once. If the body has a transaction open, the event is part of that."""
    add = partial(feed.add_event, lease.run_id, name, data_json)
    connections.for_worker().run(partial(feed.if_held, lease.run_id, lease.token, add))


def _from_a_workflow(flow: Flow, workflow: str, name: str, data_json: str) -> None:
    """Add the event, unless an earlier pass has or this pass is not a real one."""
    flow.refuse_transactions("emit()")
    error, lease = sys.exception(), flow.replay.lease
    # A `finally` block also runs when a wait unwinds the function. Its events are not due yet.
    is_due = not (flow.calls.is_halted or isinstance(error, Suspend))
    if not is_due or flow.order.is_trial or not flow.replay.is_real:
        return
    flow.event_names.add(name)
    if len(flow.event_names) > MAX_NAMES:
        raise InvalidValue(
            f"This workflow emits events of more than {MAX_NAMES} names. "
            "Put what varies in the event's data."
        )
    # Events about a step's failure are counted apart, since a resume may replay the run without it.
    failed = flow.failure_behind(error)
    key = sha256(f"{workflow}/{name}" + (f"\n{failed.step}" if failed else ""))[:16]

    def write() -> None:
        is_shared = lease.database is connections.CALLERS
        with flow.turns.workers_turn() if is_shared else nullcontext(), flow.emitting:
            flow.emitted[key] += 1
            _add_once(lease, key, flow.emitted[key], name, data_json)

    with side_effects.watched_by(None):
        if event_loops.is_running():  # Django refuses queries here.
            flow.calls.write_beside_the_loop(write)
        else:
            write()


def _add_once(lease: Lease, key: str, number: int, name: str, data_json: str) -> None:
    """Add the `number`th event with this key if it is new, or a revision has changed its data.

    The lease's cached counts are asked first, so a replay of old events takes no lock. Under the
    lock, the feed itself is asked again.
    """
    run_id, revision, own_key = lease.run_id, lease.revision, f"{key} {number}"

    def has_changed(before: dict[str, str | None]) -> bool:
        return before.get(own_key, data_json) != data_json

    def add() -> None:
        is_new = feed.is_new(run_id, key, number)
        if is_new or has_changed(feed.events_from_before(run_id, revision, key=own_key)):
            feed.add_event(run_id, name, data_json, own_key, revision)

    if number > lease.feed_counts.get(key, 0) or has_changed(lease.unrevised_events):
        lease.database.run(partial(feed.if_held, run_id, lease.token, add))
