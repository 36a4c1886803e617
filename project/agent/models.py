from django.db import models


class FollowUp(models.Model):
    """A further message from the customer, while the agent works on their ticket."""

    run_id = models.UUIDField(db_index=True, help_text="The run that is to read it.")
    text = models.TextField()
    received_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        ordering = ["pk"]

    def __str__(self) -> str:
        return f"Follow-up {self.pk}"


class RefundRequest(models.Model):
    """A refund that the agent asked for. It counts against its customer from that moment."""

    claim = models.CharField(max_length=200, unique=True)
    customer = models.CharField(max_length=320, db_index=True)
    run_id = models.UUIDField(null=True, help_text="The run that pays it, until that is settled.")
    usd = models.DecimalField(max_digits=12, decimal_places=4)
    is_declined = models.BooleanField(default=False)
    requested_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.claim
