"""What a worker does with a wake-up: claim a run, walk its plan, and look for the next."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from uuid import UUID

from django.db import connections as djangos_connections

from durable_agent import codec, hooks, tenants
from durable_agent.celery import headers, time_limits, wakeups
from durable_agent.celery.worker import this_worker
from durable_agent.errors import LeaseLost, Unreadable
from durable_agent.models import Run
from durable_agent.rules import causes
from durable_agent.rules.plan import Route
from durable_agent.rules.states import Reason, RunState
from durable_agent.runs import chains, endings, logs, reporting
from durable_agent.runs.replay import Replay
from durable_agent.sends import holds
from durable_agent.steps import tracing
from durable_agent.steps.call import StepFailed, Suspend
from durable_agent.store import activity, claims, connections, heartbeat, leaks, transitions
from durable_agent.store.leases import Lease, StartOver
from durable_agent.store.loaded import LoadedRun

log = logging.getLogger(__name__)

# How long one message keeps a worker taking queued runs before other messages get their turn.
TURN_SECONDS = 1.0

_is_in_a_pass: ContextVar[bool] = ContextVar("durable_agent.is_in_a_pass", default=False)


def on_wake_up(lane: str) -> None:
    """Work on the runs that are queued in this lane, the most urgent first."""
    if this_worker.is_stopping:
        # It may be for the run that this worker just handed back. A sweeper repeats the wake-up.
        return
    started = time.monotonic()
    with leaks.as_a_task(on_waiting=time_limits.restart):
        if (lease := claims.claim(lane=lane)) is None:
            return
        is_shared = wakeups.are_shared(route := Route.loads(lease.route_json))
        # A backlog has fewer wake-ups than runs. So if more are queued, send another wake-up now,
        # for another worker to join in.
        if is_passed_on := lease.has_followers and is_shared:
            wakeups.pass_on(lease.run_id, route)
        while lease:
            _work_on(done := lease, _should_yield)
            is_over = _should_yield() or time.monotonic() - started > TURN_SECONDS
            lease = claims.claim(lane=lane) if is_shared and not is_over else None
            # If the next run is a sibling, the parent cannot go on yet, so the query is spared.
            has_unfinished_sibling = lease and lease.fan_out == done.fan_out
            if not has_unfinished_sibling:
                reporting.wake_parent(done.run.row, done.database)
        if is_over and is_shared and not is_passed_on:
            wakeups.pass_on(done.run_id, Route.loads(done.route_json))


def _should_yield() -> bool:
    return this_worker.is_stopping or time_limits.is_message_used_up()


def on_report(run_id: UUID) -> None:
    with leaks.as_a_task():
        reporting.report_later(run_id, connections.for_worker())


def is_in_a_pass() -> bool:
    return _is_in_a_pass.get()


def run_here(run_id: UUID) -> None:
    """Work on one run in this process, up to its end or its first wait."""
    try:
        if lease := claims.claim(run_id=run_id):
            drive(lease, None)
    finally:  # A web process or a test run should not be left with connections of ours.
        if not (_is_in_a_pass.get() or this_worker.is_attached):
            connections.close_idle()


def drive(lease: Lease, should_yield: Callable[[], bool] | None) -> None:
    """One pass over a claimed run. If it raises, the lease runs out and that counts as a crash."""

    def work() -> None:
        _work_on(lease, should_yield)
        reporting.wake_parent(lease.run.row, lease.database)

    hooks.active.around_pass(lease, work)


def _work_on(lease: Lease, should_yield: Callable[[], bool] | None) -> None:
    """Advance the run while a heartbeat renews its lease, and clean up afterwards."""
    lease.callers = leaks.Connections(djangos_connections.all())
    outer = _is_in_a_pass.set(True)
    try:
        with (
            heartbeat.keeping_alive(lease),
            tracing.span("run", under=lease.trace, run_id=lease.run_id, crashes=lease.crashes),
        ):
            replay = Replay(lease, should_yield)
            try:
                _within_its_headers(replay)
            except StartOver:
                _suspend(replay, Suspend(None))
            except (Exception, SystemExit, KeyboardInterrupt):
                with suppress(StartOver):
                    lease.flush()  # What is not committed yet may include the outcome of a call.
                raise
        if replay.has_business_key:  # Wake the runs that wait for its key, ahead of the next sweep.
            wakeups.announce_each(lease.read(transitions.wake_awaiting))
    except LeaseLost:
        log.info("Run %s is no longer this worker's.", lease.run_id)
        if lease.has_left_evidence:
            wakeups.announce(lease.run.row)
    finally:
        _is_in_a_pass.reset(outer)
        lease.callers.roll_back_leaks()
        lease.close()


def _within_its_headers(replay: Replay) -> None:
    """Advance the run in the context that its headers describe, such as its tenant's schema."""
    lease = replay.lease
    try:
        given = headers.of(lease.plan)
    except Unreadable as error:
        _suspend(replay, Suspend(causes.UNREADABLE(finding=str(error))))
    else:
        headers.call_within(given, lease.run_id, partial(_advance, replay))


def _advance(replay: Replay) -> None:
    """Walk the plan, and commit what came of it: a wait, a failure or the run's result."""
    lease, plan = replay.lease, replay.lease.plan
    try:
        if problem := tenants.why_not_entered(headers.of(plan)):
            raise Suspend(causes.NO_TENANT(finding=problem))
        if plan.nodes[-1].id in this_worker.revoked:
            _end(replay, _revoke)
            return
        result_json = codec.dumps(chains.walk(plan, replay), run=lease.run_id)
    except Unreadable as error:
        _suspend(replay, Suspend(causes.UNREADABLE(finding=str(error))))
    except Suspend as suspend:
        _suspend(replay, suspend)
    except StepFailed as failed:
        _fail(replay, failed)
    else:
        report = reporting.is_needed(lease, failed=False)
        _end(replay, partial(endings.complete, result_json=result_json, report=report))


def _revoke(run: LoadedRun) -> None:
    run.require_lock()
    endings.cancel(run, causes.REVOKED())
    activity.record("cancel", None, run.id)


def release(lease: Lease, suspend: Suspend) -> Run:
    """Give the run back: parked, or to the queue if somebody has changed it since the claim.

    That change may be the very thing that it was about to wait for, such as an approval.
    """
    stop = suspend.stop
    route = transitions.route_columns(*suspend.destination) if suspend.destination else {}

    def decide(run: LoadedRun) -> None:
        if stop and lease.revision:  # Version 0.1.0 revised runs without holding their approvals.
            holds.update(run)
        reasons = {stop.reason, *stop.other_reasons} if stop else set()
        is_by_the_clock = reasons <= {Reason.TIMER, Reason.RETRY}
        if stop and (is_by_the_clock or run.row.change_count == lease.change_count):
            transitions.park(run, stop, **route)
        else:
            transitions.queue(run, **route)

    lease.commit(decide)
    return lease.run.row


def _suspend(replay: Replay, suspend: Suspend) -> None:
    """Release the run, log why, and send a wake-up if it is queued again."""
    run = release(replay.lease, suspend)
    if suspend.stop and (run.reason or suspend.stop.reason == Reason.RETRY):
        logs.parked(run, suspend.stop, replay.reached)
    else:
        log.info("Run %s of %s is queued again.", run.id, run.task)
    tracing.note(state=run.state, reason=run.reason)
    wakeups.announce(run, here=not replay.should_yield)


def _fail(replay: Replay, failed: StepFailed) -> None:
    lease, failure = replay.lease, failed.failure
    report = reporting.is_needed(lease, failed=True)
    logs.ended(lease.run.row, failed.step, replay.reached, failure)
    error = failure.name if failure.ends == RunState.FAILED else None
    _end(replay, partial(endings.fail, failed=failed, report=report), error)


def _end(replay: Replay, decide: Callable[[LoadedRun], None], error: str | None = None) -> None:
    lease = replay.lease
    lease.commit(decide)
    run = lease.run.row
    tracing.note(state=run.state, error=error)
    if run.needs_report:
        lease.callers.roll_back_leaks()
        run.plan_json = lease.plan_json  # A run that was loaded again lacks it.
        reporting.report(run, lease.database)
