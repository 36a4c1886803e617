"""Names under which paid calls and sends are paused together."""

from django.db import models

from durable_agent.models.base import Table


class Channel(Table):
    """Only channels that were paused once have a row. The name `*` stands for all."""

    name_hash = models.CharField(max_length=64, primary_key=True)
    name = models.TextField()
    paused_at = models.DateTimeField(null=True)
    by_outage = models.BooleanField(default=False, help_text="Unknown outcomes paused it.")
    resumed_at = models.DateTimeField(null=True, help_text="Earlier unknowns count no more.")
    revision = models.BigIntegerField(
        default=0, db_default=0, help_text="In the row `*`, it counts every pause and unpause."
    )

    class Meta:
        default_permissions = ()
        permissions = [("pause_channel", "Can pause and unpause paid calls and sends")]

    def __str__(self) -> str:
        return self.name
