"""The indexes of the large tables.

Each change of a run's state writes to every index that holds the row. So on PostgreSQL an index
holds only the rows that its queries look for, and a query must imply its `where` to use it.
"""

from typing import Any

from django.db import models
from django.db.models import Q
from django.db.models.functions import Left, Lower

from durable_agent.models.base import one_of
from durable_agent.rules.states import ENDED, PARKED, RunState

# A channel's name, or a provider's id, may be longer than an index entry can be.
CHANNEL_PREFIX = REF_PREFIX = 200

MOVING = (RunState.QUEUED, RunState.RUNNING)
HAS_LABELS = ~Q(labels={})
UNINDEXED = Q(is_indexed=False, erased_at=None)

_NOTHING = "SELECT 1"  # A schema editor runs whatever an index gives it.


class Index(models.Index):
    """Partial on PostgreSQL, and whole elsewhere. MariaDB would warn of Django's `condition`."""

    def __init__(self, *, where: Q | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.where = where

    def deconstruct(self) -> Any:
        path, args, options = super().deconstruct()
        return path, args, {**options, "where": self.where}

    def create_sql(self, model: Any, schema_editor: Any, using: str = "", **kwargs: Any) -> Any:
        where = self.where if _is_postgresql(schema_editor) else None
        index = models.Index(fields=self.fields, name=self.name, condition=where)
        return index.create_sql(model, schema_editor, using, **kwargs)


class ConsoleIndex(Index):
    """For the admin's lists, on PostgreSQL alone. Its columns end in the list's order."""

    def create_sql(self, model: Any, schema_editor: Any, using: str = "", **kwargs: Any) -> Any:
        if not _is_postgresql(schema_editor):
            return _NOTHING
        return self.on_postgresql().create_sql(model, schema_editor, using, **kwargs)

    def remove_sql(self, model: Any, schema_editor: Any, **kwargs: Any) -> Any:
        if not _is_postgresql(schema_editor):
            return _NOTHING
        return super().remove_sql(model, schema_editor, **kwargs)

    def on_postgresql(self) -> models.Index:
        return models.Index(fields=self.fields, name=self.name, condition=self.where)


class ChannelIndex(ConsoleIndex):
    def on_postgresql(self) -> models.Index:
        channel, *rest = self.fields
        return models.Index(Left(channel, CHANNEL_PREFIX), *rest, name=self.name)


class RefIndex(ConsoleIndex):
    def on_postgresql(self) -> models.Index:
        [ref] = self.fields
        return models.Index(ref_as_indexed(ref), name=self.name, condition=self.where)


def ref_as_indexed(ref: Any) -> models.Func:
    """The start of a provider's id, in lower case."""
    return Lower(Left(ref, REF_PREFIX))


class LabelIndex(ConsoleIndex):
    def on_postgresql(self) -> models.Index:
        # Imported here, since the module needs a PostgreSQL driver.
        from django.contrib.postgres.indexes import GinIndex

        return GinIndex(
            fields=self.fields,
            name=self.name,
            condition=self.where,
            opclasses=["jsonb_path_ops"],
            gin_pending_list_limit=256,  # In kB. Every search reads all of that list.
        )


class UniqueIfSet(models.UniqueConstraint):
    """On a nullable column. PostgreSQL's index for it leaves out the rows that hold NULL."""

    def constraint_sql(self, model: Any, schema_editor: Any) -> Any:
        return self._for(schema_editor).constraint_sql(model, schema_editor)

    def create_sql(self, model: Any, schema_editor: Any) -> Any:
        return self._for(schema_editor).create_sql(model, schema_editor)

    def remove_sql(self, model: Any, schema_editor: Any) -> Any:
        return self._for(schema_editor).remove_sql(model, schema_editor)

    def _for(self, schema_editor: Any) -> models.UniqueConstraint:
        where = _is_set(self.fields[0]) if _is_postgresql(schema_editor) else None
        return models.UniqueConstraint(fields=self.fields, name=self.name, condition=where)


def _is_postgresql(schema_editor: Any) -> bool:
    return bool(schema_editor.connection.vendor == "postgresql")


def _is_set(column: str) -> Q:
    return Q(**{f"{column}__isnull": False})


RUN: list[models.Index] = [
    Index(
        fields=["state", "lane", "rank", "created_at"],
        name="durable_run_lane",
        where=one_of("state", [*MOVING, *PARKED]),
    ),
    Index(
        fields=["state", "reason", "due_at"],
        name="durable_run_due",
        where=one_of("state", PARKED) | (one_of("state", ENDED) & _is_set("due_at")),
    ),
    Index(fields=["origin_id"], name="durable_run_origin", where=_is_set("origin_id")),
    Index(
        fields=["shared_budget_id"],
        name="durable_run_purse",
        where=_is_set("shared_budget_id") & _is_set("origin_id"),
    ),
    Index(fields=["deadline_at"], name="durable_run_deadline", where=_is_set("deadline_at")),
    Index(
        fields=["parent", "parent_position", "finished_at"],
        name="durable_run_children",
        where=_is_set("parent"),
    ),
    Index(fields=["result_id"], name="durable_run_result_id"),
    Index(fields=["finished_at"], name="durable_run_finished", where=_is_set("finished_at")),
    Index(fields=["is_indexed", "erased_at", "id"], name="durable_run_unindexed", where=UNINDEXED),
    ConsoleIndex(
        fields=["state", "id"],
        name="durable_run_state",
        where=~one_of("state", [*MOVING, RunState.COMPLETED]),
    ),
    ConsoleIndex(fields=["reason", "id"], name="durable_run_reason", where=~Q(reason="")),
    ConsoleIndex(fields=["finished_at"], name="durable_run_failed", where=Q(state="failed")),
    ConsoleIndex(fields=["id"], name="durable_run_branches_wait", where=~Q(other_reasons="")),
    ConsoleIndex(fields=["parked_at"], name="durable_run_parked", where=_is_set("parked_at")),
    ConsoleIndex(fields=["task", "id"], name="durable_run_task", where=~one_of("state", MOVING)),
    LabelIndex(fields=["labels"], name="durable_run_labels", where=HAS_LABELS),
]

STEP: list[models.Index] = [
    Index(fields=["operation"], name="durable_step_operation", where=_is_set("operation")),
    ConsoleIndex(
        fields=["state", "run", "position"], name="durable_step_state", where=~Q(state="completed")
    ),
    ConsoleIndex(
        fields=["kind", "run", "position"], name="durable_step_kind", where=~Q(kind="step")
    ),
]

OPERATION: list[models.Index] = [
    Index(
        fields=["key_hash"],
        name="durable_operation_freed_key",
        where=Q(held_key__isnull=True) & ~Q(key_hash=""),
    ),
    Index(fields=["state", "run"], name="durable_operation_state", where=~Q(state="done")),
    Index(fields=["dispute"], name="durable_operation_dispute", where=~Q(dispute="")),
    ConsoleIndex(fields=["id"], name="durable_operation_partial", where=Q(is_partial=True)),
    ConsoleIndex(fields=["task", "run"], name="durable_operation_task"),
    ChannelIndex(fields=["channel", "run"], name="durable_operation_channel"),
]

ATTEMPT = [
    models.Index(fields=["channel_hash", "id"], name="durable_attempt_channel"),
    ConsoleIndex(fields=["started_at"], name="durable_attempt_started"),
]

OBSERVATION: list[models.Index] = [
    RefIndex(fields=["ref"], name="durable_observation_ref", where=Q(is_stand_in=False)),
]

RECEIPT: list[models.Index] = [
    ConsoleIndex(
        fields=["kind", "run", "sequence"],
        name="durable_receipt_kind",
        where=one_of("kind", ["decision", "resolution", "observation"]),
    ),
]
