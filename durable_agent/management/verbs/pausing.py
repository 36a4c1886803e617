"""`pause` and `unpause`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Collection

from durable_agent import api
from durable_agent.management import lookup
from durable_agent.management.drawing import line
from durable_agent.management.output import Output, Report
from durable_agent.management.verbs.base import Verb
from durable_agent.models import Operation
from durable_agent.rules.gate import EVERY_CHANNEL
from durable_agent.rules.states import IN_LEDGER
from durable_agent.steps.spec import find_spec
from durable_agent.store import pauses
from durable_agent.text import storable


class Pause(Verb):
    """Stop paid calls and sends at once, with no deploy."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("channel", nargs="?", metavar="CHANNEL", help="Default: every channel.")

    def run(self, options: Namespace, output: Output) -> Report:
        name = EVERY_CHANNEL if options.channel is None else options.channel
        # First: nothing that goes wrong below may keep a pause from holding.
        api.pause(name, user=lookup.acting(options))
        warning = None if name == EVERY_CHANNEL else _doubt_about(name)
        return _report(name, f"Paused {_named([name])}.", warning)


class Unpause(Verb):
    """Lift a pause."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("channel", nargs="?", metavar="CHANNEL", help="Default: every pause.")

    def run(self, options: Namespace, output: Output) -> Report:
        name = EVERY_CHANNEL if options.channel is None else options.channel
        before = set(pauses.paused())
        api.unpause(name, user=lookup.acting(options))
        left = set(pauses.paused())
        if lifted := before - left:
            done = f"Lifted the pause on {_named(lifted)}."
        else:
            done = f"{name!r} had no pause of its own." if before else "Nothing was paused."
        warning = f"Still paused: {_named(left)}." if left else None
        if EVERY_CHANNEL in left:
            warning = (
                f"Every channel is still paused, {name!r} too. "
                "To lift that, run `manage.py durable unpause` with no name."
            )
        return _report(name, done, warning)


def _report(name: str, done: str, warning: str | None) -> Report:
    document = {"channel": name, "paused": sorted(pauses.paused()), "warning": warning}
    return Report(document, [line(done), *([line(warning, "bold yellow")] if warning else [])])


def _named(names: Collection[str]) -> str:
    return "every channel" if EVERY_CHANNEL in names else ", ".join(map(repr, sorted(names)))


def _doubt_about(name: str) -> str | None:
    try:
        known = _channels_in_use()
    except Exception as error:  # Such as a task module that does not import.
        return f"The pause holds, but its name could not be checked: {error!r}."
    if name in known:
        return None
    listed = f"The channels are {storable(', '.join(known), 500)}." if known else ""
    advice = [lookup.did_you_mean(name, known) or listed, "With no name, `pause` stops them all."]
    return " ".join(
        [f"No task or operation uses {name!r}, so this may stop nothing.", *filter(None, advice)]
    )


def _channels_in_use() -> list[str]:
    """A task whose channel is a function is known by the operations that it has made."""
    declared = {
        spec.channel if isinstance(spec.channel, str) and spec.channel else name
        for name in lookup.task_names()
        if (spec := find_spec(name)) and spec.kind in IN_LEDGER
        if not callable(spec.channel)
    }
    calls = Operation.objects.calls()
    return sorted(declared.union(calls.values_list("channel", flat=True).distinct()))
