"""Small rules of the gate that the admin and the commands share. `sends.gate` has the gate."""

from collections.abc import Mapping

from durable_agent import conf
from durable_agent.rules import causes
from durable_agent.rules.causes import Stop

EVERY_CHANNEL = "*"
OPEN = repr(True)


def pause_hold(channel: str, paused: Mapping[str, bool]) -> Stop | None:
    """A person's pause, if any. `paused` says of each paused channel whether an outage did that."""
    if EVERY_CHANNEL in paused:
        return causes.ALL_PAUSED()
    return causes.PAUSED(channel=channel) if paused.get(channel) is False else None


def flag_hold() -> Stop | None:
    """None only when the flag is `True` itself: `"false"` and `1` are truthy too."""
    return None if conf.SEND_ENABLED.raw() is True else causes.SENDING_CLOSED(found=flag_here())


def flag_here() -> str:
    """This process's `SEND_ENABLED`, as it is shown. Only `OPEN` lets a send go."""
    is_set = conf.SEND_ENABLED.name in conf.configured()
    return repr(conf.SEND_ENABLED.raw()) if is_set else "not set"


def valid_score(score: object) -> float | None:
    """The score as a number from 0 to 1, or None if it is anything else."""
    if isinstance(score, str | bytes):
        return None
    try:
        number = float(score)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number <= 1 else None
