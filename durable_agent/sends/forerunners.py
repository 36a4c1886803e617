"""Earlier operations for the same work, which were once in doubt and then given up.

A revision opens a new operation for its step, and so does a run that finds a business key free. The
new one has another idempotency key, so the provider cannot tell that it is a repeat. If the earlier
call took effect after all, only asking about that one prevents a second effect.
"""

from datetime import datetime

from django.db.models import Exists, OuterRef, Q

from durable_agent.models import Attempt, Decision, Observation, Operation
from durable_agent.models.querysets import ATTEMPT_IN_DOUBT
from durable_agent.rules.states import Action, Kind
from durable_agent.store.loaded_operation import LoadedOperation


def of(own: Operation, *, is_revised: bool) -> list[Operation]:
    """The forerunners of `own`. `is_revised` says that its step replaces an earlier one."""
    attempts = Attempt.objects.filter(ATTEMPT_IN_DOUBT, operation=OuterRef("pk"))
    once_in_doubt = Operation.objects.filter(Exists(attempts)).select_related("payload")
    found: list[Operation] = []
    if own.key_hash:
        found += once_in_doubt.released(own.key_hash)
    if is_revised and own.kind == Kind.SEND:
        found += once_in_doubt.filter(run=own.run_id, step_name=own.step_name)
    return [one for one in dict.fromkeys(found) if one != own]


def is_cleared_by_person(own: Operation, earlier: LoadedOperation) -> bool:
    """Whether sending again rests on a person's word, and not on a lookup's alone."""
    if not earlier.is_absent_by_lookup:
        return True
    return _is_resend_ordered(own, earlier.row, earlier.attempts[-1].started_at)


def is_repeat_wanted(own: Operation, earlier: Operation) -> bool:
    """Whether a person ordered a resend when the earlier effect was on record already."""
    first_seen = earlier.observations.filter(kind=Observation.EFFECT).earliest("id")
    return _is_resend_ordered(own, earlier, first_seen.observed_at)


def _is_resend_ordered(own: Operation, earlier: Operation, since: datetime) -> bool:
    """Whether a person has said to send this work again, at that time or later."""
    about_it = Q(operation=earlier) | Q(run_id=own.run_id, operation__step_name=own.step_name)
    return Decision.objects.filter(about_it, action=Action.RESEND, decided_at__gte=since).exists()
