"""What a person can look for at the provider, to learn whether a call took effect."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from durable_agent.errors import Unreadable
from durable_agent.models import Attempt, Operation
from durable_agent.rules.policies import Clues
from durable_agent.steps import context
from durable_agent.steps.context import Current
from durable_agent.steps.spec import StepSpec, find_spec

log = logging.getLogger(__name__)


def of(operation: Operation, attempt: Attempt | None) -> Clues:
    """The clues for its last attempt. It never raises, since a person must still resolve it."""
    if attempt is None:
        return Clues()
    try:
        spec = find_spec(operation.task)
        clues = _ask(spec, operation, attempt) if spec else Clues()
    except Unreadable:  # The payload is erased, or its key is missing.
        clues = Clues()
    except Exception:
        log.exception("look_for= of %s failed for %s.", operation.task, operation)
        clues = Clues()
    if attempt.key_expires_at and attempt.idempotency_key not in clues.ids.values():
        clues = replace(clues, ids={**clues.ids, "Idempotency key": attempt.idempotency_key})
    return clues


def _ask(spec: StepSpec, operation: Operation, attempt: Attempt) -> Clues:
    if spec.look_for is None:
        return Clues()
    current = Current(operation.run_id, operation.step_name, attempt.number, "", operation.pk)
    current.key_number = attempt.key_number
    with context.inside(current):
        given = spec.ask(spec.look_for, operation.payload.arguments)
    if isinstance(given, Mapping):
        return Clues(details={str(name): str(value) for name, value in given.items()})
    if not isinstance(given, Clues):
        raise TypeError(f"It gave a {type(given).__name__}. Give a dict of labels and values.")
    return _as_this_task_reports(spec, given)


def _as_this_task_reports(spec: StepSpec, clues: Clues) -> Clues:
    """A task on a sender's base class may have a result type or a `ref=` of its own."""
    if clues.result is None:
        return clues
    try:
        result = spec.types.result(spec.types.conform(clues.result))
        ref = spec.ref(result) if spec.ref else None
    except Exception:
        return replace(clues, result=None)
    return replace(clues, ref=None if ref is None else str(ref))
