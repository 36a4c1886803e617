"""Replaying a stored run against today's code, up to its first unfinished step. Nothing runs."""

from django.db import transaction

from durable_agent import conf
from durable_agent.engine import chains, headers
from durable_agent.engine.call import StepFailed, Suspend
from durable_agent.engine.journal import Journal
from durable_agent.engine.replay import Replay, Request
from durable_agent.engine.spec import StepSpec
from durable_agent.errors import Conflict, InvalidValue, Unreadable
from durable_agent.models import Run, Step
from durable_agent.rules import holds
from durable_agent.rules.plan import Link
from durable_agent.rules.states import IN_LEDGER, Kind, OperationState, Reason
from durable_agent.store import db, leases, revisions
from durable_agent.text import short_name


class _Reached(BaseException):
    def __init__(self, request: Request, name: str, step: Step | None) -> None:
        self.request, self.name, self.step = request, name, step


class _Reading(Journal):
    def supersede(self, step: Step) -> bool:
        return not revisions.has_sent(step)

    def save(self, step: Step) -> None:
        pass


class _Rehearsal(Replay):
    journal_class = _Reading
    is_real = False

    def be_in_place(self, name: str, link: Link, *, is_new: bool) -> None:
        pass

    def execute(self, request: Request, name: str, hashes: str, stored: Step | None) -> None:
        raise _Reached(request, name, stored)


def obstacle(run: Run) -> str | None:
    """What would block or fail the run under this code, as a sentence. None if nothing would."""
    replay = _Rehearsal(leases.unclaimed(run), None)
    try:
        if run.plan.links[0].options.get("unrunnable"):
            return None  # No code could have run it.
        _rehearse(run, replay)
    except _Reached as reached:
        return _before_the_next_step(replay, reached)
    except Suspend as stop:
        return stop.hold.detail if stop.hold else None
    except StepFailed as failed:
        is_known = run.error is not None and run.error.name == failed.failure.name
        return None if is_known else f"{short_name(failed.step)} would raise {failed.failure}"
    except Unreadable as error:
        return str(error)
    return None


def spec_of(run: Run, step: str) -> StepSpec | None:
    """The description of an `approval()`, which exists only while its workflow runs."""
    try:
        _rehearse(run, _Rehearsal(leases.unclaimed(run), None))
    except _Reached as reached:
        return reached.request.spec if reached.name == step else None
    except Suspend as stop:
        if stop.hold and stop.hold.reason == Reason.HELD:
            raise Conflict(stop.hold.detail) from None
    except StepFailed:
        pass
    return None


def _rehearse(run: Run, replay: Replay) -> None:
    """Whatever the workflow's own lines write is rolled back."""
    with db.transaction(), headers.passed_on(headers.of(run.plan)):
        try:
            chains.walk(run.plan, replay)
        finally:
            transaction.set_rollback(True, conf.DATABASE())


def _before_the_next_step(replay: Replay, reached: _Reached) -> str | None:
    link, spec, step = reached.request.link, reached.request.spec, reached.step
    if spec is None:
        return holds.unknown_task(link.task).detail
    position = step.position if step else replay.journal.size
    if skipped := replay.journal.skipped(reached.name, position, Kind.SEND):
        if reached.request.worst_call:
            return holds.operation_skipped(skipped).detail
        return f"It may block at its next call. {holds.operation_skipped(skipped).detail}"
    if step and step.operation and step.kind != spec.kind:
        return holds.kind_changed(step.name, step.kind, spec.kind).detail
    try:
        if step and step.operation and step.operation.state == OperationState.PENDING:
            spec.types.exactly(step.operation.payload.arguments)
        elif spec.kind in (*IN_LEDGER, Kind.STEP):
            spec.types.arguments(link.args, link.kwargs)
    except InvalidValue as error:
        return str(error)
    return None
