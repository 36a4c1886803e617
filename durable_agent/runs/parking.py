"""Merging the waits of a workflow's branches into the one wait that its run is parked for."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta

from durable_agent.rules.causes import Stop
from durable_agent.rules.states import RECHECK_SECONDS, Reason
from durable_agent.rules.waiting import together
from durable_agent.runs.logs import Reached
from durable_agent.runs.replay import WAITS_ANYWHERE, Replay, StepRequest
from durable_agent.steps.call import Suspend


@dataclass
class Wait:
    """A step that could not end in this pass, and the `Suspend` that it raised."""

    suspend: Suspend
    request: StepRequest
    reached: Reached | None
    since: float = field(default_factory=time.monotonic)

    @property
    def stop(self) -> Stop | None:
        """Its cause, with only the seconds that are left. Other branches may have run long."""
        stop = self.suspend.stop
        if stop is None or not stop.seconds:
            return stop
        return stop.for_seconds(max(stop.seconds - (time.monotonic() - self.since), 0))


def for_all(waits: Sequence[Wait], replay: Replay) -> Suspend:
    """One `Suspend` that covers all these waits.

    If a step belongs on another queue, the run goes there. Otherwise it is parked under the most
    important cause, and wakes when any of the waits may be over.
    """
    if len(waits) == 1:
        replay.reached = waits[0].reached
        return Suspend(waits[0].stop, waits[0].suspend.destination)
    stops = [(stop, wait) for wait in waits if (stop := wait.stop)]
    for stop, wait in stops:
        if stop.reason == Reason.RETRY and stop.seconds:
            _keep_retry_time(wait, stop.seconds, replay)
    moves = [wait for wait in waits if wait.suspend.destination]
    destination = _next_in_the_round(moves, replay).suspend.destination if moves else None
    if destination and not _would_come_straight_back(stops, replay):
        return Suspend(None, destination)
    shown = together([stop for stop, _ in stops])
    replay.reached = next(wait.reached for stop, wait in stops if stop.params is shown.params)
    if destination:
        shown = shown.for_seconds(min(shown.seconds or RECHECK_SECONDS, RECHECK_SECONDS))
    return Suspend(shown, destination)


def _keep_retry_time(wait: Wait, seconds: float, replay: Replay) -> None:
    """Store when the retry is due, so that it is not made early if the run wakes for another."""
    if wait.reached and (step := wait.reached.row) and not step.wake_at:
        step.wake_at = replay.lease.run.now + timedelta(seconds=seconds)
        replay.journal.save(step)


def _next_in_the_round(moves: Sequence[Wait], replay: Replay) -> Wait:
    """The step to hand the run over for. They take turns by name, so that none is starved."""
    in_order = sorted(moves, key=lambda wait: replay.destination_of(wait.request))
    later = (w for w in in_order if replay.destination_of(w.request) > replay.lease.routed_step)
    return next(later, in_order[0])


def _would_come_straight_back(stops: Sequence[tuple[Stop, Wait]], replay: Replay) -> bool:
    """Whether the run was handed to this queue for a step that must still wait.

    Only this queue's workers can tell when that wait is over. If the run left at once, the other
    queue would hand it straight back, in a busy loop.
    """
    return any(
        replay.destination_of(wait.request) == replay.lease.routed_step
        and stop.reason not in WAITS_ANYWHERE
        for stop, wait in stops
    )
