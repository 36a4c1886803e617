"""What a worker does with a wake-up: claim a run, walk its plan, and look for the next."""

import logging
import time
from collections.abc import Callable
from uuid import UUID

from django.db import connections
from kombu.utils.compat import detect_environment

from durable_agent import codec, conf, tenants
from durable_agent.engine import (
    aftermath,
    chains,
    headers,
    heartbeat,
    steering,
    sweeper,
    tracing,
    wakeups,
)
from durable_agent.engine.call import StepFailed, Suspend
from durable_agent.engine.patience import patiently
from durable_agent.engine.process import this_worker
from durable_agent.engine.replay import Replay
from durable_agent.errors import LeaseLost, Unreadable
from durable_agent.rules import holds
from durable_agent.rules.plan import Plan, Route
from durable_agent.rules.states import RECHECK_SECONDS, Hold, Reason, RunState
from durable_agent.store import endings, leases, revisions, sharing
from durable_agent.store.leases import Lease
from durable_agent.text import short_name

log = logging.getLogger(__name__)

# How long one message keeps a worker taking queued runs before other messages get their turn.
TURN_SECONDS = 1.0


def on_wake_up(lane: str) -> None:
    """Work on the runs that are queued in this lane, the most urgent first."""
    if this_worker.is_stopping:
        return  # This may be the very run that it just handed back. A sweeper repeats the message.
    started = time.monotonic()
    # Celery's global time limit counts from the message, so each step must start near its top.
    limit = this_worker.time_limit()
    fresh_for = min(TURN_SECONDS, limit / 20) if limit else None

    def should_yield() -> bool:
        stale = fresh_for is not None and time.monotonic() - started > fresh_for
        return stale or this_worker.is_stopping

    sharing.reclaim_from_earlier_tasks()
    try:
        if (lease := patiently(lambda: leases.claim(lane=lane, peek=True))) is None:
            return
        route, first = Route.loads(lease.route_json), lease
        # A backlog has fewer wake-ups than runs, so each is passed on, at once if need be.
        if first.has_followers and not route.one_step_only:
            wakeups.wake(lease.run_id, route)
        while lease:
            drive(lease, should_yield)
            if route.one_step_only:
                break
            if should_yield() or time.monotonic() - started > TURN_SECONDS:
                if not first.has_followers:
                    wakeups.wake(lease.run_id, Route.loads(lease.route_json))
                break
            lease = patiently(lambda: leases.claim(lane=lane))
    finally:
        _tidy_connections()


def on_report(run_id: UUID) -> None:
    sharing.reclaim_from_earlier_tasks()
    with sharing.held():
        aftermath.tell(run_id)


def run_here(run_id: UUID) -> None:
    """Work on one run in this process, up to its end or its first wait."""
    if lease := patiently(lambda: leases.claim(run_id=run_id)):
        drive(lease, None)


def drive(lease: Lease, should_yield: Callable[[], bool] | None) -> None:
    """If anything else is raised, the lease runs out and counts as a crash."""
    try:
        with (
            sharing.held(),
            heartbeat.keeping_alive(lease),
            tracing.span("run", under=lease.trace, run_id=lease.run_id, crashes=lease.crashes),
        ):
            _advance(replay := Replay(lease, should_yield))
    except LeaseLost:
        log.info("Run %s is no longer this worker's.", lease.run_id)
        return
    if replay.has_business_key:
        patiently(sweeper.wake_sharers)  # Sooner than the next sweep would.


def _advance(replay: Replay) -> None:
    try:
        plan = Plan.loads(replay.lease.plan_json)
    except Unreadable as error:
        _release(replay, Suspend(holds.unreadable(str(error))))
    else:
        headers.call_within(headers.of(plan), replay.lease.run_id, lambda: _walk(replay, plan))


def _walk(replay: Replay, plan: Plan) -> None:
    lease = replay.lease
    try:
        if problem := tenants.why_not_entered(headers.of(plan)):
            raise Suspend(Hold(Reason.HELD, problem, RECHECK_SECONDS))
        if (result_id := plan.links[-1].id) in this_worker.revoked:
            patiently(lambda: steering.revoke([result_id]))
            return
        result = chains.walk(plan, replay)
        result_json = "" if lease.is_completed else codec.dumps(result, run=lease.run_id)
    except Unreadable as error:
        _release(replay, Suspend(holds.unreadable(str(error))))
    except Suspend as stop:
        _release(replay, stop)
    except StepFailed as failed:
        _fail(lease, plan, failed)
    else:
        _complete(replay, plan, result_json)


def _complete(replay: Replay, plan: Plan, result_json: str) -> None:
    lease, in_ledger = replay.lease, replay.journal.has_operations
    report = aftermath.is_needed(plan, lease, failed=False)
    if not lease.is_completed:
        patiently(
            lambda: endings.complete(lease, result_json, report=report, has_operations=in_ledger)
        )
    tracing.note(state=RunState.COMPLETED)
    if report and not patiently(lambda: endings.leave_to_siblings(lease)):
        aftermath.tell(lease.run_id)


def _release(replay: Replay, stop: Suspend) -> None:
    if replay.lease.revision and stop.hold:
        patiently(lambda: revisions.void_unreached(replay.lease))
    run = patiently(lambda: leases.release(replay.lease, stop.hold, stop.destination))
    level = logging.WARNING if run.state == RunState.BLOCKED else logging.INFO
    log.log(level, "Run %s is %s %s", run.id, run.state, run.reason)
    tracing.note(state=run.state, reason=run.reason)
    wakeups.announce(run, here=not replay.should_yield)


def _fail(lease: Lease, plan: Plan, failed: StepFailed) -> None:
    failure, step = failed.failure, failed.step
    detail = f"{short_name(step)} raised {failure}"
    report = aftermath.is_needed(plan, lease, failed=True)
    patiently(lambda: endings.fail(lease, failure, detail, step=step, report=report))
    # The message may hold personal data, so it stays in the database.
    log.warning("Run %s %s: %s raised %s.", lease.run_id, failure.ends, step, failure.name)
    is_error = failure.ends == RunState.FAILED
    tracing.note(state=failure.ends, error=failure.name if is_error else None)
    if report:
        aftermath.tell(lease.run_id)


def _tidy_connections() -> None:
    """Ours stays open for the next message, unless that will come in a new greenlet."""
    ours = conf.DATABASE() if detect_environment() == "default" else None
    for connection in connections.all(initialized_only=True):
        if connection.alias != ours and not connection.in_atomic_block:
            connection.close_if_unusable_or_obsolete()
