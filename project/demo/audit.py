"""The mail server's own record, held against what the site says that it did."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from io import StringIO
from uuid import UUID

from django.core.management import CommandError, call_command
from rich.table import Table
from rich.text import Text

from durable_agent.models import Approval, Observation
from project.demo.mailserver import MailServer
from project.demo.shift import Shift


@dataclass(frozen=True)
class Count:
    label: str
    found: int
    expected: int | None = None  # None for a count that is only of interest.

    @property
    def is_wrong(self) -> bool:
        return self.expected not in (None, self.found)


def of_mail(shift: Shift, mail: MailServer) -> list[Count]:
    ticket_of = dict(shift.tickets.values_list("run_id", "pk"))

    def tickets(run_ids: Iterable[UUID]) -> set[int | None]:
        return {ticket_of.get(run_id) for run_id in run_ids}

    decided = Approval.objects.filter(run__in=shift.runs, state="approved")
    approved = tickets(decided.values_list("run_id", flat=True))
    blocked = tickets(shift.runs.filter(state="blocked").values_list("pk", flat=True))
    copies = mail.copies()
    in_ledger = Observation.objects.filter(
        operation__run__in=shift.runs, operation__kind="send", kind=Observation.EFFECT
    )
    # A resend is named by its Message-ID, a # and a number.
    recorded = {ref.partition("#")[0] for ref in in_ledger.values_list("ref", flat=True) if ref}
    imagined = recorded - {arrival.message_id for arrival in mail.arrivals}
    return [
        Count("Arrived more than once", sum(number > 1 for number in copies.values()), 0),
        Count("Arrived without approval", len(copies.keys() - approved), 0),
        Count("Approved, but neither arrived nor blocked", len(approved - {*copies} - blocked), 0),
        Count("Recorded as sent, but never arrived", len(imagined), 0),
    ]


def of_receipts(shift: Shift) -> list[Count]:
    report = StringIO()
    with suppress(CommandError):  # It ends so if a run fails, which the report says too.
        call_command("durable", "verify", "--json", f"--label=demo={shift.name}", stdout=report)
    found = json.loads(report.getvalue())
    return [
        Count("Signed receipts checked", found["receipts"]),
        Count("Runs whose receipts do not verify", found["failed_runs"], 0),
    ]


def table(counts: Iterable[Count]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column()
    grid.add_column(justify="right", style="bold")
    grid.add_column()
    for count in counts:
        mark = Text("" if count.expected is None else "ok", "green")
        if count.is_wrong:
            mark = Text(f"WRONG: expected {count.expected:,}", "bold red")
        grid.add_row(count.label, f"{count.found:,}", mark)
    return grid
