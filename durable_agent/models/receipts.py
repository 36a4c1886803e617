"""Signed receipts."""

from django.db import models

from durable_agent.evidence.receipts import ReceiptKind
from durable_agent.models import indexes
from durable_agent.models.base import Table, choices
from durable_agent.models.ledger import Operation
from durable_agent.models.runs import Run


class Receipt(Table):
    """One signed statement about a run. The envelope is the evidence, and the rest only finds it.

    Attributes:
        run (Run): The run in whose chain of receipts it is.
        operation (Operation | None): The operation that it is about. A closing receipt has none.
        sequence (int): Its place in the chain.
        kind (str): `intent`, `decision`, `outcome`, `resolution`, `observation` or `closing`.
        envelope (str): The signed statement, as JSON.
        hash (str): The hash by which the next receipt names it.
        created_at (datetime): When it was signed.
    """

    run = models.ForeignKey(Run, models.PROTECT, related_name="receipts", db_index=False)
    operation = models.ForeignKey(Operation, models.PROTECT, null=True, related_name="receipts")
    sequence = models.PositiveIntegerField()
    kind = models.CharField(max_length=16, choices=choices(ReceiptKind))
    envelope = models.TextField()
    hash = models.CharField(max_length=64)
    created_at = models.DateTimeField()

    class Meta:
        default_permissions = ("view",)
        ordering = ["run_id", "sequence"]
        indexes = indexes.RECEIPT
        constraints = [
            models.UniqueConstraint(fields=["run", "sequence"], name="durable_receipt_sequence")
        ]

    def __str__(self) -> str:
        return f"{self.kind} receipt {self.sequence} of {self.run_id}"
