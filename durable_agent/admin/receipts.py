"""Receipts: what each one states, and whether it and its run's chain verify."""

from django.db.models import Max
from django.http import HttpRequest

from durable_agent.admin import shared
from durable_agent.admin.base import PageContext
from durable_agent.admin.lists.receipts import ReceiptList
from durable_agent.models import Receipt
from durable_agent.reports import statements
from durable_agent.reports.verification import flaw

NEIGHBOURS = 10


class ReceiptAdmin(ReceiptList):
    page_related = ("run", "operation")
    stylesheets = shared.STYLESHEETS

    def page_context(self, request: HttpRequest, receipt: Receipt) -> PageContext:
        viewer = shared.viewer_of(self, request, receipt.run)
        statement, is_whole = statements.as_shown(receipt.envelope, viewer)
        near = (receipt.sequence - NEIGHBOURS, receipt.sequence + NEIGHBOURS)
        neighbours = receipt.run.receipts.filter(sequence__range=near)
        return {
            "title": f"Receipt {receipt.sequence}: {receipt.kind}",
            "statement": statement,
            "is_whole": is_whole,
            "flaw": flaw(receipt),
            "receipts": shared.receipts(neighbours, 2 * NEIGHBOURS + 1).rows,
            "total": Receipt.objects.filter(run=receipt.run_id).aggregate(last=Max("sequence"))[
                "last"
            ],
            **shared.chain(receipt.run, viewer),
        }
