"""Messages that tell a worker to look at a run. Any of them may be lost, late or doubled."""

import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID, uuid4

from celery import current_app
from celery.backends.rpc import RPCBackend
from kombu import Producer

from durable_agent import db, hooks, registry
from durable_agent.celery import private, publisher, surplus
from durable_agent.celery.names import REPORT, WAKE, wake_task_for
from durable_agent.models import Run
from durable_agent.rules.plan import Route
from durable_agent.rules.states import RunState


def are_shared(route: Route) -> bool:
    """Whether a few wake-ups serve all the runs of this lane, because workers pass them on.

    Under a `rate_limit` each run has its own. A worker holds such a message until the rate allows
    it, so a few would keep only a few workers busy, and one that is dropped would use up a turn.
    """
    return not route.rate_limited_task


def announce(run: Run, *, here: bool = False) -> None:
    """After the commit, ask for what the run now needs: a worker, or a report of its end.

    In eager mode, or with `here`, no message is sent. The task that would receive it does that work
    in this process.
    """
    if here or current_app.conf.task_always_eager:
        db.on_commit(partial(current_app.tasks[WAKE].work_here, run.id, run.state))
    elif run.state == RunState.QUEUED:
        db.on_commit(partial(publish_wake_up, run.id, Route.loads(run.route_json)))
    elif run.needs_report:
        db.on_commit(partial(_ask_for_report, run.id, Route.loads(run.route_json)))


def announce_each(runs: Sequence[Run], *, here: bool = False) -> int:
    """Announce many runs. For those queued on one route, a few wake-ups serve them all."""
    seen: Counter[tuple[str, str]] = Counter()
    here = here or current_app.conf.task_always_eager
    for run in runs:
        seen[key := (run.state, run.route_json)] += 1
        is_just_queued = run.state == RunState.QUEUED and not run.reminders
        is_served = is_just_queued and are_shared(Route.loads(run.route_json))
        if here or not is_served or seen[key] <= surplus.MAX_FOR_A_LANE:
            announce(run, here=here)
    return len(runs)


def pass_on(run_id: UUID, route: Route) -> None:
    """Send a wake-up in place of the one that this worker has taken, since more runs are queued."""
    publish_wake_up(run_id, route)
    surplus.note_passed_on(route.lane, route.rank)


def publish_wake_up(run_id: UUID, route: Route) -> None:
    limited = route.rate_limited_task
    if limited and (task := registry.find_task(limited)) and not task.rate_limit:
        limited = None  # A deploy lifted the limit, and with it went the task's own wake-up.
    args: list[Any] = [str(run_id), route.lane]
    if are_shared(route):
        args += [route.rank, time.time()]  # For `surplus.is_surplus`.
    _publish(wake_task_for(limited), args, route)


def queue_length(name: str | None) -> int:
    """How many messages wait in this queue of the broker. 0 if the broker does not say."""
    lengths: list[int] = []

    def ask(producer: Producer) -> None:
        queue = current_app.amqp.queues[name or current_app.conf.task_default_queue]
        lengths.append(queue(producer.channel).queue_declare().message_count)

    if not (hooks.active.is_test or current_app.conf.task_always_eager):
        publisher.use(lambda sender: sender.hand_over(ask))
    return max(lengths, default=0)


def expect_result() -> None:
    """The rpc backend drops a result unless the caller has declared its reply queue."""
    backend = current_app.backend
    if isinstance(backend, RPCBackend) and not (
        private.is_in_a_blocking_pool() or hooks.active.is_test
    ):
        # The backend's own `on_task_call` would wait for a dead broker for ever.
        publisher.use(lambda producer: producer.maybe_declare(backend.binding))


def _ask_for_report(run_id: UUID, route: Route) -> None:
    _publish(REPORT, [str(run_id)], route)


def _publish(name: str, args: list[Any], route: Route) -> None:
    if hooks.active.is_test:
        return
    amqp = current_app.amqp
    message = amqp.create_task_message(
        str(uuid4()),
        name,
        args,
        time_limit=route.time_limit,
        soft_time_limit=route.soft_time_limit,
        ignore_result=True,
    )
    fields = ("queue", "exchange", "routing_key", "priority")
    where = {field: getattr(route, field) for field in fields}
    send = partial(amqp.send_task_message, name=name, message=message, retry=False, **where)
    headers = dict(message.headers)
    publisher.use(lambda producer: send(_WithFixedHeaders(producer, headers)))


class _WithFixedHeaders(NamedTuple):
    """A producer that leaves out the headers which receivers of `before_task_publish` add.

    A worker takes any run of the lane for a wake-up, so a run with no tenant of its own would
    otherwise work as the tenant of whoever sent that wake-up.
    """

    producer: Producer
    headers: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.producer, name)

    def publish(self, body: Any, **options: Any) -> Any:
        return self.producer.publish(body, **{**options, "headers": self.headers})
