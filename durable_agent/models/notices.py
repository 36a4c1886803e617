"""What people are yet to be told, and the messages that Slack holds."""

from enum import StrEnum

from django.db import models

from durable_agent.models.base import Table, choices
from durable_agent.models.fields import PrivateText
from durable_agent.models.review import Approval
from durable_agent.models.runs import Run
from durable_agent.rules.states import Reason


class Medium(StrEnum):
    """How a notice is delivered. Each has a thread of its own, so none holds up another.

    Where one thread does everything, as in a test, it goes through them in this order.
    """

    SLACK_CLICK = "click"  # A press of a button, which is yet to be checked and applied.
    NEEDS_A_PERSON = "signal"
    PERSON_DECIDED = "decided"  # The target is the decision's id.
    RUN_ENDED = "ended"  # The target is the state that the run ended in.
    ALERT = "mail"
    FIND_REVIEWERS = "find"  # It becomes one REVIEWER notice for each of them.
    REVIEWER = "reviewer"  # The target is the user's schema and id.
    SLACK_POST = "post"
    SLACK_SUMMARY = "summary"  # The target is a channel that has had too many messages.
    SLACK_UPDATE = "update"
    SLACK_ERASE = "erase"  # Apart from the updates, which a large pruning would delay.


class Notice(Table):
    """One piece of news, and one way to tell of it. It commits with the change that it tells of."""

    #: The target of a FIND_REVIEWERS notice whose review has a function as its `mail`.
    BY_FUNCTION = "function"

    key = models.CharField(max_length=64, primary_key=True, help_text="Of the news and the medium.")
    medium = models.CharField(max_length=8, choices=choices(Medium))
    run = models.ForeignKey(Run, models.CASCADE, related_name="notices")
    reason = models.CharField(max_length=32, choices=choices(Reason), blank=True)
    approval_id = models.BigIntegerField(null=True)
    operation_id = models.UUIDField(null=True, help_text="If it outlasts its run.")
    target = models.CharField(max_length=255, blank=True, default="", db_default="")
    click = PrivateText(null=True, help_text="A press of a button in Slack, as JSON.")
    due_at = models.DateTimeField(null=True, help_text="Empty once it is told.")
    tries = models.PositiveIntegerField(default=0)
    calls = models.PositiveIntegerField(
        default=0, db_default=0, help_text="Those tries that reached a signal's receivers."
    )

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["medium", "due_at"], name="durable_notice_due")]

    def __str__(self) -> str:
        return f"{self.medium} notice of {self.run_id}"


class Digest(Table):
    """The pause that all sweepers keep between two messages to one recipient, while it lasts."""

    due_at = models.DateTimeField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"next digest at {self.due_at}"


class SlackMessage(Table):
    """An approval's message in Slack. The row exists from the moment that the approval opens."""

    approval = models.OneToOneField(Approval, models.CASCADE, primary_key=True, related_name="+")
    channel = models.CharField(
        max_length=100, blank=True, help_text="Empty until the review's function has named it."
    )
    with_content = models.BooleanField(help_text="Whether the channel may see more than a link.")
    channel_id = models.CharField(max_length=100, blank=True)
    ts = models.CharField(max_length=32, blank=True, help_text="Slack's id, once it is posted.")
    posted_at = models.DateTimeField(null=True, db_index=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"Slack's message about approval {self.pk}"
