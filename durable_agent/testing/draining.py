"""Doing what workers and the sweeper would do, until nothing can move."""

from collections.abc import Callable

import pytest

from durable_agent import db
from durable_agent.models import Run
from durable_agent.rules.states import PARKED, Reason, RunState
from durable_agent.runs import reporting, runner
from durable_agent.store import claims
from durable_agent.store.leases import Lease
from durable_agent.sweeper import sweeps
from durable_agent.testing import clock

# The test may have changed what these runs wait for, such as a setting, and that wakes no run.
_GATES = (Reason.SENDING_CLOSED, Reason.HELD, Reason.UNKNOWN_TASK)


class StepLimit:
    """Turns work that never ends into a failure."""

    def __init__(self, steps: int) -> None:
        self.steps, self.used = steps, 0

    def count(self, on: str) -> None:
        self.used += 1
        if self.used > self.steps:
            pytest.fail(
                f"There is still work after {self.steps:,} steps, the last at {on}, so it seems "
                "to loop for ever. Give the loop an end, or raise durable.max_steps."
            )


def drive(lease: Lease) -> None:
    runner.drive(lease, lambda: False)


def work_off_queue(limit: StepLimit, drive: Callable[[Lease], None] = drive) -> None:
    """The workers' part: every queued run, and the reports of those that have ended."""
    while lease := claims.claim():
        before = limit.used
        drive(lease)
        if limit.used == before:
            limit.count(f"the run {lease.run_id}")
    unreported = Run.objects.exclude(finished_at=None).exclude(due_at=None)
    for run_id in unreported.values_list("pk", flat=True):
        reporting.report_later(run_id)


def look_at_gates() -> None:
    """Make the runs that are held at a gate due, so that they check it again."""
    Run.objects.filter(state__in=PARKED, reason__in=_GATES).update(due_at=db.after(-1))


def sweep() -> bool:
    """Do the sweeper's part. Returns True if that leaves work for a worker."""
    clock.buckets_in_demand().update(due_at=db.after(-1))  # A holder may just have died.
    counts = sweeps.sweep()
    has_ended_some = bool(counts["overdue_runs"])
    is_queued = Run.objects.filter(state=RunState.QUEUED).exists()
    return is_queued or has_ended_some or sweeps.has_more(counts)
