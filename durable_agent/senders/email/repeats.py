"""Telling the copies of a message apart. They share a Message-ID, but each is an effect."""

from uuid import UUID

from durable_agent.rules.states import WITHOUT_EFFECT


def number_of(operation_id: str, attempt: int) -> int | None:
    """Return the attempt's number if an earlier one may have arrived too, and otherwise None.

    It reads only what cannot change once the attempt has begun. So the number is the same whenever
    it is asked for, and one copy never gets two ids.
    """
    if attempt <= 1:
        return None
    from durable_agent.models import Attempt  # Settings may import this package.

    attempts = list(Attempt.objects.filter(operation=UUID(operation_id), number__lte=attempt))
    if all(one.key_expires_at and one.settles_at <= one.key_expires_at for one in attempts):
        return None  # Under one provider key, every success is the same effect.
    is_in_doubt = any(one.lost_at or one.reported not in WITHOUT_EFFECT for one in attempts[:-1])
    return attempt if is_in_doubt else None
