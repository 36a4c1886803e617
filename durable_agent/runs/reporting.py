"""Telling those who wait for a run's end: its parent, Celery's backend and chord, its errbacks.

It is safe to repeat, and the sweeper asks for it until it has been done once.
"""

import logging
from collections.abc import Iterator
from functools import partial
from uuid import UUID

from celery.app.task import Context
from django.db import connections

from durable_agent import codec, registry, tenants
from durable_agent.celery import canvas, headers, results, wakeups
from durable_agent.models import Run
from durable_agent.rules.plan import Plan, PlanNode
from durable_agent.rules.states import Kind, Reason, RunState, StepState
from durable_agent.runs import starting
from durable_agent.steps import context, option_errors, tracing
from durable_agent.steps.context import Current
from durable_agent.store import leaks, transitions
from durable_agent.store.connections import CALLERS, Database
from durable_agent.store.leases import Lease
from durable_agent.store.loaded import locked

log = logging.getLogger(__name__)


def is_needed(lease: Lease, *, failed: bool) -> bool:
    """Whether the run has errbacks to call or a result to store, now that it ends."""
    if failed and _has_errbacks(lease.plan):
        return True
    return not lease.parent_id and results.is_wanted(lease.plan, failed=failed)


def report_later(run_id: UUID, database: Database = CALLERS) -> None:
    """Report a run that somebody other than its worker ended, or whose worker died first."""
    run = database.run(Run.objects.filter(pk=run_id).first)
    if run and run.needs_report:
        wake_parent(run, database)
        report(run, database)


def wake_parent(child: Run, database: Database) -> None:
    """Wake the parent if this was its last child. The sweeper would too, but a second later."""
    if child.parent_id and child.has_ended and (parent := database.run(partial(_wake, child))):
        wakeups.announce(parent)


def report(run: Run, database: Database) -> None:
    ending = f"end:{run.revision}:{run.finished_at}"
    try:
        with (
            context.inside(Current(run.id, ending, 1, run.signing_key_id)),
            tracing.span("report", under=run.trace, run_id=run.id),
        ):
            tell = partial(_tell_celery, run, ending, database)
            headers.call_within(headers.of_run(run), run.id, tell)
    except Exception as error:
        log.warning("The end of run %s is not reported yet (%s).", run.id, type(error).__name__)


def _wake(child: Run) -> Run | None:
    """Wake the parent if no sibling is unfinished, and return it if it is now queued.

    This child's end has committed, so when the last two end together, at least one sees both ends.
    """
    assert child.parent_id is not None
    awaited = Run.objects.awaited().filter(parent=child.parent_id)
    if awaited.filter(parent_position=child.parent_position).exists():
        return None
    with locked(child.parent_id) as parent:
        if parent.row.waits_for(Reason.CHILDREN) and parent.row.other_reasons and awaited.exists():
            # It is left to the sweeper, so that many children's ends share one replay.
            parent.change(parent.row, due_at=parent.now)
        elif parent.row.state == RunState.RUNNING or parent.row.waits_for(Reason.CHILDREN):
            transitions.wake(parent)
    # Announce it even if a sibling queued it: the claim for that wake-up may have skipped the run
    # because of our lock.
    return parent.row if parent.row.state == RunState.QUEUED else None


def _tell_celery(run: Run, ending: str, database: Database) -> None:
    plan = run.plan
    if run.parent_id is None:
        results.store(run, plan)
    if run.state != RunState.COMPLETED:
        for place, node in enumerate(database.run(lambda: list(_let_down(run, plan)))):
            for index, errback in enumerate(node.errbacks):
                _call_errback(run, node, errback, f"errback:{place}:{index}:{ending}")
    if run.parent_id is None and not results.may_tell_chords_twice(plan):
        # This backend counts reports, so tell the chords only once, under the run's lock. With
        # results in the same database, the report also commits together with the mark that it was
        # made.
        with locked(run.id) as locked_run:
            if locked_run.row.needs_report:
                results.tell_chords(run, plan)
                _mark_reported(run)
        return
    if run.parent_id is None:
        # Outside any transaction, since the backend starts a chord's body only once, and a rollback
        # would lose it.
        results.tell_chords(run, plan)
    database.run(partial(_mark_reported, run))


def _mark_reported(run: Run) -> None:
    Run.objects.filter(pk=run.pk, finished_at=run.finished_at, state=run.state).update(due_at=None)


def _has_errbacks(plan: Plan) -> bool:
    return any(node.errbacks or any(map(_has_errbacks, node.branches)) for node in plan.nodes)


def _let_down(run: Run, plan: Plan) -> Iterator[PlanNode]:
    """The tasks whose errbacks are due. The members of a group, once started, call their own."""
    position = _stopped_at(run, plan)
    rest = plan.nodes[position:]
    if len(rest) > 1 or not (results.is_group(rest[0]) and results.members_of(run, position)):
        yield from _next_in(rest)


def _next_in(nodes: list[PlanNode]) -> Iterator[PlanNode]:
    """As in Celery, the failure of a chord's header is the failure of its body."""
    if task := next((node for node in nodes if not results.is_group(node)), None):
        yield task
    else:
        for branch in nodes[-1].branches:
            yield from _next_in(branch.nodes)


def _stopped_at(run: Run, plan: Plan) -> int:
    """The index in the plan of the task at which the run stopped."""
    last = run.steps.current().order_by("node_index", "position").last()
    if last is None:
        return 0
    task = registry.find_task(plan.nodes[last.node_index].task)
    # The start of a callback is stored after its task, so that task has completed.
    is_done = last.state == StepState.COMPLETED or last.kind == Kind.START
    is_past = is_done and getattr(task, "step_kind", "") != Kind.WORKFLOW
    return min(last.node_index + is_past, len(plan.nodes) - 1)


def _call_errback(run: Run, node: PlanNode, errback: Plan, key: str) -> None:
    """As in Celery: one that takes several arguments is called here, and others get the id."""
    if not canvas.is_called_inline(errback):
        starting.follow_up(run, errback.given([node.id]), key)
        return
    if problem := tenants.why_not_entered(headers.of_run(run)):
        finding = f"The errback {errback.nodes[0].task} was not called. {problem.rstrip('.')}"
        option_errors.report_finding(run.id, finding)
        return
    [own], (_, error, trace) = errback.nodes, results.outcome(run)
    args, kwargs = codec.decode(node.args), codec.decode(node.kwargs)
    request = Context(id=node.id, task=node.task, args=args, kwargs=kwargs, delivery_info={})
    given = [] if own.immutable else [request, error, trace]
    task = registry.find_task(own.task)
    assert task is not None
    before = leaks.Connections(connections.all())
    try:
        task(*given, *codec.decode(own.args), **codec.decode(own.kwargs))
    except Exception as raised:
        before.roll_back_leaks()
        option_errors.report(run.id, f"The errback {own.task}", raised)
    before.roll_back_leaks()
