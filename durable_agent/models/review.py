"""What people were asked, and what they decided."""

from datetime import datetime
from typing import Any

from django.db import models

from durable_agent import codec
from durable_agent.models.base import Manager, Table, choices
from durable_agent.models.fields import PrivateJSON, PrivateText
from durable_agent.models.indexes import ConsoleIndex
from durable_agent.models.ledger import Operation
from durable_agent.models.querysets import ApprovalQuerySet, made_by
from durable_agent.models.runs import Run
from durable_agent.rules.policies import STARTER
from durable_agent.rules.states import Action, ApprovalState

ApprovalManager = Manager.from_queryset(ApprovalQuerySet)


class Approval(Table):
    """A request to approve exactly this content. Other content, as after an edit, gets a new row.

    An operation's newest approval is the one that counts.

    Attributes:
        id (int): The primary key.
        run (Run): The run that waits for it.
        operation (Operation): The send that it is for. A workflow's `approval()` has one too.
        title (str): Its heading for reviewers.
        state (str): One of the states of an approval.
        digest (str): A hash of its content and preview, which never change. `approve` needs it.
        score (float | None): What the task's `score` gave.
        careful (bool): Whether the score is low or failed, so that approving needs a note.
        permission (str): The review's `who`. It is empty if that is a function.
        quorum (int): How many users must approve it.
        exclude_starter (bool): Whether the user who started the run is barred from deciding.
        editable (list[str]): The paths of the fields that a reviewer may change.
        void_because (str): Why it is void, if it is.
        created_at (datetime): When it opened.
        expires_at (datetime | None): When it expires, if it does.
        closed_at (datetime | None): When it closed.
        decisions (Manager[Decision]): The votes and edits on it, in order.
    """

    run = models.ForeignKey(Run, models.CASCADE, related_name="approvals")
    operation = models.ForeignKey(Operation, models.CASCADE, related_name="approvals")
    title = PrivateText()
    state = models.CharField(max_length=16, choices=choices(ApprovalState))
    digest = models.CharField(max_length=64)
    content_json = PrivateJSON()
    preview_json = PrivateJSON()
    score = models.FloatField(null=True)
    careful = models.BooleanField(help_text="The score is low or failed, so a note is required.")
    permission = models.TextField(blank=True, help_text="Empty if a function says who decides.")
    quorum = models.PositiveIntegerField()
    exclude_starter = models.BooleanField()
    editable = models.JSONField()
    created_at = models.DateTimeField()
    expires_at = models.DateTimeField(null=True)
    closed_at = models.DateTimeField(null=True)
    void_because = PrivateText(blank=True)
    claimed_by = models.TextField(blank=True, help_text="The id of the user it was handed to.")
    claimed_until = models.DateTimeField(null=True)

    objects = ApprovalManager()  # type: ignore[misc]

    class Meta:
        default_permissions = ("view",)
        permissions = [("decide_approval", "Can approve or reject a send")]
        indexes = [
            models.Index(fields=["state", "-careful", "id"], name="durable_approval_queue"),
            models.Index(fields=["state", "run"], name="durable_approval_state"),
            models.Index(fields=["claimed_until"], name="durable_approval_claims"),
            ConsoleIndex(fields=["created_at"], name="durable_approval_opened"),
        ]

    def __str__(self) -> str:
        """Without the title, which may quote a payload: refusals and logs name it too."""
        return f"approval {self.pk}"

    @property
    def content(self) -> dict[str, Any]:
        """The send's arguments by name, as plain data. For `approval(x)` it is `{"content": x}`."""
        return {name: codec.decode(tree) for name, tree in codec.loads(self.content_json).items()}

    @property
    def remarks(self) -> list[str]:
        """Sentences on what the send gets that `content` does not show, such as unset fields."""
        return [f"{path} {said}" for path, said in codec.remarks(codec.loads(self.content_json))]

    @property
    def preview(self) -> Any:
        """What the task's `preview` gave, as plain data, or `None`."""
        return codec.decode(codec.loads(self.preview_json))

    @property
    def rejection_needs_a_note(self) -> bool:
        """Whoever started the run may decline their own request without giving a reason."""
        return self.permission != STARTER

    def is_overdue(self, now: datetime) -> bool:
        """Whether its time to be decided is up. `state` says so only once a worker expires it."""
        return self.expires_at is not None and self.expires_at <= now

    def decisions_by(self, user: Any) -> "models.QuerySet[Decision]":
        return self.decisions.filter(made_by(user))


class Decision(Table):
    """What one person decided about an approval or an operation. It never changes.

    Attributes:
        action (str): For an approval, `approve`, `edit` or `reject`. For an operation, `happened`,
            `resend`, `abandon` or `compensate`.
        approval (Approval | None): The approval, if it is about one.
        operation (Operation): The operation.
        run_id (UUID): The id of the operation's run.
        user_id (str): The user's primary key as text, so that the record outlives the account.
        username (str): Their login name at the time.
        note (str): What they wrote.
        decided_at (datetime): When they decided.
    """

    operation = models.ForeignKey(Operation, models.CASCADE, related_name="decisions")
    run_id = models.UUIDField(help_text="Its operation's, so that the log needs no join.")
    approval = models.ForeignKey(Approval, models.CASCADE, null=True, related_name="decisions")
    action = models.CharField(max_length=16, choices=choices(Action))
    # Not a foreign key: the record outlives the account.
    user_id = models.TextField()
    username = models.TextField()
    note = PrivateText(blank=True)
    decided_at = models.DateTimeField()

    class Meta:
        default_permissions = ()
        ordering = ["id"]
        indexes = [
            models.Index(fields=["run_id", "id"], name="durable_decision_run"),
            models.Index(fields=["decided_at", "id"], name="durable_decision_time"),
            ConsoleIndex(fields=["username", "decided_at", "id"], name="durable_decision_by"),
            ConsoleIndex(fields=["action", "decided_at", "id"], name="durable_decision_action"),
        ]

    def __str__(self) -> str:
        return f"{self.action} by {self.username}"
