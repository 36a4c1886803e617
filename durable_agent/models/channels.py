"""Names under which paid calls and sends are paused together."""

from datetime import datetime
from uuid import UUID

from django.db import models

from durable_agent.models.base import Table


class Channel(Table):
    """Only channels that were paused once have a row. The name `*` stands for all."""

    name_hash = models.CharField(max_length=64, primary_key=True)
    name = models.TextField()
    paused_at = models.DateTimeField(null=True)
    by_outage = models.BooleanField(default=False, help_text="Its provider's failures paused it.")
    resumed_at = models.DateTimeField(null=True, help_text="Earlier failures count no more.")
    revision = models.BigIntegerField(
        default=0, db_default=0, help_text="In the row `*`, it counts people's pauses and unpauses."
    )

    now: datetime  # The database's clock, where a query has asked for it.

    class Meta:
        default_permissions = ()
        permissions = [("pause_channel", "Can pause and unpause paid calls and sends")]

    def __str__(self) -> str:
        return self.name

    @property
    def id(self) -> UUID:
        """What a run's `awaited_id` holds while an outage of this channel holds that run."""
        return UUID(self.name_hash[:32], version=4)  # MariaDB refuses a UUID of no version.

    @property
    def is_away(self) -> bool:
        return self.by_outage and not self.is_recovering

    @property
    def is_recovering(self) -> bool:
        """Its provider has answered since the outage began, and its calls go out gradually."""
        away, back = self.paused_at, self.resumed_at
        return bool(self.by_outage and away and back and back > away)
