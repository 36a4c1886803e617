"""Replaying a stored run against today's code, up to its first unfinished step. Nothing runs."""

from django.db import transaction

from durable_agent import conf, db
from durable_agent.celery import headers
from durable_agent.errors import Conflict, InvalidValue, Unreadable
from durable_agent.models import Run, Step
from durable_agent.rules import causes
from durable_agent.rules.plan import PlanNode
from durable_agent.rules.states import IN_LEDGER, Kind, OperationState, Reason
from durable_agent.runs import chains, revising, versions
from durable_agent.runs.journal import Journal
from durable_agent.runs.replay import Replay, StepRequest
from durable_agent.steps.call import StepFailed, Suspend
from durable_agent.steps.spec import StepSpec
from durable_agent.store import claims
from durable_agent.text import short_name


class _Reached(BaseException):
    def __init__(self, request: StepRequest, name: str, step: Step | None) -> None:
        self.request, self.name, self.step = request, name, step


class _Reading(Journal):
    def supersede(self, step: Step) -> bool:
        return not revising.has_sent(step)

    def save(self, step: Step) -> None:
        pass


class _DryReplay(Replay):
    journal_class = _Reading
    is_real = False

    def be_in_place(self, name: str, node: PlanNode, *, is_new: bool) -> None:
        pass

    def execute(self, request: StepRequest, name: str, hashes: str, stored: Step | None) -> None:
        raise _Reached(request, name, stored)


def obstacle(run: Run) -> str | None:
    """What would block or fail the run under this code, as a sentence. None if nothing would."""
    replay = _DryReplay(claims.unclaimed(run), None)
    try:
        if run.plan.nodes[0].options.get("unrunnable"):
            return None  # No code could have run it.
        if stop := next(filter(None, map(versions.why_too_old, run.plan.nodes)), None):
            return stop.detail
        _replay(run, replay)
    except _Reached as reached:
        return _before_the_next_step(replay, reached)
    except Suspend as suspend:
        return suspend.stop.detail if suspend.stop else None
    except StepFailed as failed:
        is_known = run.error is not None and run.error.name == failed.failure.name
        return None if is_known else f"{short_name(failed.step)} would raise {failed.failure}"
    except Unreadable as error:
        return str(error)
    return None


def spec_of(run: Run, step: str) -> StepSpec | None:
    """The description of an `approval()`, which exists only while its workflow runs."""
    try:
        _replay(run, _DryReplay(claims.unclaimed(run), None))
    except _Reached as reached:
        return reached.request.spec if reached.name == step else None
    except Suspend as suspend:
        if suspend.stop and suspend.stop.reason in (Reason.HELD, Reason.UNKNOWN_TASK):
            raise Conflict(suspend.stop.detail) from None
    except StepFailed:
        pass
    return None


def _replay(run: Run, replay: Replay) -> None:
    """Whatever the workflow's own lines write is rolled back."""
    with db.transaction(), headers.passed_on(headers.of(run.plan)):
        try:
            chains.walk(run.plan, replay)
        finally:
            transaction.set_rollback(True, conf.DATABASE())


def _before_the_next_step(replay: Replay, reached: _Reached) -> str | None:
    node, spec, step = reached.request.node, reached.request.spec, reached.step
    if spec is None:
        return causes.UNKNOWN_TASK(task=node.task).detail
    position = step.position if step else replay.journal.size
    if skipped := replay.journal.skipped(reached.name, position, Kind.SEND):
        if reached.request.worst_call:
            return skipped.detail
        return f"It may block at its next call. {skipped.detail}"
    if step and step.operation and step.kind != spec.kind:
        return causes.KIND_CHANGED(step=step.name, before=step.kind, now=spec.kind).detail
    try:
        if step and step.operation and step.operation.state == OperationState.PENDING:
            spec.types.exactly(step.operation.payload.arguments)
        elif spec.kind in (*IN_LEDGER, Kind.STEP):
            spec.types.arguments(node.args, node.kwargs)
    except InvalidValue as error:
        return str(error)
    return None
