"""A page of a run's timeline, laid out: each entry's bar on one scale, and where days begin."""

from dataclasses import dataclass
from datetime import date, datetime

from django.utils import timezone

from durable_agent import db
from durable_agent.models import Run
from durable_agent.reports import timeline
from durable_agent.reports.spending import Bill, Spend
from durable_agent.reports.timeline import Entry, Span
from durable_agent.reports.windows import Window

# The last few results are open, and the others one click away.
UNFOLDED = 3


@dataclass(frozen=True)
class Line:
    entry: Entry
    new_day: date | None
    left: str  # Percentages, as text so that no locale puts a comma in them.
    width: str
    is_folded: bool
    spend: Spend | None

    @property
    def template(self) -> str:
        return f"admin/durable_agent/run/entries/{self.entry.kind}.html"


@dataclass(frozen=True)
class Layout:
    lines: list[Line]
    scale: Span


def layout(run: Run, page: Window[Entry], bill: Bill) -> Layout:
    """The run's start opens the earliest page, and how it stands now closes the latest."""
    entries, present = list(page.rows), timeline.present(run)
    if page.page == page.pages:
        entries.insert(0, Entry("start", run, run.created_at))
    if page.page == 1:
        parked = Span(run.parked_at, present) if run.reason and run.parked_at else None
        entries.append(Entry("end", run, present, parked))
        entries.sort(key=lambda entry: entry.at > present)  # Late evidence follows the end.
    spans = [entry.span or Span(entry.at, entry.at) for entry in entries]
    scale = Span(min(span.start for span in spans), max(span.end for span in spans))
    unfolded = [entry for entry in entries if entry.kind == "step"][-UNFOLDED:]
    days = [_day(entry.at) for entry in entries]
    lines = [
        Line(
            entry,
            new_day=day if day != day_before else None,
            left=_share(Span(scale.start, span.start), scale),
            width=_share(span, scale),
            is_folded=page.page > 1 or entry not in unfolded,
            spend=_spend(entry, bill),
        )
        for entry, span, day, day_before in zip(entries, spans, days, [None, *days], strict=False)
    ]
    return Layout(lines, scale)


def _spend(entry: Entry, bill: Bill) -> Spend | None:
    if entry.kind == "attempt":
        return bill.of_attempt(entry.row)
    return bill.of_step(entry.row.position) if entry.kind == "step" else None


def _day(moment: datetime) -> date:
    return timezone.localtime(db.aware(moment)).date()


def _share(part: Span, whole: Span) -> str:
    return f"{100 * part.seconds / (whole.seconds or 1):.2f}%"
