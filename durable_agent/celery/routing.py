"""Where Celery would have sent a step, and when."""

import time
from functools import cache
from typing import Any

from celery import Celery
from celery.app import app_or_default

from durable_agent import codec, registry
from durable_agent.rules import causes
from durable_agent.rules.causes import Stop
from durable_agent.rules.plan import PlanNode, Route

ROUTE_OPTIONS = ("queue", "exchange", "routing_key", "priority", "time_limit", "soft_time_limit")


def route_of(node: PlanNode, home: Route | None = None) -> Route:
    """As `apply_async` decides it: the signature's options, the task's own, then `task_routes`.

    A workflow's step that would go to the default queue stays at the workflow's `home`.
    """
    if node.branches:  # It is started and joined where some worker is known to listen.
        route = route_of(node.branches[0].nodes[0], home)
        return route._replace(time_limit=None, soft_time_limit=None, rate_limited_task=None)
    task = registry.find_task(node.task)
    app = app_or_default()
    options = {
        name: value
        for name in ROUTE_OPTIONS
        if (value := node.options.get(name, getattr(task, name, None))) is not None
    }
    router, limited = app.amqp.router, node.task if task and task.rate_limit else None
    if router.routes:
        call = codec.decode(node.args), codec.decode(node.kwargs)
        name = node.options.get("route_name", node.task)
        route = _route(app, router.route(options, name, *call, task), limited)
    elif options or limited:
        route = _route(app, router.route(options, node.task), limited)
    else:
        route = _default_route(app, router)
    if home and route[:3] == _default_route(app, router)[:3]:
        route = route._replace(
            queue=home.queue, exchange=home.exchange, routing_key=home.routing_key
        )
    if home and route.priority == app.conf.task_default_priority:
        route = route._replace(priority=home.priority, rank=home.rank)
    return route


def default_route() -> Route:
    app = app_or_default()
    return _default_route(app, app.amqp.router)


class Routes:
    """For one pass. A task's route is worked out once, unless its call may have a say in it."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, Route | None], Route] = {}

    def of(self, node: PlanNode, home: Route | None) -> Route:
        if node.options or node.branches or app_or_default().amqp.router.routes:
            return route_of(node, home)
        if (key := (node.task, home)) not in self._known:
            self._known[key] = route_of(node, home)
        return self._known[key]


def delay_of(node: PlanNode) -> Stop | None:
    """The step's `countdown` or `eta`. It is kept in the database, never in a message."""
    eta = node.options.get("eta")
    seconds = node.options.get("countdown") or (eta and eta - time.time())
    if not seconds or seconds <= 0:
        return None
    return causes.DELAYED(step=node.task, delay=seconds).for_seconds(seconds)


@cache
def _default_route(app: Celery, router: Any) -> Route:
    return _route(app, router.expand_destination(app.conf.task_default_queue), None)


def _route(app: Celery, routed: dict[str, Any], rate_limited_task: str | None) -> Route:
    for limit in ("time_limit", "soft_time_limit"):
        if limit in routed and routed[limit] == app.conf[f"task_{limit}"]:
            del routed[limit]  # A worker applies the global limits to every message anyway.
    priority = routed.get("priority") or 0
    return Route(
        **{name: getattr(routed.get(name), "name", routed.get(name)) for name in ROUTE_OPTIONS},
        rate_limited_task=rate_limited_task,
        rank=priority and (priority if _zero_is_first(app) else -priority),
    )


@cache
def _zero_is_first(app: Celery) -> bool:
    """On Redis priority 0 is the most urgent. On RabbitMQ it is the least."""
    return bool(app.connection_for_write().transport.driver_type == "redis")
