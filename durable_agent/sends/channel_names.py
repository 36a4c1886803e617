"""Telling a mistyped channel from one that is in use.

A name is never refused, since a channel may be paused before the deploy that first uses it.
"""

from collections.abc import Collection, Mapping
from difflib import get_close_matches

from durable_agent import registry
from durable_agent.models import Attempt, Operation
from durable_agent.rules.gate import EVERY_CHANNEL
from durable_agent.rules.states import IN_LEDGER, OPEN_OPERATIONS
from durable_agent.sends.ledger import channel_index_key
from durable_agent.text import short_name, storable

_MAX_CALLS = 1_000
_MAX_OFFERED = 3


def doubt_about(name: str) -> str | None:
    return doubts([name]).get(name)


def doubts(names: Collection[str]) -> dict[str, str]:
    """A sentence for each of these names that is probably not the channel which was meant."""
    if not (names := [name for name in names if name != EVERY_CHANNEL]):
        return {}
    try:
        declared = _declared()
    except Exception as error:  # Such as a task module that does not import.
        return {name: f"The name {name!r} could not be checked: {error!r}." for name in names}
    known = {*declared.values(), *_of_latest_calls()}
    found = {}
    for name in names:
        attempts = Attempt.objects.filter(channel_hash=channel_index_key(name))
        if name not in known and not attempts.exists():
            found[name] = f"No task or operation uses {name!r}.{question(name, known, declared)}"
        elif twins := sorted(one for one in known - {name} if _plain(one) == _plain(name)):
            found[name] = f"{name!r} is another channel than {_either(twins)}."
    return found


def question(name: str, known: Collection[str], tasks: Mapping[str, str] | None = None) -> str:
    """A "Did you mean" with the nearest `known` names, or "". `tasks` has each task's channel."""
    typed, ordered = _plain(name), sorted(known)
    close = get_close_matches(typed, {_plain(one) for one in known})
    nearest = (
        [one for one in ordered if _plain(one) == typed]
        or [one for task, one in (tasks or {}).items() if typed in map(_plain, _names(task))]
        or [one for one in ordered if typed and typed in _plain(one)]
        or [one for near in close for one in ordered if _plain(one) == near]
    )
    return f" Did you mean {_either(nearest)}?" if nearest else ""


def _names(task: str) -> tuple[str, str]:
    return task, short_name(task)


def _plain(name: str) -> str:
    return name.strip().casefold()


def _either(names: list[str]) -> str:
    offered = list(dict.fromkeys(names))[:_MAX_OFFERED]
    return " or ".join(repr(storable(one, 200)) for one in offered)


def _declared() -> dict[str, str]:
    """Each task's channel. One that a function gives is left out."""
    return {
        task.name: spec.channel or task.name
        for task in registry.all_tasks()
        if (spec := getattr(task, "step_spec", None)) and spec.kind in IN_LEDGER
        if not callable(spec.channel)
    }


def _of_latest_calls() -> set[str]:
    names = Operation.objects.calls().order_by("-run_id").values_list("channel", flat=True)
    return {*names[:_MAX_CALLS], *names.filter(state__in=OPEN_OPERATIONS)[:_MAX_CALLS]}
