"""Erasing and pruning, in the database and wherever else a run's values are."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from uuid import UUID

from django.db.models import QuerySet

from durable_agent import conf, db
from durable_agent.celery import results
from durable_agent.codec import storage
from durable_agent.errors import DurableError
from durable_agent.models import Run
from durable_agent.retention import erasure, pruning, site_data
from durable_agent.retention.erasure import Need
from durable_agent.rules.people import Person
from durable_agent.store import activity


@dataclass
class Pruned:
    """One batch. `kept` counts families, and the others count runs."""

    runs: int = 0
    tombstones: int = 0
    kept: Counter[Need] = field(default_factory=Counter)


def erase(run_id: UUID, user: Any, labels: Mapping[str, Any]) -> list[UUID]:
    """Erase the run and its descendants, and return their ids. It is safe to repeat.

    The caller has checked the user's permission. The site's receivers and the result backend go
    first, while the runs still hold what those need.
    """
    with db.transaction():
        members = erasure.lock(run_id)
        site_data.clear_runs(members, user, labels)
        for pk in members:
            _erase_from_result_backend(
                Run.objects.only("plan_json", "task", "result_id", "chain").get(pk=pk)
            )
        if Run.objects.filter(pk=run_id, erased_at=None).exists():
            activity.record("erase", None if user is None else Person.of(user), run_id)
        erasure.erase(members)
        if conf.STORAGE():  # No rollback could bring a file back.
            db.on_commit(partial(_delete_files_and_identifiers, members, "erase"))
        else:
            _delete_files_and_identifiers(members, "erase")
    return members


def prune(chosen: QuerySet[Run], terms: pruning.Terms, *, dry_run: bool) -> Iterator[Pruned]:
    for tops in pruning.batches(chosen, terms):
        choice = pruning.choose(tops, terms) if dry_run else pruning.close(tops, terms)
        batch = Pruned(len(choice.members), kept=Counter(choice.kept.values()))
        if not dry_run:
            pruning.drop_steps(choice.members)
            _delete_files_and_identifiers(choice.members, "prune")
            batch.tombstones = pruning.drop_runs(choice.members)
        yield batch


def _erase_from_result_backend(run: Run) -> None:
    try:
        results.erase(run)
    except Exception as error:
        raise DurableError(
            f"Nothing was erased: Celery's result backend raised {type(error).__name__} for the "
            f"run {run.id}. Try again when it answers."
        ) from error


def _delete_files_and_identifiers(members: Sequence[UUID], verb: str) -> None:
    """The identifiers go last, so that the runs can be found again if the storage fails."""
    for pk in members:
        try:
            storage.delete(pk)
        except Exception as error:
            raise DurableError(
                f"The run {pk} is erased in the database, but files are left: its storage raised "
                f"{type(error).__name__}. Run {verb} again when it answers."
            ) from error
    erasure.erase_identifiers(members)
