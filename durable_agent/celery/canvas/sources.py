"""The ways in which a canvas reaches this app: a signature, a call, or a plain message."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from celery import Task, current_app
from celery.canvas import Signature, maybe_signature
from celery.result import AsyncResult, GroupResult

from durable_agent.celery import headers
from durable_agent.celery.canvas import calls, shapes
from durable_agent.celery.canvas.calls import Options
from durable_agent.errors import InvalidValue, Unsupported
from durable_agent.rules.plan import GROUP, Plan, PlanNode

# RabbitMQ's notes on a message that it has delayed or turned away.
_OF_THE_BROKER = ("x-death", "x-first-death-", "x-last-death-")


def from_signature(
    signature: Signature, args: Any = None, kwargs: Any = None, options: Options | None = None
) -> Plan:
    """The plan of a signature, and of the rest of its chain, which Celery passes in `chain=`."""
    if not isinstance(signature, Mapping):
        raise Unsupported(
            f"A run starts from a signature, not from a {type(signature).__name__}. "
            "Write task.s(...), or a canvas of those."
        )
    first = shapes.with_options(maybe_signature(signature), options or {})
    rest = reversed(first.options.get("chain") or [])
    reply_to = first.options.get("reply_to") or current_app.thread_oid
    plan = shapes.plan_of([first, *rest], {"reply_to": reply_to}, leads=True)
    if first.get("immutable"):
        return plan
    return plan.given(*calls.encoded(plan.nodes[0].task, args or (), kwargs or {}))


def from_call(task: Task, args: Any, kwargs: Any, options: dict[str, Any]) -> Plan:
    """The plan of `task.apply_async(args, kwargs, **options)`."""
    return from_signature(Signature(task, args, kwargs, options, app=task.app))


def from_message(task: Task, args: Any, kwargs: Any) -> tuple[Plan, str, Exception | None]:
    """As `from_handover`, for the plain message that the task has been given."""
    request = task.request
    delivery = request.delivery_info or {}
    queue = delivery.get("routing_key")
    options = {
        **request.as_execution_options(),
        "headers": _headers_of(request),
        "queue": queue if queue in task.app.amqp.queues else None,
        "priority": delivery.get("priority") or None,
        "ignore_result": request.ignore_result or None,
    }
    return from_handover(task, args, kwargs, options)


def _headers_of(request: Any) -> dict[str, Any]:
    """Once Sentry has nested its headers, `request.headers` lacks those that a signal added."""
    attributes = {name: one for name, one in vars(request).items() if isinstance(one, str | dict)}
    given = headers.custom({**attributes, "headers": request.headers})
    return {name: one for name, one in given.items() if not name.startswith(_OF_THE_BROKER)}


def from_handover(
    task: Task, args: Any, kwargs: Any, options: dict[str, Any]
) -> tuple[Plan, str, Exception | None]:
    """For a task that plain Celery hands over: its plan, its run's key, and any error.

    The error is returned because the starter is gone. It is stored as the run's failure.
    """
    # A chain object that is delayed twice reuses its last id, under a new parent each time.
    key = f"message:{options['task_id']}:{options.get('parent_id') or ''}"
    try:
        plan = from_call(task, args, kwargs, options)
        plan.dumps()
    except (InvalidValue, Unsupported) as error:
        return _unrunnable(task, options), key, error
    return plan, key, None


def _unrunnable(task: Task, options: Options) -> Plan:
    """Only enough of a plan to tell those who wait for its end."""
    rest = options.get("chain")
    last = maybe_signature(rest[0]) if rest else Signature(task, options=options)
    marks = {"unrunnable": True, "reply_to": options.get("reply_to")}
    with suppress(InvalidValue):
        marks |= calls.audience(task.name, last.options)

    def stand_in(result: AsyncResult | GroupResult) -> Plan:
        members = list(map(stand_in, result.results)) if isinstance(result, GroupResult) else []
        return Plan(
            [PlanNode(GROUP if members else task.name, result.id, options=marks, branches=members)]
        )

    return stand_in(last.freeze())
