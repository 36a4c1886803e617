"""Signals to all of a worker's processes, as systemd and Ctrl-C send them, and Celery's own."""

import os
import signal

import pytest

from durable_agent import start
from durable_agent.models import Run
from tests.workers import signal_tasks
from tests.workers.harness.stacks import USUAL, runs_on
from tests.workers.harness.waiting import eventually, reaches
from tests.workers.tasks import add_one, plain, polish, send

pytestmark = [pytest.mark.slow, runs_on(USUAL)]

INCLUDE = f"--include={signal_tasks.__name__}"


def signal_all(worker, number):
    os.killpg(worker.leader.pid, number)  # The harness made this group for this worker.


def in_flight(provider, name, begin):
    """What `begin` returns, and the hold on the call that it leads to."""
    hold, begun = provider.hold(name), begin()
    hold.reached()
    return begun, hold


def has_ended(worker, pid):
    return eventually(lambda: pid not in worker.pool(), f"the process {pid} to end")


@pytest.mark.parametrize(
    ("options", "number"),
    [
        (["--pool=prefork", "--max-tasks-per-child=1"], signal.SIGINT),
        (["--pool=threads"], signal.SIGTERM),
        (["--pool=gevent"], signal.SIGTERM),
        (["--pool=solo"], signal.SIGTERM),
    ],
    ids=["prefork-ctrl-c", "threads", "gevent", "solo"],
)
def test_a_call_in_flight_is_stored_and_the_worker_exits(site, provider, options, number):
    worker = site.worker(INCLUDE, *options)
    run, hold = in_flight(provider, "send", lambda: start(signal_tasks.send_async.s("Hello")))
    [sweeper] = eventually(worker.sweepers, "the sweeper")

    signal_all(worker, number)
    worker.logs("Warm shutdown")
    assert sweeper in worker.sweepers()
    hold.release()

    worker.exit_status()
    assert (Run.objects.get(pk=run.pk).result, provider.counts()) == (1, {"send": 1})
    assert eventually(lambda: not worker.members(), "all its processes to end")


def test_sigterm_to_a_prefork_worker_ends_only_its_plain_tasks(site, provider):
    worker = site.worker(INCLUDE, "--concurrency=4", "--max-tasks-per-child=1")
    chain, first = in_flight(provider, "send", lambda: start(send.s("Hello") | polish.s()))
    single, second = in_flight(provider, "send", lambda: start(signal_tasks.send_async.s("Hi")))
    _, plain_call = in_flight(provider, "plain", lambda: plain.delay(1))
    [sweeper] = worker.sweepers()

    signal_all(worker, signal.SIGTERM)
    worker.logs("Warm shutdown")
    signal_all(worker, signal.SIGTERM)

    has_ended(worker, plain_call.call.pid)
    lease = Run.objects.filter(pk=chain.pk).values_list("lease_until", flat=True)
    until = lease.get()
    eventually(lambda: lease.get() > until, "the heartbeat to renew the lease")
    reaches(start(add_one.s(1).set(countdown=0.01)), "queued")  # The sweeper ends that wait.
    assert worker.sweepers() == [sweeper]
    first.release()
    second.release()

    assert worker.exit_status() == 0
    assert Run.objects.get(pk=single.pk).result == 2
    assert reaches(chain, "queued").steps.get().result == "message-1"
    assert provider.counts() == {"send": 2, "plain": 1}
    assert eventually(lambda: not worker.members(), "all its processes to end")


def test_celery_can_still_end_a_step_and_a_signal_to_one_child_ends_it_later(site, provider):
    worker = site.worker("--concurrency=4")  # Celery takes seconds to free a dead child's place.

    run, hold = in_flight(provider, "send", lambda: start(send.s("signalled")))
    os.kill(hold.call.pid, signal.SIGTERM)
    hold.release()
    assert reaches(run, "completed").result == "message-1"
    has_ended(worker, hold.call.pid)

    run, hold = in_flight(provider, "send", lambda: start(send.s("revoked")))
    [active] = site.app.control.inspect(limit=1, timeout=30).active().values()
    # The message of the child that has just ended may still be listed.
    [message] = [one["id"] for one in active if one["worker_pid"] == hold.call.pid]
    site.app.control.revoke(message, terminate=True)
    has_ended(worker, hold.call.pid)

    run, hold = in_flight(provider, "send", lambda: start(send.s("late").set(time_limit=1)))
    has_ended(worker, hold.call.pid)

    run, hold = in_flight(provider, "send", lambda: start(send.s("cold")))
    signal_all(worker, signal.SIGINT)
    worker.logs("Warm shutdown")
    signal_all(worker, signal.SIGINT)
    has_ended(worker, hold.call.pid)
    worker.exit_status()
    assert provider.values("send") == ["signalled", "revoked", "late", "cold"]


def test_no_step_begins_during_a_soft_shutdown(site, provider):
    site.configure(worker_soft_shutdown_timeout=60)
    worker = site.worker()
    run, hold = in_flight(provider, "send", lambda: start(send.s("Hello") | polish.s()))

    worker.leader.send_signal(signal.SIGQUIT)
    worker.logs("Initiating Soft Shutdown")
    hold.release()

    assert reaches(run, "queued").crashes == 0
    assert provider.counts() == {"send": 1}
