"""Adding to a run's feed. Each write here needs the lock on the run's row.

That lock makes entries commit in the order of their numbers, so a reader with a cursor misses none.
"""

from collections.abc import Callable
from typing import Any
from uuid import UUID

from django.db.models import QuerySet, Sum

from durable_agent import db
from durable_agent.models import Feed, FeedEntry, Run, Step
from durable_agent.rules.states import FeedKind
from durable_agent.store.loaded import LoadedRun
from durable_agent.text import storable

MAX_BYTES = 4_000_000  # Past this, the oldest entries are deleted.
_BYTES_OF_A_ROW = 100  # So that the limit also bounds their number.
_LONGEST_TEXT = 500_000


def if_held(run_id: UUID, lease_token: UUID, write: Callable[[], None]) -> None:
    """Lock the run and write, unless the lease is lost: a stale worker must add nothing."""
    with db.transaction():
        if list(Run.objects.locked().filter(pk=run_id, lease_token=lease_token).values_list("pk")):
            write()


def counts(run_id: UUID) -> dict[str, int]:
    """By key, how many entries have been added, which a replay must not add again."""
    return Feed.objects.filter(pk=run_id).values_list("counts", flat=True).first() or {}


def is_new(run_id: UUID, key: str, number: int = 1) -> bool:
    """Whether the `number`th entry with this key is yet to be added. It then counts as added."""
    feed = Feed.objects.get_or_create(pk=run_id)[0]
    if feed.counts.get(key, 0) >= number:
        return False
    Feed.objects.filter(pk=run_id).update(counts={**feed.counts, key: number})
    return True


def add_event(run_id: UUID, name: str, data_json: str, key: str = "", revision: int = 0) -> None:
    _add(run_id, FeedKind.EVENT, text=name, data_json=data_json, key=key, revision=revision)


def events_from_before(run_id: UUID, revision: int, **which: str) -> dict[str, str | None]:
    """By its key, the data of each event of a workflow that this revision has not added again."""
    entries = FeedEntry.objects.filter(run=run_id, **which).exclude(key="").order_by("sequence")
    latest = {one.key: one for one in entries.only("key", "revision", "data_json")}
    return {key: one.data_json for key, one in latest.items() if one.revision < revision}


def add_text(run_id: UUID, position: int, piece: str) -> None:
    _add(run_id, FeedKind.TEXT, position=position, text=piece)


def end_text(run_id: UUID, position: int, answer: str) -> None:
    """The whole answer replaces the text so far. With no answer, that text is taken back."""
    entries = FeedEntry.objects.filter(run=run_id, position=position)
    freed = _delete(entries.exclude(kind=FeedKind.RETRACT))
    if answer or freed:
        kind = FeedKind.ANSWER if answer else FeedKind.RETRACT
        _add(run_id, kind, position=position, text=answer, freed=freed)


def take_back_text_of(run: LoadedRun, operation_id: UUID) -> None:
    """Retract the live text of a call whose worker is lost. It locks only if there is any."""
    of_call = Step.objects.filter(run=run.id, operation=operation_id).values("position")
    pieces = FeedEntry.objects.filter(run=run.id, kind=FeedKind.TEXT, position__in=of_call)
    if (position := run.read(pieces.values_list("position", flat=True).first)) is not None:
        run.require_lock()
        end_text(run.id, position, "")


def _add(run_id: UUID, kind: FeedKind, *, text: str, freed: int = 0, **fields: Any) -> None:
    feed = Feed.objects.defer("counts").get_or_create(pk=run_id)[0]
    text, sequence = storable(text, _LONGEST_TEXT), feed.last_sequence + 1
    size = _BYTES_OF_A_ROW + len(text.encode()) + len(fields.get("data_json", "").encode())
    if (total := feed.size - freed + size) > MAX_BYTES:
        total -= _delete_oldest(run_id, total - MAX_BYTES * 3 // 4)
    FeedEntry.objects.create(
        run_id=run_id, sequence=sequence, kind=kind, text=text, size=size, **fields
    )
    Feed.objects.filter(pk=run_id).update(last_sequence=sequence, size=total)


def _delete_oldest(run_id: UUID, wanted_bytes: int) -> int:
    entries, found, last = FeedEntry.objects.filter(run=run_id), 0, 0
    for sequence, size in entries.order_by("sequence").values_list("sequence", "size"):
        if found < wanted_bytes:
            found, last = found + size, sequence
    return _delete(entries.filter(sequence__lte=last))


def _delete(entries: QuerySet[FeedEntry]) -> int:
    """Returns how many bytes that has freed."""
    if freed := entries.aggregate(size=Sum("size"))["size"] or 0:
        entries.delete()
    return int(freed)
