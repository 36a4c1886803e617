"""A worker, a sweeper and a clock, in this process and on the real store."""

from contextlib import suppress

import durable_agent
from durable_agent.models import Approval
from durable_agent.sweeper import sweeps
from durable_agent.testing import clock, draining
from tests.support.provider import Crash


def drain():
    """Do all the work that workers could do now. Unlike the kit's, it never sweeps."""
    draining.work_off_queue(draining.StepLimit(10_000), _drive)


def _drive(lease):
    with suppress(Crash):
        draining.drive(lease)


def advance(seconds):
    """Let time pass in one leap; then sweep once and drain."""
    clock.shift(seconds)
    sweeps.sweep()
    drain()


def started(signature, **options):
    """The run of `signature`, once it has gone as far as it can."""
    run = durable_agent.start(signature, **options)
    drain()
    return fresh(run)


def fresh(row):
    return type(row).objects.get(pk=row.pk)


def pending(run):
    return Approval.objects.get(run=run, state="pending")


def approved(run, user, **options):
    """Approve what the run waits for, and return the run once it has gone on."""
    approval = pending(run)
    durable_agent.approve(approval, user=user, digest=approval.digest, **options)
    drain()
    return fresh(run)
