"""Erasing and pruning, in the database and wherever else a run's values are."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from uuid import UUID

from django.db.models import QuerySet

from durable_agent import db
from durable_agent.celery import results
from durable_agent.codec import storage
from durable_agent.errors import DurableError
from durable_agent.models import Run
from durable_agent.retention import erasure, pruning
from durable_agent.retention.erasure import Need
from durable_agent.rules.people import Person
from durable_agent.store import activity


@dataclass
class Pruned:
    """One batch. `kept` counts families, and the others count runs."""

    runs: int = 0
    tombstones: int = 0
    kept: Counter[Need] = field(default_factory=Counter)


def erase(run_id: UUID, by: Person | None) -> None:
    """Safe to repeat. The backend goes first, while the plans still name its entries."""
    with db.transaction():
        members = erasure.lock(run_id)
        for pk in members:
            _forget(Run.objects.only("plan_json", "task", "result_id", "chain").get(pk=pk))
        erasure.erase(members)
        activity.record("erase", by, run_id)
        db.on_commit(partial(_delete_files, members, "erase"))


def prune(chosen: QuerySet[Run], terms: pruning.Terms, *, dry_run: bool) -> Iterator[Pruned]:
    for tops in pruning.batches(chosen, terms):
        choice = pruning.choose(tops, terms) if dry_run else pruning.close(tops, terms)
        batch = Pruned(len(choice.members), kept=Counter(choice.kept.values()))
        if not dry_run:
            pruning.drop_steps(choice.members)
            _delete_files(choice.members, "prune")
            batch.tombstones = pruning.drop_runs(choice.members)
        yield batch


def _forget(run: Run) -> None:
    try:
        results.erase(run)
    except Exception as error:
        raise DurableError(
            f"Nothing was erased: Celery's result backend raised {type(error).__name__} for the "
            f"run {run.id}. Try again when it answers."
        ) from error


def _delete_files(members: Sequence[UUID], verb: str) -> None:
    for pk in members:
        try:
            storage.delete(pk)
        except Exception as error:
            raise DurableError(
                f"The run {pk} is erased in the database, but files are left: its storage raised "
                f"{type(error).__name__}. Run {verb} again when it answers."
            ) from error
