"""Removing old families of runs in three stages, each of which is safe to repeat.

The stages are `close`, `drop_steps` and `drop_runs`. A run with a key, or with operations, stays as
a bare row: the *tombstone*. So the unique indexes that reserve a live run's keys go on reserving
them, and there is no moment at which a key could be used again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from uuid import UUID

from django.db.models import ForeignObjectRel, QuerySet

from durable_agent import db
from durable_agent.models import Activity, BudgetUsage, Charge, Notice, Run, Slot, Step, paging
from durable_agent.retention import erasure
from durable_agent.retention.erasure import Need
from durable_agent.rules.states import ENDED, RunState

FAMILIES = 100
STEPS = 5_000


@dataclass(frozen=True)
class Terms:
    seconds: float  # Since the last of a family ended.
    with_failed: bool


@dataclass(frozen=True)
class Choice:
    members: list[UUID]  # Parents first.
    kept: dict[UUID, Need]  # By the top run of each family.


def batches(chosen: QuerySet[Run], terms: Terms) -> Iterator[list[UUID]]:
    """Yield the ids of the old runs that have no parent, `FAMILIES` at a time."""
    old = chosen.filter(state__in=ENDED, finished_at__lte=db.after(-terms.seconds))
    yield from paging.pk_batches(old.filter(parent=None, pruned_at=None), FAMILIES)


def choose(tops: Sequence[UUID], terms: Terms, *, lock: bool = False) -> Choice:
    """Decide which of these families can be pruned.

    With `lock` it locks them without waiting. One that is locked already is left for the next time.
    """
    families = Run.objects.family(tops)
    kept: dict[UUID, Need] = {}
    for ids in db.chunks(list(families)) if lock else ():
        held = Run.objects.locked(skip_locked=True).filter(pk__in=ids).values_list("pk", flat=True)
        kept |= {families[pk]: Need.BUSY for pk in set(ids) - set(held)}
    for need, member, _ in erasure.obstacles(list(families)):
        kept.setdefault(families[member], need)
    for need, member in _too_soon(list(families), terms):
        kept.setdefault(families[member], need)
    return Choice([pk for pk, top in families.items() if top not in kept], kept)


def _too_soon(members: Sequence[UUID], terms: Terms) -> Iterator[tuple[Need, UUID]]:
    for ids in db.chunks(members):
        own = Run.objects.filter(pk__in=ids)
        started = Run.objects.unfinished().filter(origin_id__in=ids)
        recent = own.filter(finished_at__gt=db.after(-terms.seconds))
        resumable = own.filter(state=RunState.FAILED, parent=None, erased_at=None)
        yield from ((Need.STARTED, pk) for pk in _origins(started))
        yield from ((Need.RECENT, pk) for pk in recent.values_list("pk", flat=True))
        if not terms.with_failed:
            yield from ((Need.FAILED, pk) for pk in resumable.values_list("pk", flat=True))


def close(tops: Sequence[UUID], terms: Terms) -> Choice:
    """Stage 1: erase the families that can go. Once that commits, none of them can be resumed."""
    with db.transaction():
        choice = choose(tops, terms, lock=True)
        for ids in db.chunks(choice.members):
            erasure.erase_all_but_steps(ids)
    return choice


def drop_steps(members: Sequence[UUID]) -> None:
    """Stage 2: delete the runs' steps and charges.

    A revised run's steps are only erased if it started a run that is not erased yet. They are the
    record of whether the revision still wants that run.
    """
    for ids in db.chunks(members):
        disowning = Run.objects.filter(
            origin_id__in=Run.objects.filter(pk__in=ids, revision__gt=0).values("pk"),
            erased_at=None,
        )
        spared = _origins(disowning)
        steps = Step.objects.filter(run__in=ids).exclude(run__in=spared).order_by()
        while some := list(steps.values_list("pk", flat=True)[:STEPS]):
            Step.objects.filter(pk__in=some).delete()
        Charge.objects.filter(run__in=ids).delete()
        if spared:
            erasure.erase_steps(spared)


def drop_runs(members: Sequence[UUID]) -> int:
    """Stage 3: delete the runs that have no key and that no row refers to.

    It returns how many others stay as tombstones.
    """
    tombstones = 0
    for ids in db.chunks(members[::-1]):  # The top runs come last, so `batches` finds what is left.
        with db.transaction():
            keyless = (
                Run.objects.locked().filter(pk__in=ids, key_hash=None).values_list("pk", flat=True)
            )
            Slot.objects.filter(run_id__in=ids).delete()
            Notice.objects.filter(run__in=ids, due_at=None).delete()
            free = set(keyless)
            budget_ids = {
                one.budget_id for one in Run.objects.filter(pk__in=ids).only("shared_budget_id")
            }
            while leaves := free - _referred_to(list(free)):
                Activity.objects.filter(run_id__in=leaves).delete()
                Run.objects.filter(pk__in=leaves).only("pk").delete()
                free -= leaves
            tombstones += Run.objects.filter(pk__in=ids).update(pruned_at=db.Now())
            _drop_budgets(budget_ids)
    return tombstones


def _drop_budgets(budget_ids: set[UUID]) -> None:
    """Delete each of these budgets once its own run, and all that share it, are pruned."""
    left = Run.objects.filter(pruned_at=None)
    sharers = left.filter(shared_budget_id__in=budget_ids, origin_id__isnull=False)
    used = set(sharers.values_list("shared_budget_id", flat=True).distinct())
    used.update(left.filter(pk__in=budget_ids).values_list("pk", flat=True))
    BudgetUsage.objects.filter(pk__in=budget_ids - used).delete()


def _origins(started: QuerySet[Run]) -> list[UUID]:
    return [pk for pk in started.values_list("origin_id", flat=True).distinct() if pk]


def _referred_to(ids: Sequence[UUID]) -> set[UUID]:
    """Return the runs that any foreign key refers to, so that pruning never cascades.

    That includes the foreign keys of the project's own models.
    """
    found: set[UUID] = set()
    for relation in Run._meta.get_fields(include_hidden=True) if ids else ():
        if isinstance(relation, ForeignObjectRel):
            name = relation.field.name
            rows = relation.field.model._base_manager.filter(**{f"{name}__in": ids})
            found.update(rows.order_by().values_list(name, flat=True).distinct())
    return found
