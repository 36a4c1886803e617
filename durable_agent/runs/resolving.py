"""What a person does about an unknown outcome or a dispute.

This checks their input and wakes the run. `sends/resolutions.py` changes the ledger.
"""

from typing import Any

from durable_agent import access, codec, db, registry
from durable_agent.access import person_of
from durable_agent.celery import wakeups
from durable_agent.codec import examples
from durable_agent.errors import Conflict, InvalidValue
from durable_agent.evidence.hashes import sha256
from durable_agent.models import Observation, Operation, Payload, Run
from durable_agent.rules import permissions
from durable_agent.rules.people import Person
from durable_agent.rules.plan import Plan, PlanNode
from durable_agent.rules.policies import Found
from durable_agent.rules.states import FINAL, Kind
from durable_agent.runs import starting, steering
from durable_agent.sends import clues, resolutions
from durable_agent.sends.ledger import Effect
from durable_agent.sends.lookups import effect_of
from durable_agent.steps.spec import find_spec


def happened(
    operation: Operation, attempt: int, user: Any, note: str, ref: str, result: Any
) -> None:
    person = resolver(operation, user, note)
    if not ref.strip():
        raise InvalidValue(f"The effect of {operation} has no id. Give the provider's id for it.")
    types, result_json = registry.types_of(operation.task), None
    if result is None and not types.may_return_none():
        result = known_result(operation)
    if result is not None:
        try:
            tree = types.conform(result)
        except InvalidValue as error:
            raise InvalidValue(f"{error}{example_for(operation)}") from None
        result_json = codec.dumps(tree, "The result", run=operation.run_id)
    elif needs_a_result(operation):
        raise InvalidValue(
            f"The step after {operation} takes its result, and none was given. "
            f"Give the result that the call would have returned.{example_for(operation)}"
        )
    effect = Effect(effect_of(Found(ref)).ref, result_json)
    wakeups.announce(resolutions.happened(operation, attempt, person, note, effect))


def known_result(operation: Operation) -> Any:
    """What the call returns if it took effect, where that is known ahead and none is stored."""
    return None if _has_result(operation) else clues.of(operation, operation.attempts.last()).result


def needs_a_result(operation: Operation) -> bool:
    """Whether a step waits for a result that is not stored, and cannot do with None."""
    if registry.types_of(operation.task).may_return_none() or _has_result(operation):
        return False
    waiting = operation.steps.filter(result_json=None, run__finished_at=None)
    return waiting.filter(needs_result=True).exists()


def example_for(operation: Operation) -> str:
    """A sentence with a valid result, to end an error message with. It may be empty."""
    example = examples.of_result(registry.types_of(operation.task))
    return f" One that fits is {example}." if example else ""


def resend(operation: Operation, attempt: int, user: Any, note: str) -> None:
    wakeups.announce(resolutions.resend(operation, attempt, resolver(operation, user, note), note))


def abandon(operation: Operation, attempt: int, user: Any, note: str) -> None:
    person = resolver(operation, user, note)
    wakeups.announce(resolutions.abandon(operation, attempt, person, note))


def caught_up(run: Run, user: Any) -> bool:
    """End the doubt that a restore left on the run's later calls. False if there was none."""
    return steering.mark_caught_up(run.pk, access.require(user, permissions.ADOPT, run))


def compensator(operation: Operation) -> str | None:
    """The name of the send that undoes the operation's effects, if this process has one."""
    undo = getattr(find_spec(operation.task), "compensate", None)
    name = None if undo is None else str(getattr(undo, "name", undo))
    return name if name and getattr(find_spec(name), "kind", None) == Kind.SEND else None


def compensate(operation: Operation, effect: str, user: Any, note: str) -> Run:
    """Start the send that undoes this effect, and return its run.

    Asking again gives the same run, unless that one ended without sending anything.
    """
    person, undo = resolver(operation, user, note), compensator(operation)
    if undo is None:
        raise Conflict(
            f"Nothing undoes {operation}. Give {operation.task} compensate=, a SendTask."
        )
    named = operation.observations.filter(kind=Observation.EFFECT, is_stand_in=False)
    if effect not in (refs := sorted(set(named.values_list("ref", flat=True)))):
        raise Conflict(
            f"{effect!r} is not an effect of {operation}. "
            f"The provider's ids on record are: {', '.join(refs) or 'none'}."
        )
    key = f"compensate:{operation.id}:{effect}"
    while (earlier := Run.objects.filter(key_hash=sha256(key)).first()) and _came_to_nothing(
        earlier
    ):
        key = f"compensate:after:{earlier.id}"
    if earlier:
        return earlier
    with db.transaction():
        plan = Plan([PlanNode(undo, sha256(key)[:32], [effect])])
        undoing = starting.start(plan, key=key, by=user, origin=operation.run)
        resolutions.record_compensation(operation, person, note, effect, undoing)
    return undoing


def _came_to_nothing(run: Run) -> bool:
    return run.state in FINAL and all(one.verdict == "no_effect" for one in run.operations.all())


def _has_result(operation: Operation) -> bool:
    return Payload.objects.get(pk=operation.id).result_json not in (None, "null")


def resolver(operation: Operation, user: Any, note: str) -> Person:
    if user is None:
        raise InvalidValue(f"Resolving {operation} needs a user, whom its receipt will name.")
    if not note.strip():
        raise InvalidValue(f"Resolving {operation} needs a note. Say what you found, and where.")
    return person_of(user, note)
