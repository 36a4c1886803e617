"""The Celery tasks that receive this app's own messages: wake-ups and requests for a report."""

import logging
import re
from typing import Any
from uuid import UUID

from celery import Celery, Task, shared_task
from celery.app.task import Context

from durable_agent.celery import surplus, time_limits
from durable_agent.celery.names import PASS, REPORT, WAKE, wake_task_for
from durable_agent.rules.states import ENDED, RunState
from durable_agent.runs import reporting, runner
from durable_agent.sweeper import notices
from durable_agent.tasks import TaskClassFallback
from durable_agent.worker import garbled, shutdown

log = logging.getLogger(__name__)


class WakeTask(TaskClassFallback, Task):
    """A message that only says where to look. The database says what there is to do.

    So it is acknowledged early and has no result. The sweeper repeats any that is lost.
    """

    Strategy = staticmethod(garbled.rejecting_strategy)
    ignore_result = True
    acks_late = False
    track_started = False
    store_errors_even_if_ignored = False
    rate_limit = 0  # None would mean the project's default.

    @property
    def request(self) -> Context:
        """Marked as eager, or Celery's Django fixup would close the connection around each task."""
        request = super().request
        request.is_eager = True
        return request

    def work_here(self, run_id: UUID, state: str) -> None:
        """In eager mode, do here what a worker and its sweeper would do for this run."""
        if state == RunState.QUEUED:
            runner.run_here(run_id)
        # Only the outermost call sends notices: inside a pass, receivers would seem part of a step.
        if self.app.conf.task_always_eager and not runner.is_in_a_pass():
            notices.tell()
        if state in ENDED:
            reporting.report_later(run_id)


def _wake(self: Task, run_id: Any = None, lane: Any = None, *sent: Any, **_: Any) -> None:
    if not (isinstance(lane, str) and re.fullmatch("[0-9a-f]+", lane)):
        log.warning("Dropped a wake-up that names no lane.")
    elif _parse(run_id) and not _is_surplus(lane, sent):
        with shutdown.put_off(), time_limits.counted_by_step(self):
            runner.on_wake_up(lane)


def _is_surplus(lane: str, sent: tuple[Any, ...]) -> bool:
    match sent:
        case (int(rank), float(sent_at), *_):
            return surplus.is_surplus(lane, rank, sent_at)
    return False


def _report(run_id: Any = None, *_: Any, **__: Any) -> None:
    if parsed := _parse(run_id):
        with shutdown.put_off():
            runner.on_report(parsed)


def _pass(self: Task) -> None:
    """Call the function that `headers.call_within` has put on the request."""
    if callable(work := self.request.get("durable_work")):  # No message can carry a function.
        work()


_OF_A_WAKE_UP = {"base": WakeTask, "bind": True, "Request": time_limits.WakeRequest}

shared_task(name=PASS, base=WakeTask, bind=True)(_pass)
wake = shared_task(name=WAKE, **_OF_A_WAKE_UP)(_wake)
report = shared_task(name=REPORT, base=WakeTask)(_report)


def add_rate_limited_wake_ups(app: Celery) -> None:
    """Give each task that has a `rate_limit` a wake-up task with the same limit."""
    for name, task in list(app.tasks.items()):
        if task.rate_limit and not isinstance(task, WakeTask):
            options = {"rate_limit": task.rate_limit, "shared": False, "lazy": False}
            app.task(name=wake_task_for(name), **_OF_A_WAKE_UP, **options)(_wake)


def _parse(run_id: Any) -> UUID | None:
    try:
        return UUID(str(run_id))
    except ValueError:
        log.warning("Dropped a wake-up that names no run.")
        return None
