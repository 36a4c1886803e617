from django.db import models


class Ticket(models.Model):
    """One message from a customer."""

    reference = models.CharField(max_length=200, blank=True, help_text="Its id at its source.")
    name = models.CharField(max_length=200, blank=True)
    email = models.TextField(blank=True)
    category = models.CharField(max_length=200, blank=True)
    text = models.TextField()
    run_id = models.UUIDField(unique=True, help_text="The run that answers it.")
    received_at = models.DateTimeField(auto_now_add=True)
    answered_at = models.DateTimeField(null=True, blank=True)

    def __str__(self) -> str:
        return f"Ticket {self.pk}"

    @property
    def reply_address(self) -> str:
        """Sample data has no addresses, and mail to the reserved `.example` reaches nobody."""
        return self.email or f"ticket-{self.pk}@customers.example"

    @property
    def about(self) -> list[str]:
        """For `describe()`, in any step that takes this ticket's text into its run."""
        return [one for one in (self.reply_address, self.reference) if one]
