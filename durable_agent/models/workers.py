"""The workers that have shown signs of life."""

from datetime import datetime

from django.db import models

from durable_agent.models.base import Table


class Worker(Table):
    """One `celery worker`, as its sweeper last reported it."""

    id = models.UUIDField(primary_key=True)
    hostname = models.TextField()
    queues = models.JSONField(help_text="What it consumes. Empty while it is off its broker.")
    is_sweeping = models.BooleanField(help_text="Its last sweep succeeded.")
    is_catching_up = models.BooleanField(
        default=False, db_default=False, help_text="Its last sweep left work for a later one."
    )
    is_idle = models.BooleanField(
        default=False, db_default=False, help_text="Of late it has had neither a run nor a task."
    )
    send_enabled = models.TextField(
        null=True, help_text="The repr of its SEND_ENABLED. Older workers do not report it."
    )
    alive_until = models.DateTimeField(help_text="With no further report, it is dead from then.")

    now: datetime  # The database's clock, where a query has asked for it.

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.hostname
