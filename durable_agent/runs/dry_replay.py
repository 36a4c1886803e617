"""Replaying a stored run against today's code, up to each unfinished step. Nothing runs."""

from typing import NamedTuple

from django.db import transaction

from durable_agent import conf, db
from durable_agent.celery import headers
from durable_agent.codec import Tree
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


class _Reached(NamedTuple):
    request: StepRequest
    name: str
    step: Step | None


class _Reading(Journal):
    """A journal that writes nothing."""

    def supersede(self, step: Step) -> bool:
        return not revising.has_sent(step)

    def reuse(self, step: Step) -> None:
        pass

    def save(self, step: Step) -> None:
        pass


class _DryReplay(Replay):
    """A replay that notes each step it would have to run, and stops that branch there."""

    journal_class = _Reading
    is_real = False

    def __init__(self, run: Run) -> None:
        super().__init__(claims.unclaimed(run), None)
        self.unfinished: list[_Reached] = []  # One for each branch.

    def hand_over_if_needed(self, name: str, node: PlanNode, *, is_new: bool) -> None:
        pass

    def execute(self, request: StepRequest, name: str, stored: Step | None) -> None:
        self.unfinished.append(_Reached(request, name, stored))
        raise Suspend(_GOES_NO_FURTHER)


class _ReplayUpTo(_DryReplay):
    """Goes no further than one step. If that step has ended, it keeps its `StepSpec`."""

    def __init__(self, run: Run, step: str) -> None:
        super().__init__(run)
        self.last_step = step
        self.finished: StepSpec | None = None

    def step(self, request: StepRequest) -> Tree:
        try:
            result = super().step(request)
        except StepFailed:
            self._stop_if_last(request)
            raise
        self._stop_if_last(request)
        return result

    def _stop_if_last(self, request: StepRequest) -> None:
        if request.name == self.last_step:
            self.finished = request.spec
            raise Suspend(_GOES_NO_FURTHER)


# What a dry replay stops with. It is a wait, so that the workflow's other branches go on.
_GOES_NO_FURTHER = causes.ASLEEP(duration=0)


def obstacle(run: Run) -> str | None:
    """What would block or fail the run under this code, as a sentence. None if nothing would."""
    replay = _DryReplay(run)
    try:
        if run.plan.nodes[0].options.get("unrunnable"):
            return None  # No code could have run it.
        if stop := next(filter(None, map(versions.why_too_old, run.plan.nodes)), None):
            return stop.detail
        _replay(run, replay)
    except Suspend as suspend:
        if suspend.stop and suspend.stop.cause is _GOES_NO_FURTHER.cause:
            found = (_before_the_next_step(replay, reached) for reached in replay.unfinished)
            return next(filter(None, found), None)
        return suspend.stop.detail if suspend.stop else None
    except StepFailed as failed:
        is_known = run.error is not None and run.error.name == failed.failure.name
        return None if is_known else f"{short_name(failed.step)} would raise {failed.failure}"
    except Unreadable as error:
        return str(error)
    return None


def spec_of(run: Run, step: str) -> StepSpec | None:
    """The description of an `approval()`, which exists only while its workflow runs.

    None if the step of that name now asks about other content, as after a deploy or a revision.
    That content's review may name other people.
    """
    replay = _ReplayUpTo(run, step)
    try:
        _replay(run, replay)
    except Suspend as suspend:
        if suspend.stop and suspend.stop.reason in (Reason.HELD, Reason.UNKNOWN_TASK):
            raise Conflict(suspend.stop.detail) from None
    except StepFailed:
        pass
    reached = (one for one in replay.unfinished if one.name == step and one.step)
    return replay.finished or next((one.request.spec for one in reached), None)


def _replay(run: Run, replay: Replay) -> None:
    """Walk the plan in a transaction that is rolled back, in case the workflow's code writes."""
    with db.transaction(), headers.passed_on(headers.of(run.plan)):
        try:
            chains.walk(run.plan, replay)
        finally:
            transaction.set_rollback(True, conf.DATABASE())


def _before_the_next_step(replay: Replay, reached: _Reached) -> str | None:
    """What would block or fail this unfinished step before its body began, if anything."""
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
