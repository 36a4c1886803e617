"""Telling the sweeper that its worker has work, so that the health check can tell busy from stuck.

A worker that leaves queued runs waiting is well if it is working on other runs, or on the project's
plain tasks. Only the worker can see the latter. It says so from a thread, since a solo worker's
timers stop during a task.
"""

import threading

from celery.worker import state

from durable_agent.store import heartbeat
from durable_agent.sweeper import workers
from durable_agent.sweeper.supervisor import Supervisor
from durable_agent.worker.tasks import WakeTask


def report_work(supervisor: Supervisor) -> None:
    """Start a thread that reports this worker's activity until the supervisor stops."""
    threading.Thread(target=_watch, args=[supervisor], name="durable-work", daemon=True).start()


def _watch(supervisor: Supervisor) -> None:
    def is_plain(name: str) -> bool:
        return not isinstance(supervisor.app.tasks.get(name), WakeTask)

    begun = 0
    while not supervisor.stopped.wait(workers.silence() / 6):
        counts = state.total_count.copy()
        before, begun = begun, sum(count for name, count in counts.items() if is_plain(name))
        try:
            is_in_a_task = any(is_plain(request.name) for request in state.active_requests)
        except RuntimeError:  # A task began or ended meanwhile.
            continue
        if heartbeat.has_held_a_run() or is_in_a_task or begun > before:
            supervisor.note_work()
