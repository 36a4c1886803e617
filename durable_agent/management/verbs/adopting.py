"""`adopt`."""

from argparse import ArgumentParser, Namespace
from itertools import islice
from typing import Any

from django.core.management.base import CommandError
from django.db.models import Q

from durable_agent import access, api, conf
from durable_agent.evidence import keys
from durable_agent.management import filters, lookup
from durable_agent.management.drawing import line
from durable_agent.management.output import Output, Report
from durable_agent.management.verbs import many
from durable_agent.management.verbs.base import Verb
from durable_agent.models import visibility
from durable_agent.rules import permissions
from durable_agent.rules.states import FINAL
from durable_agent.runs import resolving
from durable_agent.runs.steering import MAY_GO_ON
from durable_agent.text import count


class Adopt(Verb):
    """Take over runs that started under a key which this site does not trust. Never on a copy.

    On a staging copy, the untrusted key is what prevents sending. So taking such runs needs `--yes`
    or a confirmation. `--restored` changes nothing if any run is under an untrusted key, unless you
    add `--untrusted`. It has no limit unless you give one, and a run that it leaves out may repeat
    a call.
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add(
            "--restored",
            action="store_true",
            help="After a restore from backup: the next paid call or send of every unfinished or "
            "failed run starts as unknown.",
        )
        add(
            "--untrusted",
            action="store_true",
            help="With --restored: also take over the runs of keys that this site does not trust.",
        )
        add(
            "--caught-up",
            action="store_true",
            help="Later, for restored runs that you have checked: they got no further before the "
            "restore, so their next calls are new.",
        )
        many.add_arguments(parser)

    def run(self, options: Namespace, output: Output) -> Report:
        access.require(user := lookup.acting(options), permissions.ADOPT)
        if options.caught_up:
            return _end_doubt(options, output, user)
        foreign = ~Q(signing_key_id__in=list(keys.trusted()))
        due = MAY_GO_ON if options.restored else ~Q(state__in=FINAL) & foreign
        runs = filters.runs(options).filter(due)
        found, untrusted = runs.count(), runs.filter(foreign).count()
        if options.restored and not options.untrusted:
            _refuse_if_any(untrusted)
            runs = runs.exclude(foreign)
        # A restore is not capped: each run that it left out could repeat a call.
        total = min(found, options.limit or (found if options.restored else conf.BULK_LIMIT()))
        left_out, beyond = visibility.runs(user).filter(due).count() - total, found - total
        if not options.dry_run:
            chosen = filters.one_by_one(runs)
            if untrusted and not options.yes:
                chosen = iter(list(chosen))  # Only those that the person is asked about.
                output.confirm(f"adopt {count(total, 'run')}, and make their calls from here", [])
            with output.progress("Adopting", total) as advance:
                most, total = (total if beyond else None), 0
                for run in islice(chosen, most):
                    adopted = api.adopt(run, restored=options.restored, user=user)
                    total += adopted.state not in FINAL or adopted.due_at is not None
                    advance(1)
        view = [line(_outcome(options, total, untrusted))]
        if options.restored and left_out > 0:
            risk = f"The filters left out {count(left_out, 'run')}, which may repeat a call."
            view.append(line(f"{risk} Adopt the rest before a worker starts.", "bold yellow"))
        if beyond:
            view.append(line(f"The limit left out {beyond:,} more.", "bold yellow"))
        counts = {"adopted": total, "untrusted": untrusted, "left_out": max(left_out, 0)}
        return Report({"dry_run": options.dry_run, "restored": options.restored, **counts}, view)


def _end_doubt(options: Namespace, output: Output, user: Any) -> Report:
    """Do `--caught-up`: the next calls of the chosen restored runs count as new, not as unknown."""
    if options.restored or options.untrusted:
        raise CommandError("--caught-up ends the doubt that --restored begins. Give it alone.")
    runs = filters.runs(options).filter(MAY_GO_ON, restored_at__isnull=False)
    found = runs.count()
    total = min(found, options.limit or conf.BULK_LIMIT())
    beyond = found - total
    if total and not options.dry_run:
        chosen = list(islice(filters.one_by_one(runs), total))
        if not options.yes:
            output.confirm(f"treat the next calls of {count(total, 'restored run')} as new", [])
        total = sum(resolving.caught_up(run, user) for run in chosen)
    verb = "Would mark" if options.dry_run else "Marked"
    view = [line(f"{verb} {count(total, 'restored run')} as caught up.")]
    if beyond:
        view.append(line(f"The limit left out {beyond:,} more.", "bold yellow"))
    return Report({"dry_run": options.dry_run, "caught_up": total, "left_out": beyond}, view)


def _refuse_if_any(untrusted: int) -> None:
    """Refuse `--restored` while any run is under an untrusted key.

    Adopting those runs would let a staging copy send. Skipping them would hide that they may repeat
    a call.
    """
    if untrusted:
        raise CommandError(
            f"Nothing was adopted: {count(untrusted, 'run')} started under a key that this site "
            "does not trust. If this database is a copy, as on staging, leave it so: those runs "
            "send nothing. If this is the real site, add that key to SECRET_KEY_FALLBACKS or "
            "TRUSTED_KEYS and run this again, or add --untrusted to take them over."
        )


def _outcome(options: Namespace, total: int, untrusted: int) -> str:
    said = f"{'Would adopt' if options.dry_run else 'Adopted'} {count(total, 'run')}"
    if not total:
        kind = "" if options.restored else " is under an untrusted key and"
        return f"{said}: no unfinished or failed run{kind} matches."
    if not options.restored:
        return f"{said} from untrusted keys. This site then makes their paid calls and sends."
    taken = f", {untrusted:,} from untrusted keys" if untrusted else ""
    return f"{said}{taken}. The next paid call or send of each then starts as unknown."
