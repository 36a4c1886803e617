"""`erase`: one run, the runs that filters choose, or everything about a customer."""

import shlex
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from uuid import UUID

from django.core.management.base import CommandError
from django.db.models import Q
from rich.console import RenderableType

from durable_agent import api, conf
from durable_agent.bulk.acts import Act, one_by_one
from durable_agent.management import filters, lookup
from durable_agent.management.drawing import command, heading, line
from durable_agent.management.output import Output, Report
from durable_agent.management.verbs.many import OnRuns, check_one_or_many
from durable_agent.models import Run
from durable_agent.reports import documents, erasures
from durable_agent.reports.erasures import Row, Siblings
from durable_agent.reports.filters import Filters
from durable_agent.reports.viewers import Viewer
from durable_agent.retention import customers, erasure
from durable_agent.retention.customers import Family, Request
from durable_agent.rules import permissions
from durable_agent.text import count, storable

MAX_NAMED = 5


class Erase(OnRuns):
    """Remove runs' payloads for good, or with --about a customer's. Receipts still verify.

    `--about` also has the site clear its own rows. It takes no other filter but `--label`, has no
    limit unless you give one, and exits 1 while a run stays.
    """

    act = Act(
        "erase",
        "Erased",
        Run,
        permissions.ERASE,
        Q(parent=None, erased_at=None),
        "unerased and without a parent",
        lambda run, order: api.erase(run, user=order.user),
        one_by_one(erasure.check),
    )

    def run(self, options: Namespace, output: Output) -> Report:
        if options.about:
            return _erase_customer(options, output)
        user = lookup.acting(options)
        siblings = Siblings.of(self._chosen(options, user), user)
        report = super().run(options, output)
        document = {**report.document, "other_runs": len(siblings.run_ids)}
        return replace(report, document=document, view=[*report.view, *_left(siblings, user)])

    def _chosen(self, options: Namespace, user: Any) -> list[UUID]:
        check_one_or_many(options, options.run, "RUN")
        if options.run is not None:
            return [lookup.run(options.run, user).pk]
        batch = self.act.batch(filters.runs(options), options.limit or conf.BULK_LIMIT())
        return [run.pk for run in batch.rows]

    def one(self, run: Run, user: Any, output: Output) -> Report:
        api.erase(run, user=user)
        run.refresh_from_db()
        return Report(documents.run(run, Viewer(user)), [line(f"{run} is erased.")])


def _left(siblings: Siblings, user: Any) -> Iterator[RenderableType]:
    if not siblings.sentence:
        return
    yield line(f"{siblings.sentence} To see what erasing the customer would do:", "yellow")
    about = siblings.about if Viewer(user).sees_payloads else ["IDENTIFIER"]
    yield from (command(f"erase --about={shlex.quote(one)} --dry-run") for one in about[:MAX_NAMED])


def _erase_customer(options: Namespace, output: Output) -> Report:
    request = _request(options)
    found = customers.survey(request, options.limit)
    going = list(erasures.rows(request, found.going))
    related = customers.related(request, found.members)
    leads = erasures.leads(request, found.members)
    failure, is_complete = None, None
    if options.dry_run:
        erased, kept = customers.members_of(found.going), found.staying
    else:
        if not options.yes:
            runs = count(len(customers.members_of(found.going)), "run")
            output.confirm(f"erase {runs} and the site's rows of the customer", map(_said, going))
        with output.progress("Erasing", len(found.going)) as advance:
            erased, is_complete, failure = customers.carry_out(request, _each(found.going, advance))
        kept = customers.survey(request, ignored=erased).families
    gone = set(erased)
    going = [row for row in going if row.run.pk in gone]
    staying = list(erasures.rows(request, kept))
    document = {
        "dry_run": options.dry_run,
        "complete": bool(is_complete),
        "erased": len(erased),
        "runs": [_document(row) for row in going],
        "kept": [{**_document(row), **_why(row)} for row in staying],
        "beyond_limit": found.is_cut,
        "related": [str(pk) for pk in related],
        "other_identifiers": leads,
        "error": failure and str(failure),
    }
    site = erasures.about_the_site(request, is_complete=is_complete)
    view = _view(document, going, staying, site)
    return Report(document, view, _alarm(document, len(customers.members_of(kept))))


def _request(options: Namespace) -> Request:
    given = filters.given(Namespace(**{**vars(options), "about": None, "label": None}))
    labels = dict(options.label or ())
    if options.run is not None or given != Filters() or len(labels) < len(set(options.label or ())):
        raise CommandError(
            "--about erases all of a customer's runs, so it takes no RUN, and no filter but "
            "--label, once for each name, as for a tenant."
        )
    return Request.of(options.about, lookup.acting(options), labels)


def _each(families: Iterable[Family], advance: Callable[[int], None]) -> Iterator[Family]:
    for family in families:
        yield family
        advance(1)


def _document(row: Row) -> dict[str, Any]:
    return {"id": str(row.run.pk), "children": row.children, "also_about": row.others}


def _why(row: Row) -> dict[str, Any]:
    return {"reason": row.need, "because": row.because, "see": row.cause and str(row.cause.pk)}


def _alarm(document: dict[str, Any], kept: int) -> str | None:
    if document["error"]:
        return str(document["error"])
    if document["dry_run"]:
        return f"{count(kept, 'run')} would stay." if kept else None
    if document["complete"] and not kept:
        return None
    if not kept:
        return "The customer's runs are erased, but not all of the site's own rows."
    return f"The customer is not erased yet, with {count(kept, 'run')} left. Run this again."


def _view(
    document: dict[str, Any], going: Sequence[Row], staying: Sequence[Row], site: str
) -> Iterator[RenderableType]:
    runs = count(document["erased"], "run")
    yield line(f"Would erase {runs}." if document["dry_run"] else f"Erased {runs}.", "bold")
    yield from (line(f"  {_said(row)}") for row in going)
    if document["beyond_limit"]:
        yield line("--limit left out more.", "bold yellow")
    yield line(site)
    if staying:
        yield heading("These runs stay")
    for row in staying:
        yield line(f"  {_said(row)}")
        yield line(f"    {row.because}{f' See {row.cause.pk}.' if row.cause else ''}", "yellow")
    if leads := document["other_identifiers"]:
        yield heading("Further runs have these identifiers. Add those that are this customer's")
        for text, number in leads.items():
            yield line(f"  --about={shlex.quote(text)}  ({count(number, 'run')})")
    if document["related"]:
        yield heading("Related runs")
        yield line(f"  These {erasures.RELATED}")
        yield from (line(f"  {pk}") for pk in document["related"])
    yield heading("What always stays")
    yield from (line(f"  {one}") for one in erasures.ALWAYS_STAYS)
    yield heading("What no erasure reaches")
    yield from (line(f"  {one}") for one in erasures.OUT_OF_REACH)


def _said(row: Row) -> str:
    parts = [row.run.state, storable(row.run.title, 100)]
    if row.children:
        parts.append(f"with {count(row.children, 'child run')}")
    if row.others:
        more = f" and {len(row.others) - MAX_NAMED:,} more" if row.others[MAX_NAMED:] else ""
        parts.append(f"also about {', '.join(row.others[:MAX_NAMED])}{more}")
    return f"{row.run.pk}  " + "  ".join(parts).replace("\n", "\\n")
