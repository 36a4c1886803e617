"""Tests wait for conditions. The limit is only there so that a failure ends."""

import time
from contextlib import contextmanager, suppress
from pathlib import Path

from durable_agent import start
from durable_agent.models import Run

PATIENCE = 60


def eventually(look, what):
    """The first true value that `look` gives."""
    give_up_at = time.monotonic() + PATIENCE
    while not (found := look()):
        assert time.monotonic() < give_up_at, f"Waited in vain for {what}."
        time.sleep(0.05)
    return found


def reaches(run, state, reason=""):
    """The run, read afresh once it is in this state."""

    def look():
        now = Run.objects.get(pk=run.pk)
        arrived = (now.state, now.reason) == (state, reason)
        assert arrived or not now.has_ended, f"The run is {now.state}, not {state}. {now.detail}"
        return arrived and now

    return eventually(look, f"{run} to be {state} {reason}".strip())


def run_behind(result):
    """The run that answers to this `AsyncResult`, once there is one."""
    return eventually(Run.objects.filter(result_id=result.id).first, f"a run for {result.id}")


def start_in_time(signature):
    with in_time():
        return start(signature)


@contextmanager
def in_time():
    """The one promise about speed: whatever state the broker is in, a start takes under 2 s.

    The time for which a busy machine had no core for this process does not count.
    """
    before, began = _waits_for_a_core(), time.monotonic()
    yield
    took, after = time.monotonic() - began, _waits_for_a_core()
    lost = max((after[thread] - before.get(thread, 0) for thread in after), default=0)
    assert took - lost < 2


def _waits_for_a_core():
    """Each thread's seconds so far. Only Linux tells."""
    waits = {}
    for path in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # The thread has just ended.
            waits[path.name] = int((path / "schedstat").read_text().split()[1]) / 1e9
    return waits
