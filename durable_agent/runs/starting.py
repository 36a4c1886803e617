"""Turning a plan into a run."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

from celery import current_app

from durable_agent import codec, hooks, registry, tenants
from durable_agent.celery import event_loops, headers, routing, wakeups
from durable_agent.celery.headers import Headers, Publish
from durable_agent.errors import Conflict, InvalidValue
from durable_agent.evidence.hashes import without_notes
from durable_agent.models import Run
from durable_agent.models.key_holders import Asker
from durable_agent.rules.budgets import Budget, limits_of
from durable_agent.rules.failures import Failure
from durable_agent.rules.identifiers import About, Description
from durable_agent.rules.plan import GROUP, Plan
from durable_agent.rules.policies import Duration, seconds
from durable_agent.rules.states import RunState
from durable_agent.runs import drafts
from durable_agent.runs.drafts import Draft
from durable_agent.steps import context, tracing
from durable_agent.store import connections, leaks
from durable_agent.tenants import Tenant
from durable_agent.text import storable

log = logging.getLogger(__name__)

MAX_KEY = 1_000


class Tick(NamedTuple):
    """One firing of an entry in Celery beat's schedule."""

    key: str
    audience: str  # Tells apart the sends of one tick to several tenants.


_tick: ContextVar[Tick | None] = ContextVar("durable_agent.tick", default=None)


def check(plan: Plan) -> None:
    """Raise now for arguments that a task cannot take."""
    first, *rest = plan.nodes
    registry.types_of(first.task).arguments(first.args, first.kwargs)
    for branch in first.branches:
        check(branch)
    for node in rest:
        if node.task != GROUP:
            args = node.args if node.immutable else [None, *node.args]
            registry.types_of(node.task).taking(args, node.kwargs)


def draft(
    plan: Plan, *, here: bool, inherited: Headers | None = None, has_starter: bool = True
) -> Draft:
    """Work out a new run's headers, labels, route and delay.

    A run that begins inside a step or a workflow inherits its headers, and so its schema. A
    router's error is raised to the starter. Where there is none, the run is stored unrouted, and
    the worker that takes it asks the router again and shows what that raises.
    """
    labels = tenants.labels_from(headers.of(plan))
    plan = headers.inherit(plan, inherited)
    first, carried = plan.nodes[0], headers.of(plan)
    if schema := carried.get(tenants.SCHEMA_HEADER):
        labels[tenants.SCHEMA_LABEL] = str(schema)
    hold = None if here else routing.delay_of(first)
    trace = tracing.begin(plan, carried.get("traceparent"))
    try:
        route, is_routed = routing.route_of(first), True
    except Exception:
        if has_starter:
            raise
        route, is_routed = routing.default_route(), False
    return Draft(plan, route, hold, labels=labels, trace=trace, is_local=here, is_routed=is_routed)


def start(
    plan: Plan,
    *,
    key: str | None = None,
    by: Any = None,
    labels: Mapping[str, Any] | None = None,
    deadline: Duration | None = None,
    budget: Budget | None = None,
    title: str | None = None,
    about: About | None = None,
    here: bool = False,
    origin: Run | None = None,
    is_checked: bool = False,
    publish: Publish | None = None,
) -> Run:
    """Store a run of this plan, and send its wake-up once that commits.

    In a workflow's own function the start becomes a step, so that a replay does not repeat it. With
    `here`, this process works on the run itself. `origin` is the run that this one stems from.
    Inside a step, that is the step's run.
    """
    if not is_checked:
        check(plan)
    _check_key_and_labels(key, labels or {})
    options = {"key": key, "by": by, "labels": labels, "deadline": deadline, "budget": budget}
    description = Description.of(title, about)
    if flow := context.flow():
        begin = partial(start, plan, **options, **description._asdict(), here=here, publish=publish)
        return cast(Run, flow.start(plan, codec.encode([key, labels], "The key and labels"), begin))
    here = here or current_app.conf.task_always_eager
    if not here:
        wakeups.expect_result()  # On the caller's own thread, since each has a reply queue.
    return event_loops.blocking(
        partial(_start, plan, here, origin, publish, description, **options)
    )


def _start(
    plan: Plan,
    here: bool,
    origin: Run | None,
    publish: Publish | None,
    description: Description,
    *,
    key: str | None,
    by: Any,
    labels: Mapping[str, Any] | None,
    deadline: Duration | None,
    budget: Budget | None,
) -> Run:
    if origin:  # A compensation belongs to that run's tenant, whoever asks for it and wherever.
        wanted, ambient = draft(plan, here=here, inherited=headers.of_run(origin)), {}
    else:
        wanted, ambient = draft(headers.capture(plan, publish), here=here), tenants.labels_here()
    labels, starter_id = {**ambient, **wanted.labels, **(labels or {})}, getattr(by, "pk", None)
    audience = ""
    if step := context.active():
        origin = origin or drafts.heritage(step.run_id)
        if step.guard_start:
            step.guard_start(plan)
        if step.position is not None and origin.state == RunState.CANCELLED:
            raise Conflict(f"The run {origin.id} is cancelled, so its step may start no other.")
    elif key is None and (tick := _tick.get()):
        key, audience = f"{tick.key}:{plan.input_hash[:16]}", tick.audience
    if origin:
        labels, starter_id = {**origin.labels, **labels}, starter_id or origin.started_by_id
    asker = Asker(Tenant.of(labels), starter_id, audience)
    wanted = replace(
        wanted,
        key=step.next_start_key(_work_for(asker, plan, origin)) if step and key is None else key,
        asker=None if key is None else asker,
        started_by_id=starter_id,
        labels=labels,
        description=description,
        origin_position=step.position if step else None,
        deadline=None if deadline is None else seconds(deadline, "A run's deadline"),
        limits=None if budget is None else limits_of(budget),
    )
    # Beat does not send a tick again, so its start is retried through a database outage. The tick's
    # key makes that safe.
    outlast = connections.CALLERS.run if wanted.key and _tick.get() else connections.once_writable
    run, needs_wake_up = outlast(partial(drafts.create, wanted, origin))
    if needs_wake_up:
        wakeups.announce(run, here=here)
    return run


def _work_for(asker: Asker, plan: Plan, origin: Run | None) -> str:
    """The part of a start's key by which a retry of the starting step finds the run again.

    It includes the tenant, since the retry may come to the tenants in another order. A run from
    version 0.1.0 leaves the tenant out, or it would not find the runs that it has started.
    """
    work = without_notes(plan.input_hash)
    if origin is None or origin.tenant_hash == Run.UNKNOWN_TENANT:
        return work
    return work if asker.tenant == Tenant.of(origin.labels) else f"{work}:{asker.tenant_hash}"


def follow_up(ended: Run, plan: Plan, which: str) -> None:
    """Start a run's errback as a run of its own, at most once for each `which`."""
    here = current_app.conf.task_always_eager
    wanted = draft(plan, here=here, inherited=headers.of_run(ended), has_starter=False)
    run, needs_wake_up = drafts.create(replace(wanted, key=f"after:{ended.id}:{which}"), ended)
    if needs_wake_up:
        wakeups.announce(run)


def adopt(
    plan: Plan, key: str, error: Exception | None = None, *, publish: Publish | None = None
) -> None:
    """Make a run of a message that is already out of its sender's hands.

    With `error`, the message cannot be run: the run records that, and fails. With `publish`, it is
    one that a plain task was about to send, so it lacks the headers that this would have added.
    """
    if publish and not error:
        with suppress(TypeError):  # The arguments do not fit the task, which will fail the run.
            plan = headers.capture(plan, publish)
    failure = Failure.of(error) if error else None
    wanted = draft(plan, here=False, has_starter=False)
    wanted = replace(wanted, key=key, asker=Asker(Tenant.of(wanted.labels)), failure=failure)
    try:
        run, _ = connections.CALLERS.run(partial(drafts.create, wanted), forever=True)
    except Conflict:
        first = plan.nodes[0]
        log.error("Dropped %s[%s]: its id made a run with other input.", first.task, first.id)
        return
    wakeups.announce(run)


def adopt_message(plan: Plan, key: str, error: Exception | None) -> None:
    """As `adopt`, for a message that is acknowledged next, so the run must be committed."""
    with nullcontext() if hooks.active.is_test else leaks.as_a_task():
        adopt(plan, key, error)


@contextmanager
def at_tick(tick: Tick) -> Iterator[None]:
    """What beat starts in here is keyed by its tick, so that a second beat starts nothing."""
    token = _tick.set(tick)
    try:
        yield
    finally:
        _tick.reset(token)


def _check_key_and_labels(key: str | None, labels: Mapping[str, Any]) -> None:
    if key is not None and not (isinstance(key, str) and 0 < len(key) <= MAX_KEY):
        raise InvalidValue(f"A run's key must be text of 1 to {MAX_KEY:,} characters.")
    for name, value in labels.items():
        texts = [name, value] if isinstance(value, str) else [name]
        if type(value) not in (str, int, bool) or not all(
            isinstance(text, str) and storable(text, MAX_KEY) == text for text in texts
        ):
            raise InvalidValue(
                f"The label {name!r} cannot be stored. Name it with text, and give it a whole "
                f"number, a bool or printable text of up to {MAX_KEY:,} characters."
            )
    codec.check_size(dict(labels), "The labels")
