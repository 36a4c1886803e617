"""Runs: what each was started with, its state, and the lease of its worker."""

import json
from datetime import datetime
from typing import Any
from uuid import UUID

from django.conf import settings
from django.db import models
from django.db.models import Q

from durable_agent import codec, registry
from durable_agent.codec import columns
from durable_agent.models import indexes
from durable_agent.models.base import Manager, Table, choices, new_id, one_of
from durable_agent.models.fields import HasError, PrivateJSON, PrivateText, shown_failure
from durable_agent.models.indexes import UniqueIfSet
from durable_agent.models.querysets import RunQuerySet
from durable_agent.rules import causes
from durable_agent.rules.failures import Failure
from durable_agent.rules.plan import Plan, PlanNode
from durable_agent.rules.states import (
    ENDED,
    PARKED,
    Reason,
    RunState,
)

RunManager = Manager.from_queryset(RunQuerySet)


class Run(HasError, Table):
    """One execution of a task, a chain or a workflow.

    Attributes:
        id (UUID): The primary key. Ids sort by time.
        state (str): One of the states of a run.
        reason (str): Why it is waiting or blocked. It is empty in any other state.
        other_reasons (str): Why its other branches wait, with spaces between the reasons.
        detail (str): The reason, or how the run ended, as a sentence.
        task (str): The full name of its first task.
        chain (str): The short names of its tasks, such as `gather | draft`.
        key (str): The key that it was started with, or an empty string.
        labels (dict): Its labels. Filter by one with `labels__tenant="acme"`.
        started_by (User | None): The user given to `start(by=...)`.
        parent (Run | None): The run that waits for this one, as in `parallel`.
        origin_id (UUID | None): The run whose step started this one, and does not wait for it.
        version (str): Its workflow's version when it started, or an empty string.
        revision (int): How often it was revised.
        result_id (str): The id of its Celery `AsyncResult`.
        failed_step (str): The name of the step whose error ended it.
        created_at (datetime): When it was started.
        deadline_at (datetime | None): When it is cancelled if it has not ended.
        finished_at (datetime | None): When it ended.
        erased_at (datetime | None): When its payloads were erased.
        pruned_at (datetime | None): When it was pruned, if this row stays for its key or receipts.
        steps (Manager[Step]): Its steps, in order.
        approvals (Manager[Approval]): Its approvals. Those of a child run are the child's.
        operations (Manager[Operation]): Its paid calls and sends.
        children (Manager[Run]): The runs whose `parent` it is.
        receipts (Manager[Receipt]): Its receipts, in order.
        charges (Manager[Charge]): What its own steps have spent.
    """

    # Every write to what a run owns locks the run's row first.

    # The `tenant_hash` of a run that was stored before keys counted within a tenant.
    UNKNOWN_TENANT = "unknown"

    id = models.UUIDField(primary_key=True, default=new_id, editable=False)
    chain = models.TextField(db_column="title", help_text="Its tasks' short names: `a | b`.")
    given_title = PrivateText(blank=True, default="", db_default="")
    has_about = models.BooleanField(
        default=False, db_default=False, help_text="It has identifiers to pass on to other runs."
    )
    is_indexed = models.BooleanField(
        default=True, db_default=False, help_text="False if 0.1.0 stored it, until `reindex`."
    )
    task = models.TextField(help_text="The first task of the chain.")
    plan_json = PrivateJSON()
    input_hash = PrivateText(blank=True)
    salt = PrivateText(blank=True, help_text="For the keys that its steps derive from values.")
    key = models.TextField(blank=True)
    # Hashed, because MariaDB compares unique text without regard to case.
    key_hash = models.CharField(max_length=64, null=True)
    tenant_hash = models.CharField(
        max_length=64,
        blank=True,
        default="",
        db_default=UNKNOWN_TENANT,
        help_text="Of the tenant within which its key counts.",
    )
    labels = models.JSONField(default=dict, blank=True)
    # Users may live in another database, and a run outlives the user who started it.
    started_by = models.ForeignKey(
        settings.AUTH_USER_MODEL,
        models.DO_NOTHING,
        null=True,
        related_name="+",
        db_constraint=False,
        db_index=False,
    )
    parent = models.ForeignKey(
        "self", models.CASCADE, null=True, related_name="children", db_index=False
    )
    parent_position = models.IntegerField(null=True, help_text="Of the step that waits.")
    place = models.IntegerField(null=True, help_text="Among that step's children.")
    origin_id = models.UUIDField(null=True, help_text="The run whose step started it, unjoined.")
    origin_position = models.IntegerField(null=True, help_text="Of that step.")
    shared_budget_id = models.UUIDField(
        null=True, db_column="purse_id", help_text="The run whose budget it shares."
    )
    version = models.TextField(blank=True, help_text="Of its workflow, when the run started.")
    revision = models.IntegerField(default=0, help_text="How often it was revised.")
    signing_key_id = models.CharField(max_length=64)
    result_id = models.CharField(max_length=255, help_text="The id of Celery's AsyncResult.")

    state = models.CharField(max_length=16, choices=choices(RunState))
    reason = models.CharField(max_length=32, choices=choices(Reason), blank=True)
    other_reasons = models.CharField(
        max_length=255,
        blank=True,
        default="",
        db_default="",
        help_text="Why its other branches wait, with spaces between.",
    )
    # Why it waits or has ended, as `rules.causes` names it. Empty in runs that 0.1.0 stopped.
    cause = models.CharField(max_length=32, blank=True, default="", db_default="")
    cause_params = PrivateText(blank=True, default="", db_default="")
    # For projects' own queries and pages. No code of this app reads anything out of it.
    detail = PrivateText(blank=True, help_text="The reason, or the ending, as a sentence.")
    result_json = PrivateJSON(null=True)
    error_json = PrivateJSON(null=True)
    earlier_error_json = PrivateJSON(null=True, help_text="The last that it was resumed from.")
    failed_step = models.TextField(blank=True, help_text="The step whose error ended the run.")

    route_json = models.TextField()
    lane = models.CharField(max_length=16)
    rank = models.SmallIntegerField(default=0)
    routed_step = models.TextField(help_text="The step that the route was worked out for.")
    # When the sweeper looks next: to repeat a queued run's wake-up, to wake a parked run, or to
    # repeat the report of an ended one.
    due_at = models.DateTimeField(null=True)
    reminders = models.IntegerField(default=0)
    change_count = models.IntegerField(
        default=0, db_column="signals", help_text="Counts what others did that its worker must see."
    )
    last_commit = models.BigIntegerField(null=True, help_text="Its worker's mark on each commit.")
    crashes = models.IntegerField(default=0)
    restarts = models.IntegerField(
        default=0, help_text="How often it went on after a crash, an error or a revision."
    )
    awaited_id = models.UUIDField(null=True, help_text="Of an operation, a budget or a channel.")
    awaited_revision = models.IntegerField(null=True)
    restored_at = models.DateTimeField(
        null=True, help_text="Set while the run may have got further than this database knows."
    )
    # In no index, so that PostgreSQL renews a lease without touching one.
    lease_token = models.UUIDField(null=True)
    lease_until = models.DateTimeField(null=True)
    holder = models.CharField(max_length=64, blank=True, help_text="The process that claimed it.")

    trace = models.CharField(max_length=55, blank=True, help_text="Its W3C traceparent.")

    created_at = models.DateTimeField()
    queued_at = models.DateTimeField(null=True, help_text="When it was last queued.")
    # A run that is woken keeps these until a step ends, so a recheck or a retry is no new wait.
    parked_at = models.DateTimeField(null=True, help_text="Since when it waits or is blocked.")
    woken_from = models.CharField(
        max_length=32, blank=True, default="", db_default="", help_text="The reason of that wait."
    )
    erased_at = models.DateTimeField(null=True, help_text="When its payloads were erased.")
    pruned_at = models.DateTimeField(null=True, help_text="Since when it is only a tombstone.")
    deadline_at = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)

    now: datetime  # The database's clock, on a run that the store has locked.

    objects = RunManager()  # type: ignore[misc]

    class Meta:
        default_permissions = ("view",)
        permissions = [
            ("resume_run", "Can resume a run"),
            ("revise_run", "Can revise a run"),
            ("cancel_run", "Can cancel a run"),
            ("notify_run", "Can send an event to a run"),
            ("adopt_run", "Can adopt a run"),
            ("erase_run", "Can erase a run's payloads"),
        ]
        indexes = indexes.RUN
        constraints = [
            UniqueIfSet(
                fields=["key_hash", "tenant_hash"], name="durable_run_one_for_a_tenants_key"
            ),
            models.CheckConstraint(
                condition=Q(state="running", lease_token__isnull=False, lease_until__isnull=False)
                | (~Q(state="running") & Q(lease_token__isnull=True)),
                name="durable_run_leased_while_running",
            ),
            models.CheckConstraint(
                condition=(one_of("state", ENDED) & Q(finished_at__isnull=False))
                | (~one_of("state", ENDED) & Q(finished_at__isnull=True)),
                name="durable_run_finished_once_ended",
            ),
            models.CheckConstraint(
                condition=(one_of("state", PARKED) & ~Q(reason=""))
                | (~one_of("state", PARKED) & Q(reason="")),
                name="durable_run_parked_with_reason",
            ),
        ]

    def __str__(self) -> str:
        """Without the title, which may name a customer: refusals and logs name the run too."""
        return f"{self.chain} ({self.id})"

    @property
    def title(self) -> str:
        """The title that it was given, which is a payload, or else its `chain`."""
        is_readable = not isinstance(self.given_title, columns.Locked)
        return self.given_title if self.given_title and is_readable else self.chain

    @property
    def plan(self) -> Plan:
        """Its tasks and their arguments. Of an erased run, only the first task's name is left."""
        if self.plan_json == codec.ERASED:
            return Plan([PlanNode(self.task, self.result_id)])
        return Plan.loads(self.plan_json)

    @property
    def result(self) -> Any:
        """The last step's result, typed by its annotation. It is `None` until the run completes.

        It raises `Unreadable` once the run is erased, since `None` would pass for a result.
        """
        if self.result_json is None:
            return None
        return registry.typed_result(self.plan, codec.loads(self.result_json))

    @property
    def earlier_error(self) -> Failure | None:
        """The error that had last ended it when a person resumed or revised it."""
        return shown_failure(self.earlier_error_json)

    @property
    def stop(self) -> causes.Stop | None:
        """Why it waits or has ended. None if that was not stored, is erased or cannot be read."""
        cause = causes.BY_CODE.get(self.cause)
        if cause is None or not self.cause_params.startswith("{"):
            return None
        return causes.Stop(cause, json.loads(self.cause_params))

    @property
    def budget_id(self) -> UUID:
        return self.shared_budget_id or self.id

    @property
    def inherits_doubt(self) -> bool:
        """Whether a restored run started this one, which makes it younger than its `restored_at`.

        If the same work was started before the restore, it had other idempotency keys.
        """
        return self.restored_at is not None and self.created_at >= self.restored_at

    @property
    def needs_report(self) -> bool:
        """It has ended, and Celery's result backend or its errbacks have yet to hear of that."""
        return self.has_ended and self.due_at is not None

    @property
    def failed_steps(self) -> list[str]:
        """The step whose error ended the run, and those of other branches that failed with it."""
        return [self.failed_step, *(self.stop.params.get("other_steps", ()) if self.stop else ())]

    def waits_for(self, *reasons: str) -> bool:
        """Whether any of its branches is parked for one of these reasons."""
        return any(one in reasons for one in [self.reason, *self.other_reasons.split()])

    @property
    def has_ended(self) -> bool:
        """Whether it is completed, failed, rejected or cancelled."""
        return self.state in ENDED
