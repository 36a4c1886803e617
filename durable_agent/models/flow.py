"""What runs wait for besides people: events, and room under a limit."""

from django.db import models

from durable_agent.models.base import Table
from durable_agent.models.fields import PrivateJSON
from durable_agent.models.runs import Run


class Event(Table):
    """Sent by `notify`, and kept until a `wait_for` of its name takes it."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="events", db_index=False)
    name = models.TextField()
    name_hash = models.CharField(max_length=64)
    data_json = PrivateJSON()
    sender_hash = models.CharField(max_length=64, null=True, help_text="If a step sent it.")
    is_taken = models.BooleanField(default=False)
    created_at = models.DateTimeField()

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["run", "name_hash", "is_taken"], name="durable_event_next")]
        constraints = [models.UniqueConstraint(fields=["sender_hash"], name="durable_event_once")]

    def __str__(self) -> str:
        return self.name


class Bucket(Table):
    """One `Limit`, for one key. Its row is the lock under which steps are counted."""

    id = models.CharField(max_length=64, primary_key=True)
    concurrent = models.PositiveIntegerField(null=True)
    per_second = models.FloatField(null=True)
    starts = models.JSONField(default=list, help_text="The latest, in seconds since `created_at`.")
    created_at = models.DateTimeField()
    due_at = models.DateTimeField(help_text="When it may next have room that nobody announces.")

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["due_at"], name="durable_bucket_due")]

    def __str__(self) -> str:
        return self.id


class Slot(Table):
    """A step's place in a bucket: held under that lease of its run, or with none, waited for."""

    id = models.BigAutoField(primary_key=True)
    # Plain columns, since a foreign key would lock the run's row out of order.
    run_id = models.UUIDField()
    position = models.IntegerField(null=True, help_text="Of its step. Empty if 0.1.0 made it.")
    bucket_id = models.CharField(max_length=64)
    lease_token = models.UUIDField(null=True)
    rank = models.SmallIntegerField()
    called_at = models.DateTimeField(null=True, help_text="When its run was woken to take it.")
    created_at = models.DateTimeField()

    class Meta:
        default_permissions = ()
        indexes = [
            models.Index(
                fields=["bucket_id", "lease_token", "rank", "created_at"], name="durable_slot_line"
            ),
            models.Index(fields=["run_id"], name="durable_slot_run"),
        ]

    def __str__(self) -> str:
        return f"slot of {self.run_id}"
