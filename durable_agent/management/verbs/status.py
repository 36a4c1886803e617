"""`status`."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from django.db.models import Count, QuerySet
from rich.console import RenderableType

from durable_agent.management import drawing, in_flight, lookup, pages
from durable_agent.management.drawing import facts, heading, line
from durable_agent.management.output import Output, Report
from durable_agent.management.verbs.base import Verb
from durable_agent.models import Operation, Run
from durable_agent.reports import channels, documents, family, needs, review_queue, times
from durable_agent.reports.documents import Document
from durable_agent.reports.liveness import liveness
from durable_agent.reports.viewers import Viewer
from durable_agent.rules.gate import EVERY_CHANNEL, OPEN
from durable_agent.rules.states import RunState
from durable_agent.store import pauses
from durable_agent.store.receipts import timestamp
from durable_agent.text import count

MAX_LISTED = 10

_NO_PAUSE = ("paused", "nothing")


class Status(Verb):
    """Show runs, workers and what needs a person. Exits 1 if anything but a review does.

    That is a blocked run, an unknown outcome, a dispute, or an approved send that has been stuck
    for 30 minutes. Dead workers are for `health` to report in its exit code.
    """

    def run(self, options: Namespace, output: Output) -> Report:
        viewer = Viewer(lookup.acting(options))
        approvals = review_queue.waiting()
        blocked = Run.objects.filter(state=RunState.BLOCKED).order_by("pk")
        unknown = Operation.objects.left_unknown().order_by("pk")
        disputed = Operation.objects.disputed().order_by("pk")
        paused, flag = _paused(viewer), viewer.fleet.flag
        status: Document = {
            **_counts(viewer),
            **_signs_of_life(viewer),
            "versions": in_flight.versions(viewer),
            "unknown_tasks": in_flight.unknown_tasks(viewer),
            "approvals": _head(
                approvals.defer("content_json", "preview_json"), documents.approval_in_brief, viewer
            ),
            "blocked": _head(blocked.defer(*family.LARGE_COLUMNS), documents.run, viewer),
            "unknown": _head(unknown, documents.operation, viewer),
            "disputed": _head(disputed, documents.operation, viewer),
            "stuck": _stuck(viewer),
            "sending_enabled": flag.lets_sends_go,
            "sending": {"state": flag.state, "detail": flag.sentence},
            "paused": sorted(paused),
            "outages": sorted(name for name, by_outage in paused.items() if by_outage),
        }
        nouns = {"blocked": "blocked run", "unknown": "unknown outcome", "disputed": "dispute"}
        found = [count(status[k]["count"], noun) for k, noun in nouns.items() if status[k]["count"]]
        if status["stuck"]["overdue"]:
            found.append(count(status["stuck"]["count"], "stuck send"))
        alarm = f"A person is needed for {' and '.join(found)}." if found else None
        return Report({"ok": not found, **status}, _view(status, viewer), alarm)


def _counts(viewer: Viewer) -> Document:
    runs = {state.value: 0 for state in RunState}
    reasons: dict[str, dict[str, int]] = {RunState.WAITING: {}, RunState.BLOCKED: {}}
    visible = viewer.limit(Run.objects.all())
    groups = visible.values_list("state", "reason").annotate(Count("pk")).order_by("reason")
    for state, reason, number in groups:
        runs[state] += number
        if reason:
            reasons[state][reason] = number
    return {"runs": runs, "reasons": reasons}


def _signs_of_life(viewer: Viewer) -> Document:
    alive = liveness(viewer.fleet)
    if viewer.is_limited:  # Hosts and queues serve other people's runs too.
        return {"workers": None, "problems": alive.problems_for(viewer)}
    workers = [
        {
            "hostname": one.hostname,
            "queues": one.queues,
            "sweeping": one.is_sweeping,
            "send_enabled": one.send_enabled,
        }
        for one in alive.fleet.workers
    ]
    return {"workers": workers, "problems": alive.problems}


def _head(rows: QuerySet[Any], describe: Callable[..., Document], viewer: Viewer) -> Document:
    rows = viewer.limit(rows)
    return {"count": rows.count(), "first": [describe(row, viewer) for row in rows[:MAX_LISTED]]}


def _stuck(viewer: Viewer) -> Document:
    sends = needs.STUCK_SENDS.rows(viewer)
    ids = list(sends.order_by("run_id").values_list("run", flat=True)[:MAX_LISTED])
    runs = Run.objects.filter(pk__in=ids).defer(*family.LARGE_COLUMNS).order_by("pk")
    first = [documents.run(run, viewer) for run in runs]
    since = needs.ready_since(sends)
    return {
        "count": sends.count(),
        "since": since and timestamp(since),
        "overdue": needs.is_overdue(since, times.now()),
        "first": first,
    }


def _paused(viewer: Viewer) -> dict[str, bool]:
    """Return the paused channels that the viewer may know of, and whether an outage paused each.

    A channel may be named after a tenant, so a limited viewer gets only those that their runs use.
    """
    theirs = viewer.limit(Operation.objects.all())
    return {
        name: by_outage
        for name, by_outage in pauses.paused().items()
        if not viewer.is_limited or name == EVERY_CHANNEL or theirs.filter(channel=name).exists()
    }


def _view(status: Document, viewer: Viewer) -> Iterator[RenderableType]:
    yield line("Gate", "bold")
    yield facts(
        [
            ("flag", line(status["sending"]["detail"])),
            *(
                [("paused", _pause(name, status, viewer)) for name in status["paused"]]
                or [_NO_PAUSE]
            ),
        ]
    )
    if (workers := status["workers"]) is not None:
        yield heading(f"Workers: {len(workers):,}")
    for one in (workers or [])[:MAX_LISTED]:
        queues = ", ".join(one["queues"]) or "not connected to the broker"
        flag = one["send_enabled"]
        closed = "" if flag in (OPEN, None) else f"SEND_ENABLED is {flag}"
        notes = filter(None, [queues, "" if one["sweeping"] else "not sweeping", closed])
        yield line(f"  {one['hostname']}  {'  '.join(notes)}")
    for problem in status["problems"]:
        yield line(f"  {problem}", "bold red")
    yield heading(f"Runs: {sum(status['runs'].values()):,}")
    for state, total in status["runs"].items():
        for reason, number in (status["reasons"].get(state) or {None: total}).items():
            if number:
                yield line(f"  {number:>9,}  ") + drawing.state(state, reason)
    if not any(status["runs"].values()):
        yield line("  Call a durable task, or run `manage.py durable start TASK`.", "dim")
    yield from _code_in_use(status)

    yield _title("Approvals waiting", status["approvals"])
    for one in status["approvals"]["first"]:
        care = "  careful review" if one["careful"] else ""
        yield line(f"  {one['id']:>9}  run {one['run']}  {one['title']}{care}")
    if status["approvals"]["count"]:
        yield line("  `manage.py durable show RUN` gives the content and the digest.", "dim")

    yield _title("Stuck sends", status["stuck"])
    if since := status["stuck"]["since"]:
        yield line(f"  The oldest has been ready since {drawing.moment(since)}.")
    for one in status["stuck"]["first"]:
        yield facts([(one["id"], one["detail"] or one["halted"] or one["state"])])

    yield _title("Blocked runs", status["blocked"])
    for one in status["blocked"]["first"]:
        yield facts([(one["id"], one["detail"])])

    yield _title("Unknown outcomes", status["unknown"])
    for one in status["unknown"]["first"]:
        yield from pages.operation(one, with_run=True)

    yield _title("Disputes", status["disputed"])
    for one in status["disputed"]["first"]:
        if one["id"] in {other["id"] for other in status["unknown"]["first"]}:
            yield line(f"  {one['id']}  {one['dispute']}, shown above")
        else:
            yield from pages.operation(one, with_run=True)


def _code_in_use(status: Document) -> Iterator[RenderableType]:
    if status["versions"]:
        yield heading("Workflow versions in flight")
        rows = [
            (
                f"  {v['workflow']}",
                v["version"] or "none",
                f"{v['in_flight']:,}",
                f"{v['failed']:,}",
            )
            for v in status["versions"]
        ]
        yield drawing.table(("  workflow", "version", "runs", "failed"), rows, wraps="  workflow")
    if status["unknown_tasks"]:
        yield heading("Tasks that a worker lacks")
        for one in status["unknown_tasks"]:
            version = f", version {one['version']}" if "version" in one else ""
            yield line(f"  {one['runs']:>9,}  {one['task']}{version}")
        yield line("  These runs go on once a worker that has the task takes them.", "dim")


def _pause(name: str, status: Document, viewer: Viewer) -> RenderableType:
    if name in status["outages"]:
        outlook = viewer.fleet.why_no_wait_ends or "It probes its provider, and reopens by itself."
        cause = f"by an outage. {outlook}"
    else:
        cause = f"by a person. {channels.doubt_about(name, viewer) or ''}"
    return line(f"{'every channel' if name == EVERY_CHANNEL else name}, {cause}", "bold yellow")


def _title(title: str, head: Document) -> RenderableType:
    cut = f" (the first {len(head['first'])})" if head["count"] > len(head["first"]) else ""
    return heading(f"{title}: {head['count']:,}{cut}")
