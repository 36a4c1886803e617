"""`prune`, `reencrypt` and `reindex`."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from typing import Any

from django.core.management.base import CommandError
from django.utils.module_loading import import_string
from rich.console import RenderableType

from durable_agent.codec import cipher
from durable_agent.management import filters
from durable_agent.management.drawing import line
from durable_agent.management.output import Output, Report
from durable_agent.management.verbs.base import DRY_RUN_HELP, Verb
from durable_agent.models import Run
from durable_agent.retention import reindexing, rekeying, removal
from durable_agent.retention.erasure import Need
from durable_agent.retention.pruning import Terms
from durable_agent.text import count

_KEPT_BECAUSE = {
    Need.UNFINISHED: "a child has not ended",
    Need.UNREPORTED: "an end is not reported to Celery yet",
    Need.UNRESOLVED: "an operation is unknown or disputed",
    Need.SHARED: "an unfinished run shares a business key",
    Need.STARTED: "a run that it started has not ended",
    Need.FAILED: "failed, so it can still be resumed. --failed prunes it",
    Need.RECENT: "a child ended since",
    Need.BUSY: "something else was changing it",
}


class Prune(Verb):
    """Remove runs that ended long ago. Their keys still hold, and their receipts stay."""

    takes_user = False

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("--older-than", type=filters.age, required=True, metavar="AGE", help="Such as 90d.")
        add("--failed", action="store_true", help="Failed runs too, which then cannot be resumed.")
        add("--dry-run", action="store_true", help=DRY_RUN_HELP)
        filters.add_arguments(parser)

    def run(self, options: Namespace, output: Output) -> Report:
        terms, dry_run = Terms(options.older_than.total_seconds(), options.failed), options.dry_run
        pruned = tombstones = 0
        kept: Counter[Need] = Counter()
        with output.progress("Pruning", None) as advance:
            for batch in removal.prune(filters.runs(options), terms, dry_run=dry_run):
                pruned, tombstones = pruned + batch.runs, tombstones + batch.tombstones
                kept += batch.kept
                advance(batch.runs)
        said = f"{'Would prune' if dry_run else 'Pruned'} {count(pruned, 'run')}"
        leaving = f", leaving {count(tombstones, 'tombstone')}" if tombstones else ""
        view = [line(f"{said}{leaving}.")]
        view += [line(f"Kept {count(n, 'run')}: {_KEPT_BECAUSE[why]}.") for why, n in kept.items()]
        counts = {"pruned": pruned, "tombstones": None if dry_run else tombstones}
        return Report({"dry_run": dry_run, **counts, "kept": dict(kept)}, view)


class Reencrypt(Verb):
    """Bring every stored value under the first encryption key, and say which keys can go."""

    takes_user = False

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--dry-run", action="store_true", help="Only say what is left to do.")

    def run(self, options: Namespace, output: Output) -> Report:
        if not (keys := cipher.key_ids()):
            raise CommandError(
                "DURABLE_AGENT['ENCRYPTION_KEYS'] is empty, so there is no key to encrypt with. "
                "Set it in every process first."
            )
        with output.progress("Encrypting", None) as advance:
            for rows in () if options.dry_run else rekeying.reencrypt():
                advance(rows)
        left = rekeying.left()
        unused = [key for key in keys[1:] if key != keys[0] and not left[key]]
        document = {"dry_run": options.dry_run, "keys": keys, "left": dict(left), "unused": unused}
        alarm = f"Not under the first key yet: {count(left.total(), 'value')}." if left else None
        return Report(document, _keys(keys, left), alarm)


class Reindex(Verb):
    """Make the runs from version 0.1.0 findable by their customers, for search and erasure."""

    takes_user = False

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("--using", metavar="FUNCTION", help="The dotted path of one from a run to its about.")
        add("--all", action="store_true", help="Every run, as after giving a task an about=.")
        add("--force", action="store_true", help="Count a run as done even if it has a problem.")

    def run(self, options: Namespace, output: Output) -> Report:
        try:
            about_run = import_string(options.using) if options.using else None
        except ImportError as error:
            raise CommandError(f"--using names no function: {error}.") from None
        runs = Run.objects.all() if options.all else Run.objects.unindexed()
        read = nameless = 0
        problems: dict[str, dict[str, Any]] = {}
        with output.progress("Reindexing", None) as advance:
            for one in reindexing.reindex(runs, about_run, force=options.force):
                read, nameless = read + 1, nameless + (not one.names_somebody)
                for said in one.problems:
                    first = {"problem": said, "runs": 0, "example": str(one.run_id)}
                    problems.setdefault(said, first)["runs"] += 1
                advance(1)
        left = Run.objects.unindexed().count()
        found = list(problems.values())
        document = {"read": read, "naming_nobody": nameless, "problems": found, "left": left}
        alarm = None
        if left or (problems and not options.force):
            alarm = (
                "Some runs are not indexed. Mend their problems and run this again, or erase "
                "them. --force accepts that they may not be found by their customers."
            )
        return Report(document, _reindexed(document), alarm)


def _reindexed(document: dict[str, Any]) -> Iterator[RenderableType]:
    yield line(f"Read {count(document['read'], 'run')}.")
    if nameless := document["naming_nobody"]:
        yield line(
            f"No customer is known for {count(nameless, 'run')}, which no erasure by customer will "
            "reach. To name theirs, run this with --all --using FUNCTION.",
            "yellow",
        )
    for one in document["problems"]:
        runs = f"{count(one['runs'], 'run')}, such as {one['example']}"
        yield line(f"{one['problem']} ({runs})", "bold red")


def _keys(keys: list[str], left: Counter[str]) -> Iterator[RenderableType]:
    if not left:
        yield line(f"Every value is under the first key, {keys[0]}.")
    for place, key in enumerate(keys[1:], 2):
        if left[key]:
            yield line(f"Keep key {place}, {key}: it holds {count(left[key], 'value')}.", "yellow")
        elif key != keys[0]:
            yield line(f"Key {place}, {key}, is unused: it can go once no process has it first.")
    for key, number in left.items():
        if key == rekeying.UNENCRYPTED:
            yield line(f"Not encrypted: {count(number, 'value')}.", "yellow")
        elif key not in keys:
            missing = f"The key {key} is missing, and holds {count(number, 'value')}."
            yield line(f"{missing} Add it to ENCRYPTION_KEYS.", "bold red")
