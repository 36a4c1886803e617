"""Messages that tell a worker to look at a run. Any of them may be lost, late or doubled."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID, uuid4

from celery import current_app
from celery._state import task_join_will_block
from celery.backends.rpc import RPCBackend
from kombu import Producer

from durable_agent import engine, registry
from durable_agent.engine import notices, publisher
from durable_agent.engine.names import REPORT, wake_task_for
from durable_agent.models import Run
from durable_agent.rules.plan import Route
from durable_agent.rules.states import RunState
from durable_agent.store import db, starts


def announce(run: Run, *, here: bool = False) -> None:
    """After the commit, ask for what the run now needs: a worker, or a report of its end.

    In eager mode, or with `here`, this process does that work itself.
    """
    if run.state != RunState.QUEUED and current_app.conf.task_always_eager:
        db.on_commit(notices.tell)  # There is no sweeper to do it.
    if run.state == RunState.QUEUED:
        do, ask_for = engine.runner.run_here, wake
    elif run.has_ended and run.due_at:
        do, ask_for = engine.aftermath.tell, _ask_for_report
    else:
        return
    if here or current_app.conf.task_always_eager:
        db.on_commit(partial(do, run.id))
    else:
        db.on_commit(partial(ask_for, run.id, Route.loads(run.route_json)))


def announce_all(runs: Sequence[Run], *, here: bool) -> None:
    """For new runs. Of many on one route, the first few are enough: workers pass wake-ups on."""
    seen: Counter[tuple[str, str]] = Counter()
    here = here or current_app.conf.task_always_eager
    for run in runs:
        seen[key := (run.state, run.route_json)] += 1
        if here or seen[key] <= starts.WAKE_UPS or Route.loads(run.route_json).one_step_only:
            announce(run, here=here)


def wake(run_id: UUID, route: Route) -> None:
    limited = route.rate_limited_task
    if limited and (task := registry.find_task(limited)) and not task.rate_limit:
        limited = None  # A deploy lifted the limit, and with it went the task's own wake-up.
    _publish(wake_task_for(limited), [str(run_id), route.lane], route)


def expect_result() -> None:
    """The rpc backend drops a result unless the caller has declared its reply queue."""
    backend = current_app.backend
    if isinstance(backend, RPCBackend) and not task_join_will_block():
        # The backend's own `on_task_call` would wait for a dead broker for ever.
        publisher.use(lambda producer: backend.binding(producer.channel).declare())


def _ask_for_report(run_id: UUID, route: Route) -> None:
    _publish(REPORT, [str(run_id)], route)


def _publish(name: str, args: list[str], route: Route) -> None:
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
