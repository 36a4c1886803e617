"""Telling those who wait for a run's end: its parent, Celery's backend and chord, its errbacks.

It is safe to repeat, and the sweeper asks for it until it has been done once.
"""

import logging
from collections.abc import Iterator
from uuid import UUID

from celery.app.task import Context

from durable_agent import codec, registry, tenants
from durable_agent.engine import (
    context,
    headers,
    option_errors,
    results,
    starting,
    tracing,
    wakeups,
)
from durable_agent.engine.context import Current
from durable_agent.engine.patience import patiently
from durable_agent.models import Run
from durable_agent.rules.plan import Link, Plan
from durable_agent.rules.states import Kind, RunState, StepState
from durable_agent.store import children, db, endings, runs, sharing
from durable_agent.store.leases import Lease

log = logging.getLogger(__name__)


def is_needed(plan: Plan, lease: Lease, *, failed: bool) -> bool:
    has_errbacks = failed and _has_errbacks(plan)
    return bool(lease.parent_id) or has_errbacks or results.is_wanted(plan, failed=failed)


def tell(run_id: UUID) -> None:
    run = patiently(lambda: Run.objects.filter(pk=run_id).first())
    if run is None or not run.has_ended or run.due_at is None:
        return
    if parent := patiently(lambda: children.tell_parent(run)):
        wakeups.announce(parent)
    ending = f"end:{run.revision}:{run.finished_at}"
    try:
        with (
            context.inside(Current(run.id, ending, 1, run.signing_key_id)),
            tracing.span("report", under=run.trace, run_id=run.id),
        ):
            headers.call_within(headers.of_run(run), run.id, lambda: _tell_celery(run, ending))
    except Exception as error:
        log.warning("The end of run %s is not reported yet (%s).", run.id, type(error).__name__)


def _tell_celery(run: Run, ending: str) -> None:
    plan = run.plan
    if run.parent_id is None:
        results.store(run, plan)
    if run.state != RunState.COMPLETED:
        for place, link in enumerate(_let_down(run, plan)):
            for index, errback in enumerate(link.errbacks):
                _call_errback(run, link, errback, f"errback:{place}:{index}:{ending}")
    if run.parent_id:
        endings.mark_reported(run)
    elif results.may_tell_chords_twice(plan):
        # In no transaction: the backend would not ask again for a body that was rolled back.
        results.tell_chords(run, plan)
        endings.mark_reported(run)
    else:
        # Once, under the run's lock. With results in the same database, the report also commits
        # together with the mark that it was made.
        with db.transaction():
            if runs.lock(run.id).due_at is not None:
                results.tell_chords(run, plan)
                endings.mark_reported(run)


def _has_errbacks(plan: Plan) -> bool:
    return any(link.errbacks or any(map(_has_errbacks, link.branches)) for link in plan.links)


def _let_down(run: Run, plan: Plan) -> Iterator[Link]:
    """The tasks whose errbacks are due. The members of a group, once started, call their own."""
    position = _stopped_at(run, plan)
    rest = plan.links[position:]
    if len(rest) > 1 or not (results.is_group(rest[0]) and results.members_of(run, position)):
        yield from _next_in(rest)


def _next_in(links: list[Link]) -> Iterator[Link]:
    """As in Celery, the failure of a chord's header is the failure of its body."""
    if task := next((link for link in links if not results.is_group(link)), None):
        yield task
    else:
        for branch in links[-1].branches:
            yield from _next_in(branch.links)


def _stopped_at(run: Run, plan: Plan) -> int:
    last = run.steps.exclude(state=StepState.SUPERSEDED).order_by("link", "position").last()
    if last is None:
        return 0
    task = registry.find_task(plan.links[last.link].task)
    is_done = last.state == StepState.COMPLETED or last.kind == Kind.START  # A link comes after.
    is_past = is_done and getattr(task, "step_kind", "") != Kind.WORKFLOW
    return min(last.link + is_past, len(plan.links) - 1)


def _call_errback(run: Run, link: Link, errback: Plan, key: str) -> None:
    """As in Celery: one that takes several arguments is called here, and others get the id."""
    if not registry.is_called_inline(errback):
        starting.follow_up(run, errback.given([link.id]), key)
        return
    if problem := tenants.why_not_entered(headers.of_run(run)):
        finding = f"The errback {errback.links[0].task} was not called. {problem.rstrip('.')}"
        option_errors.report_finding(run.id, finding)
        return
    [own], (_, error, trace) = errback.links, results.outcome(run)
    args, kwargs = codec.decode(link.args), codec.decode(link.kwargs)
    request = Context(id=link.id, task=link.task, args=args, kwargs=kwargs, delivery_info={})
    given = [] if own.immutable else [request, error, trace]
    task = registry.find_task(own.task)
    assert task is not None
    try:
        with sharing.Lent():
            task(*given, *codec.decode(own.args), **codec.decode(own.kwargs))
    except Exception as raised:
        option_errors.report(run.id, f"The errback {own.task}", raised)
