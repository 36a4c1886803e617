"""`audit`, `export` and `verify`."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from django.core.management.base import CommandError
from rich.console import RenderableType

from durable_agent import access
from durable_agent.evidence import keys
from durable_agent.evidence.exports import with_summary
from durable_agent.evidence.ledger import Ledger, marked
from durable_agent.management import filters, lookup
from durable_agent.management.drawing import line
from durable_agent.management.evidence import audit, verify
from durable_agent.management.output import Output, Report
from durable_agent.management.streams import pour
from durable_agent.management.verbs.base import Verb
from durable_agent.models import paging, visibility
from durable_agent.reports import evidence_rows, verification
from durable_agent.reports.documents import Document
from durable_agent.rules import permissions
from durable_agent.store import receipts
from durable_agent.text import count


class Audit(Verb):
    __doc__ = audit.HELP

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", nargs="?", metavar="FILE", help=_or_live(audit.FILE_HELP))
        filters.add_arguments(parser)

    def run(self, options: Namespace, output: Output) -> Report:
        if options.file is None:
            ledger = Ledger.of(evidence_rows.ledger_rows(filters.runs(options)))
            return _written(audit.of_ledger(ledger, output))
        _refuse_filters(options, "a file")
        return _written(audit.of_file(options.file, output))


class Export(Verb):
    """Write the ledger, the receipts, the public keys, or the payload of one operation."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("what", choices=["ledger", "receipts", "keys", "disclosure"])
        parser.add_argument("operation", nargs="?", metavar="OPERATION", help="For a disclosure.")
        filters.add_arguments(parser)

    def run(self, options: Namespace, output: Output) -> Report:
        if (options.what == "disclosure") != (options.operation is not None):
            raise CommandError(
                "A disclosure, and no other export, takes an operation's id. "
                "Write `export disclosure OPERATION`."
            )
        pour((f"{text}\n" for text in self._lines(options)), output.stdout)
        return _written()

    def _lines(self, options: Namespace) -> Iterable[str]:
        if options.what == "ledger":
            rows = marked(evidence_rows.ledger_rows(filters.runs(options)))
            return map(json.JSONEncoder(separators=(",", ":")).encode, rows)
        if options.what == "receipts":
            runs, at = filters.runs(options), receipts.timestamp(datetime.now(UTC))
            chosen = evidence_rows.receipts(runs)
            is_filtered = bool(filters.given(options)) or visibility.is_limited(
                lookup.acting(options)
            )
            return with_summary(chosen, keys.signer(), at=at, is_filtered=is_filtered)
        _refuse_filters(options, f"`export {options.what}`")
        if options.what == "disclosure":
            access.require(user := lookup.acting(options), permissions.VIEW_PAYLOAD)
            disclosure = evidence_rows.disclosure(lookup.operation(options.operation, user))
            return [json.dumps(dict(disclosure), indent=2)]
        listed = [{"id": name, "pem": keys.to_pem(key)} for name, key in keys.trusted().items()]
        if options.json:
            return [json.dumps({"keys": listed}, indent=2)]
        return [key["pem"].rstrip() for key in listed]


class Verify(Verb):
    """Check receipts: their signatures, their chains, and that the rows say what they say."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", nargs="?", metavar="FILE", help=_or_live(verify.FILE_HELP))
        parser.add_argument("--keys", metavar="FILE", help=f"{verify.KEYS_HELP} Default: our own.")
        verify.add_arguments(parser)
        filters.add_arguments(parser)

    def run(self, options: Namespace, output: Output) -> Report:
        trusted = keys.trusted() if options.keys is None else verify.read_keys(options.keys)
        if options.file is not None:
            _refuse_filters(options, "a file")
            return verify.report(options, trusted)
        if options.disclosure is not None or options.require_closed:
            raise CommandError(
                "--disclosure and --require-closed check a file of receipts. "
                "Write one with `manage.py durable export receipts`, and name it."
            )
        found: Document = {"runs": 0, "receipts": 0, "failed_runs": 0, "problems": []}
        runs = evidence_rows.owing_receipts(filters.runs(options))
        with output.progress("Verifying", runs.count()) as advance:
            for run in paging.each(runs, evidence_rows.BATCH):
                problems, signed = verification.problems(run, trusted), run.receipts.count()
                found["runs"] += bool(signed or problems)
                found["receipts"] += signed
                if problems:
                    found["failed_runs"] += 1
                    if found["failed_runs"] <= verify.MAX_LISTED:
                        found["problems"].append({"run": str(run.id), "findings": problems})
                advance(1)
        failed = found["failed_runs"]
        alarm = f"The receipts of {count(failed, 'run')} do not verify." if failed else None
        return Report({"ok": not failed, **found}, _view(found), alarm)


def _view(found: Document) -> Iterator[RenderableType]:
    for problem in found["problems"]:
        yield line(f"Run {problem['run']}", "bold red")
        yield from (line(f"  {finding}") for finding in problem["findings"])
    if unlisted := found["failed_runs"] - len(found["problems"]):
        yield line(f"And {count(unlisted, 'more run')}.")
    checked = f"Checked {count(found['receipts'], 'receipt')} of {count(found['runs'], 'run')}"
    yield line(f"{checked}.") if found["failed_runs"] else line(f"{checked}: all verify.", "green")


def _or_live(help_text: str) -> str:
    return f"{help_text} Default: the database."


def _refuse_filters(options: Namespace, subject: str) -> None:
    if filters.given(options):
        raise CommandError(
            f"Filters choose runs in the database, and do not apply to {subject}. Leave them out."
        )


def _written(alarm: str | None = None) -> Report:
    return Report({}, [], alarm, is_written=True)
