"""`pause` and `unpause`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Collection

from durable_agent import api
from durable_agent.management import lookup
from durable_agent.management.drawing import line
from durable_agent.management.output import Output, Report
from durable_agent.management.verbs.base import Verb
from durable_agent.rules.gate import EVERY_CHANNEL
from durable_agent.store import pauses


class Pause(Verb):
    """Stop paid calls and sends at once, with no deploy."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("channel", nargs="?", metavar="CHANNEL", help="Default: every channel.")

    def run(self, options: Namespace, output: Output) -> Report:
        name = EVERY_CHANNEL if options.channel is None else options.channel
        warning = api.pause(name, user=lookup.acting(options))
        return _report(name, f"Paused {_named([name])}.", warning)


class Unpause(Verb):
    """Lift a pause."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("channel", nargs="?", metavar="CHANNEL", help="Default: every pause.")

    def run(self, options: Namespace, output: Output) -> Report:
        name = EVERY_CHANNEL if options.channel is None else options.channel
        before = set(pauses.paused())
        warning = api.unpause(name, user=lookup.acting(options))
        left = set(pauses.paused())
        done = f"Lifted the pause on {_named(before - left)}." if before - left else None
        if left and EVERY_CHANNEL not in left:
            warning = " ".join(filter(None, [warning, f"Still paused: {_named(left)}."]))
        return _report(name, done if before else "Nothing was paused.", warning)


def _report(name: str, done: str | None, warning: str | None) -> Report:
    document = {"channel": name, "paused": sorted(pauses.paused()), "warning": warning}
    said = [(done, ""), (warning, "bold yellow")]
    return Report(document, [line(text, style) for text, style in said if text])


def _named(names: Collection[str]) -> str:
    return "every channel" if EVERY_CHANNEL in names else ", ".join(map(repr, sorted(names)))
