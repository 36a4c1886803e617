"""What a run shows to those who watch it. `store/feed.py` writes it, and `feed/` reads it."""

from django.db import models

from durable_agent.models.base import Table, choices
from durable_agent.models.fields import PrivateJSON, PrivateText
from durable_agent.models.runs import Run
from durable_agent.rules.states import FeedKind


class Feed(Table):
    """The totals of a run's feed. A run has no row until something is added."""

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="feed")
    last_sequence = models.BigIntegerField(default=0, help_text="It never goes down.")
    size = models.BigIntegerField(default=0, help_text="Of the entries that it has now, in bytes.")
    counts = models.JSONField(default=dict, help_text="What a replay must not add again.")

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"feed of {self.run_id}"


class FeedEntry(Table):
    """Entries are numbered under the lock on their run, so they commit in that order."""

    id = models.BigAutoField(primary_key=True)
    run = models.ForeignKey(Run, models.CASCADE, related_name="feed_entries", db_index=False)
    sequence = models.BigIntegerField()
    kind = models.CharField(max_length=8, choices=choices(FeedKind))
    position = models.IntegerField(null=True, help_text="Of the model call whose text it is about.")
    text = PrivateText(blank=True, help_text="A model's text, or the name of an event.")
    data_json = PrivateJSON(null=True)
    key = models.CharField(
        max_length=32, blank=True, help_text="Which of a workflow's events it is."
    )
    revision = models.IntegerField(default=0, help_text="The run's, when the workflow added it.")
    size = models.PositiveIntegerField()

    class Meta:
        default_permissions = ()
        verbose_name_plural = "feed entries"
        constraints = [
            models.UniqueConstraint(fields=["run", "sequence"], name="durable_feed_sequence")
        ]

    def __str__(self) -> str:
        return f"entry {self.sequence} of {self.run_id}"
