"""The checkpoints that a run stores for its steps."""

from typing import Any
from uuid import UUID

from django.db import models
from django.db.models import Q
from django.db.models.base import ModelState
from django.utils.functional import cached_property

from durable_agent import codec, registry
from durable_agent.evidence.hashes import sha256
from durable_agent.models import indexes
from durable_agent.models.base import Manager, Table, choices
from durable_agent.models.fields import HasError, PrivateJSON, shown_failure
from durable_agent.models.querysets import StepQuerySet
from durable_agent.models.runs import Run
from durable_agent.rules.failures import Failure
from durable_agent.rules.states import (
    Kind,
    OperationState,
    StepState,
)

StepManager = Manager.from_queryset(StepQuerySet)


class Step(HasError, Table):
    """The checkpoint of one step. A `StepTask` may have none until its first try has ended.

    Attributes:
        run (Run): The run that took the step.
        position (int): Its place among the run's steps, from 0.
        name (str): The name by which a replay finds it. Repeats are numbered, as in `draft#2`.
        task (str): The full name of its task, or the name of a function such as `sleep`.
        kind (str): One of the kinds of step.
        state (str): One of the states of a step.
        operation (Operation | None): Its operation, if it is a paid call, a send or an approval.
        attempts (int): How often it was tried.
        seconds (float | None): How long the last attempt took.
        wake_at (datetime | None): When its `sleep` ends, or its `wait_for` times out.
        updated_at (datetime): When it last changed.
    """

    KEY = ("run_id", "position")

    # No constraint: a step is only ever written under the lock on its run's row.
    run = models.ForeignKey(
        Run, models.CASCADE, related_name="steps", db_index=False, db_constraint=False
    )
    position = models.IntegerField()
    node_index = models.IntegerField(
        default=0, db_column="link", help_text="Its place in the run's plan."
    )
    revision = models.IntegerField(default=0, help_text="The run's, when last passed.")
    name = models.TextField()
    task = models.TextField()
    kind = models.CharField(max_length=8, choices=choices(Kind))
    state = models.CharField(max_length=16, choices=choices(StepState))
    input_hashes = PrivateJSON()
    result_json = PrivateJSON(null=True)
    error_json = PrivateJSON(null=True)
    needs_result = models.BooleanField(default=False, help_text="What follows cannot do without.")
    is_kept = models.BooleanField(default=False, help_text="It stands, whatever its input is now.")
    branch = models.CharField(
        max_length=32,
        blank=True,
        default="",
        db_default="",
        help_text="A hash of which agent or tool call took it, if any did.",
    )
    end_order = models.IntegerField(
        null=True, help_text="Among steps that were open together, the order in which they ended."
    )
    wake_at = models.DateTimeField(
        null=True, help_text="When a sleep or a wait_for ends, or a branch tries its step again."
    )
    retry_call_json = PrivateJSON(null=True, help_text="Arguments given to self.retry().")
    operation = models.ForeignKey(
        "durable_agent.Operation", models.RESTRICT, null=True, related_name="steps", db_index=False
    )
    attempts = models.IntegerField(default=0)
    failures = models.IntegerField(default=0, help_text="Since a person last stepped in.")
    outages = models.IntegerField(
        default=0, db_default=0, help_text="Of those failures, how many found a service away."
    )
    failing_since = models.DateTimeField(null=True)
    seconds = models.FloatField(null=True, help_text="How long the last attempt took.")
    updated_at = models.DateTimeField()

    objects = StepManager()  # type: ignore[misc]

    class Meta:
        default_permissions = ("view",)
        ordering = ["run_id", "position"]
        indexes = indexes.STEP
        constraints = [
            models.UniqueConstraint(fields=["run", "position"], name="durable_step_position"),
            models.CheckConstraint(
                condition=~Q(state="completed") | Q(result_json__isnull=False),
                name="durable_step_completed_with_result",
            ),
        ]

    def __str__(self) -> str:
        return self.name

    def snapshot(self, **fields: Any) -> "Step":
        """An unsaved copy with these changes, which later changes to this instance do not reach."""
        copy = Step.__new__(Step)
        copy.__dict__ = {**self.__dict__, "_state": ModelState(), "id": None, **fields}
        return copy

    @cached_property
    def own_operation_id(self) -> UUID:
        """The id of the operation that this step opens, derived from its run, position and name.

        It comes out the same after a restore from backup, so a lookup can find a call that the
        backup lacks.
        """
        unique = int(sha256(f"{self.run_id}:{self.position}:{self.name}"), 16) % 2**62
        return UUID(int=self.run_id.int >> 62 << 62 | unique)

    @property
    def has_error(self) -> bool:
        """`error_json` stays when a later attempt succeeds, and is then the `earlier_error`."""
        if not self.error_json:
            return False
        # A list of steps leaves their results unread, and says `has_result` instead.
        return not (self.has_result if hasattr(self, "has_result") else self.result_json)

    @property
    def earlier_error(self) -> Failure | None:
        """The last error of a step that succeeded afterwards."""
        return None if self.has_error else shown_failure(self.error_json)

    @property
    def shown_state(self) -> str:
        if self.operation and self.operation.state == OperationState.UNKNOWN:
            return OperationState.UNKNOWN
        return self.state

    @property
    def result(self) -> Any:
        """What it returned, typed by its annotation. It is `None` until the step completes."""
        if self.result_json is None:
            return None
        return registry.types_of(self.task).result(codec.loads(self.result_json))
