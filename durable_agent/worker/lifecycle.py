"""What happens when `celery worker` starts, consumes, hears a revoke and shuts down."""

import gc
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from celery import bootsteps, signals
from kombu.utils.functional import maybe_list

from durable_agent.celery import private
from durable_agent.celery.worker import this_worker
from durable_agent.store import connections
from durable_agent.sweeper.supervisor import Supervisor
from durable_agent.worker import garbled, greenlets, idleness, redis_outages, shutdown, tasks


@signals.worker_init.connect
def _on_worker_init(sender: Any, **_: Any) -> None:
    """Runs in the main process, before it forks its pool."""
    this_worker.attach(sender)
    greenlets.keep_event_loops_apart()
    tasks.add_rate_limited_wake_ups(sender.app)
    sender.app.steps["consumer"].add(garbled.DropUnreadableEnvelopes)
    sender.app.steps["consumer"].add(redis_outages.KeepListening)
    # Imported before the fork, so that the pool and the sweeper share the module.
    sender.app.connection_for_write().get_transport_cls()
    if threading.current_thread() is threading.main_thread():  # Not embedded in another program.
        gc.collect()
        # Without this, the collector's writes would give each child its own copy of every memory
        # page.
        gc.freeze()
    supervisor = Supervisor(sender.app, sender.hostname)
    sender.durable_supervisor = supervisor
    idleness.report_work(supervisor)
    sender.app.steps["consumer"].add(_ReportQueues)
    sender.app.steps["worker"].add(_Disconnect)
    sender.app.steps["worker"].add(shutdown.AnnounceKills)
    signals.worker_shutdown.connect(lambda **_: supervisor.stop(), sender=sender, weak=False)
    private.wrap_revoke_command(partial(_revoking_runs_too, supervisor))


@signals.worker_shutting_down.connect
def _on_shutting_down(**_: Any) -> None:
    this_worker.stop()


class _Disconnect(bootsteps.StartStopStep):
    """Celery's embedded test worker ends without a signal, and must let go of the test database."""

    def include(self, worker: Any) -> bool:
        worker.steps.insert(0, self)  # Steps stop in reverse order, so the pool has finished.
        return True

    def stop(self, worker: Any) -> None:
        worker.durable_supervisor.stop()
        this_worker.is_attached = False
        connections.close_idle()

    terminate = stop


class _ReportQueues(bootsteps.StartStopStep):
    """Tells the sweeper which queues this worker reads, for the health report.

    Celery starts this step once it consumes, and stops it when it loses the broker or shuts down.
    """

    requires = ("celery.worker.consumer.tasks:Tasks",)
    timer: Any = None

    def start(self, consumer: Any) -> None:
        # Repeated, because `add_consumer` can change the queues and sends no signal.
        self.timer = consumer.timer.call_repeatedly(1, self.report, (consumer,))
        self.report(consumer)

    def stop(self, consumer: Any) -> None:
        if self.timer is not None:
            self.timer.cancel()
        self.timer = None
        self.report(consumer)

    shutdown = stop

    def report(self, consumer: Any) -> None:
        # Under gevent the timer is a greenlet, which is false once it has fired.
        is_consuming = self.timer is not None and consumer.task_consumer
        queues = consumer.task_consumer.queues if is_consuming else []
        consumer.controller.durable_supervisor.consume(queue.name for queue in queues)


def _revoking_runs_too(supervisor: Supervisor, revoke: Callable[..., Any]) -> Callable[..., Any]:
    """Celery's own revoke matches only the ids of messages, and a run has none.

    The sweeper cancels the runs that exist. The pool cancels those that a chain of plain tasks,
    or a message still on its way, starts later.
    """

    def revoke_runs_too(state: Any, task_id: Any, *args: Any, **kwargs: Any) -> Any:
        task_ids = [str(one) for one in maybe_list(task_id) or []]
        this_worker.revoked.add(task_ids)
        supervisor.revoke(task_ids)
        return revoke(state, task_id, *args, **kwargs)

    return revoke_runs_too
