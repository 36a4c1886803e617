"""Settling what a crash leaves in doubt, as the passing of time and a truthful operator would."""

from contextlib import suppress

from durable_agent import api, db
from durable_agent.models import Operation, Run
from durable_agent.rules.failures import outcome_of
from durable_agent.rules.states import IN_DOUBT, OperationState, Reason
from durable_agent.runs import resolving
from durable_agent.testing import clock
from durable_agent.testing.crashes.bodies import Body
from durable_agent.testing.crashes.points import Round

_NOTE = "The crash check saw what became of this call."


class _Operator:
    """Stands in for a user. It is no real account, so it skips `api` and the site's `VISIBLE`."""

    pk = "crash-check"

    def get_username(self) -> str:
        return self.pk


class Rescue:
    """Call it whenever a round has no work left. It returns True if it has made more."""

    def __init__(self, played: Round) -> None:
        self.round = played
        self.needed_a_person = False
        self._waited_for: list[Body] = []

    def __call__(self) -> bool:
        return any(self._rescue(body) for body in list(self.round.lost))

    def _rescue(self, body: Body) -> bool:
        run = Run.objects.get(pk=body.run_id)
        if run.reason == Reason.INTERRUPTED:
            api.resume(run)
        elif (operation := _in_doubt(body, run)) is None:
            return False
        elif body not in self._waited_for:
            self._waited_for.append(body)
            _let_settle(operation, body.spec.seconds_to_land)
            return True
        else:
            _resolve(operation, body)
        self.round.lost.remove(body)
        self.needed_a_person = True
        return True


def _in_doubt(body: Body, run: Run) -> Operation | None:
    """Return the body's operation if the crash has left it in doubt.

    One that would be unknown without a crash too is left for the scenario to resolve.
    """
    if body.error and outcome_of(body.error, body.spec.errors, body.spec.kind) in IN_DOUBT:
        return None
    if body.operation_id is None:
        return None
    operation = Operation.objects.get(pk=body.operation_id)
    lacks_result = run.reason == Reason.UNUSABLE_RESULT and body.has_returned
    is_unknown = run.reason == Reason.UNKNOWN_OUTCOME and operation.state == OperationState.UNKNOWN
    is_ours = operation.attempt_count == body.attempt
    return operation if is_ours and (lacks_result or is_unknown) else None


def _let_settle(operation: Operation, seconds: float) -> None:
    """Let time pass for this operation alone, so that the scenario's own timers do not move."""
    for rows in (operation.attempts.all(), operation.observations.all()):
        clock.age(rows, seconds + clock.TICK)
    Run.objects.filter(pk=operation.run_id).exclude(due_at=None).update(due_at=db.after(-1))


def _resolve(operation: Operation, body: Body) -> None:
    attempt, user = operation.attempt_count, _Operator()
    if not body.has_returned:
        resolving.resend(operation, attempt, user, _NOTE)
        return
    ref = next(iter(operation.effects), None) or _ref_of(body) or f"effect-{operation.id}"
    resolving.happened(operation, attempt, user, _NOTE, ref, body.value)


def _ref_of(body: Body) -> str | None:
    with suppress(Exception):
        if body.spec.ref and (ref := body.spec.ref(body.value)):
            return str(ref)
    return None
