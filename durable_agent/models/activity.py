"""Who did what. What people said of an approval or an operation is in `Decision` instead."""

from django.db import models

from durable_agent.models.base import Table
from durable_agent.models.indexes import ConsoleIndex


class Activity(Table):
    """One action of a person or a program, other than a `Decision`. It never changes.

    Attributes:
        action (str): `adopt`, `budget`, `cancel`, `erase`, `erase_about`, `notify`, `pause`,
            `resume`, `revise` or `unpause`. An option's function that raised is an `error`.
        run_id (UUID | None): The run that it was done to, if there is one.
        subject (str): The channel, steps or event that it names.
        user_id (str): The user's primary key as text. It is empty if no user was named.
        username (str): Their login name at the time.
        created_at (datetime): When it was done.
    """

    # A plain column: an action on a channel has no run.
    run_id = models.UUIDField(null=True)
    action = models.CharField(max_length=16)
    subject = models.TextField(blank=True, help_text="The channel, steps or event that it names.")
    # Not a foreign key: the record outlives the account. Empty if no user was named.
    user_id = models.TextField(blank=True)
    username = models.TextField(blank=True)
    created_at = models.DateTimeField()

    class Meta:
        default_permissions = ("view",)
        ordering = ["id"]
        verbose_name_plural = "activity"
        indexes = [
            models.Index(fields=["run_id", "id"], name="durable_activity_run"),
            models.Index(fields=["created_at", "id"], name="durable_activity_time"),
            ConsoleIndex(fields=["username", "created_at", "id"], name="durable_activity_by"),
            ConsoleIndex(fields=["action", "created_at", "id"], name="durable_activity_action"),
        ]

    def __str__(self) -> str:
        return f"{self.action} by {self.username or 'a program'}"
