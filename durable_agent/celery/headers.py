"""A run's headers: what a plain task's message would have carried, for every step and child.

Libraries pass a tenant, a request's id or a trace to a task in its message's headers. They add
those when it is published, and read them back when it starts. A run has no such message. So its
start goes through Celery's publishing with a producer that sends nothing, and the headers are
stored with the first task of its plan.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias
from uuid import UUID, uuid4

from celery import Celery, Task, signals
from celery.app import app_or_default, trace
from celery.app.routes import Router
from celery.app.task import Context
from celery.exceptions import AlwaysEagerIgnored
from kombu import Connection, Producer

from durable_agent import codec, registry, tenants
from durable_agent.celery import private
from durable_agent.celery.names import PASS
from durable_agent.errors import Unreadable
from durable_agent.rules.plan import Plan, PlanNode

if TYPE_CHECKING:
    from durable_agent.models import Run

Headers: TypeAlias = Mapping[str, Any]
Publish: TypeAlias = Callable[..., Any]  # Takes what `Task.apply_async` takes.

_active: ContextVar[Headers | None] = ContextVar("durable_agent.headers", default=None)
_MISSING = object()
_PROBE = "00000000-dab1-4e00-"


class Recorder(Producer):
    """A producer that keeps the headers of the first message, and sends nothing."""

    def __init__(self) -> None:
        super().__init__(Connection("memory://"), auto_declare=False)
        self.headers: Headers | None = None

    def publish(self, body: Any, *, headers: Headers | None = None, **_: Any) -> None:
        if self.headers is None:
            self.headers = headers or {}


def capture(plan: Plan, publish: Publish | None = None) -> Plan:
    """The plan, with the headers that publishing its first task here and now would add.

    `publish` is what remains of that task's `apply_async`, if the caller is inside it.
    """
    app, first = app_or_default(), plan.nodes[0]
    task, args, kwargs = registry.find_task(first.task), first.args, first.kwargs
    if task is None or not hasattr(task, "step_kind"):
        # A group or a plain task, which would run if an override did publish the probe.
        task, args, kwargs = app.tasks[PASS], [], {}
    if not _may_add_headers(app, task):
        return plan
    call = codec.decode(args), codec.decode(kwargs)
    recorder, probe_id = Recorder(), _PROBE + str(uuid4())[len(_PROBE) :]
    no_routes = Router((), app.amqp.queues, app.conf.task_create_missing_queues, app)
    options = {"task_id": probe_id, "producer": recorder, "router": no_routes}
    options |= {"ignore_result": True, "add_to_parent": False}
    if not app.conf.task_always_eager:
        (publish or task.apply_async)(*call, headers=of(plan), **options)
    # Nothing was published in eager mode, or if an override put it off until a commit.
    if recorder.headers is None:
        with warnings.catch_warnings(action="ignore", category=AlwaysEagerIgnored):
            app.send_task(task.name, *call, headers=of(plan), **options)
    return _with(plan, {**of(plan), **custom(recorder.headers or {})})


def is_a_probe(task_id: object) -> bool:
    """Whether this id is that of the pretended message which `capture` publishes.

    An outbox library may ignore our producer and really publish it. It must then not run.
    """
    return isinstance(task_id, str) and task_id.startswith(_PROBE)


def custom(message: Headers) -> dict[str, Any]:
    """Those of a message's headers that are not Celery's own. Sentry nests some under `headers`."""
    flat = {**(message.get("headers") or {}), **message, "headers": None}
    return {
        name: value for name, value in (Context(flat).headers or {}).items() if value is not None
    }


def of(plan: Plan) -> dict[str, Any]:
    """The headers that are stored with the plan."""
    return _own(plan.nodes[0])


def of_run(run: "Run") -> dict[str, Any]:
    """The run's headers. Of one that is erased or cannot be read, only the schema is known."""
    schema = run.labels.get(tenants.SCHEMA_LABEL) if tenants.schema() else None
    with suppress(Unreadable):
        if not run.erased_at:
            return of(run.plan)
    return {tenants.SCHEMA_HEADER: schema} if schema else {}


def inherit(plan: Plan, headers: Headers | None = None) -> Plan:
    """The plan of a run that stems from the step or workflow at hand, or from `headers`."""
    inherited = _inherited() if headers is None else headers
    return _with(plan, {**inherited, **of(plan)}) if inherited else plan


def for_step(node: PlanNode) -> dict[str, Any]:
    """The headers that a step sees: its run's, and then those of its own signature."""
    return {**_inherited(), **_own(node)}


@contextmanager
def passed_on(headers: Headers) -> Iterator[None]:
    """Steps and runs that begin in here inherit these headers.

    Receivers of `task_postrun` clear a task's context, and know nothing of a workflow around it.
    So the context variables and the schema are put back afterwards.
    """
    token, variables = _active.set(headers), copy_context()
    try:
        with tenants.kept():
            yield
    finally:
        for variable, value in variables.items():
            if variable.get(_MISSING) is not value:
                variable.set(value)
        _active.reset(token)


def call_within(headers: Headers, run_id: UUID, work: Callable[[], None]) -> None:
    """Do a worker's work on a run in the context that its headers describe.

    Not only bodies need it: a `precondition` reads the tenant's tables too. The work becomes the
    body of an eager task, since Celery's tracer is where every library sets its context up.
    """
    if headers == (_active.get() or {}):
        return work()
    app = app_or_default()
    request = {**headers, "id": str(run_id), "headers": dict(headers), "durable_work": work}
    with passed_on(headers):
        tracer = trace.build_tracer(PASS, app.tasks[PASS], app=app, eager=True, propagate=True)
        tracer(str(run_id), (), {}, request)
    return None


def _inherited() -> Headers:
    """A workflow may call a step inside `schema_context()`, and that schema then counts."""
    headers = _active.get() or {}
    if tenants.SCHEMA_HEADER in headers and (schema := tenants.schema()):
        return {**headers, tenants.SCHEMA_HEADER: schema}
    return headers


def _own(node: PlanNode) -> dict[str, Any]:
    return codec.decode(node.options["headers"]) if "headers" in node.options else {}


def _with(plan: Plan, headers: Headers) -> Plan:
    if not headers:
        return plan
    first, *rest = plan.nodes
    tree = codec.encode(dict(headers), f"The headers of {first.task}")
    return Plan([replace(first, options={**first.options, "headers": tree}), *rest])


def _may_add_headers(app: Celery, task: Task) -> bool:
    """Whether any code but Celery's and ours takes part in publishing this task.

    If none does, no header can be added, and `capture` skips the slow pretended publishing.
    """
    methods = [vars(one).get("apply_async") for one in (*type(task).__mro__, task)]
    receivers = private.receivers_of(signals.before_task_publish, task.name)
    return not all(map(_is_stock, filter(None, [app.send_task, *methods, *receivers])))


def _is_stock(function: Any) -> bool:
    """Whether this is Celery's function or ours. `__module__` cannot tell: wrappers copy it."""
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    if wrapped := getattr(function, "__wrapped__", None):
        return package == "durable_agent" and _is_stock(wrapped)
    return package in ("celery", "durable_agent")
