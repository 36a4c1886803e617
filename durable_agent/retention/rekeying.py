"""Bringing stored values under the first of `ENCRYPTION_KEYS`, beside live workers.

Like every other write, each one here holds its run's lock, so it never undoes a worker's.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import itemgetter, or_
from typing import Any
from uuid import UUID

from django.db.models import Count, F, Q, QuerySet, Value
from django.db.models.functions import StrIndex, Substr

from durable_agent import codec, db
from durable_agent.codec import cipher, columns, storage
from durable_agent.errors import Unreadable
from durable_agent.models import (
    Approval,
    Decision,
    Event,
    FeedEntry,
    Identifier,
    Notice,
    Payload,
    Run,
    Step,
    paging,
)
from durable_agent.models.base import Table
from durable_agent.models.fields import PrivateText
from durable_agent.rules.states import RunState

BATCH = 100
UNENCRYPTED = "unencrypted"

# Each table with private columns, and the way from it to its run.
TABLES: dict[type[Table], str] = {
    Run: "pk",
    Step: "run",
    Event: "run",
    FeedEntry: "run",
    Identifier: "run",
    Approval: "run",
    Notice: "run",
    Payload: "operation__run",
    Decision: "operation__run",
}


def reencrypt() -> Iterator[int]:
    """Yields how many rows each transaction rewrote. What it cannot open, it leaves as it is."""
    for table, run in TABLES.items():
        stale = table.objects.filter(reduce(or_, map(_is_stale, _private(table))))
        # For runs both columns are "pk", and Django 5.2.0 would give only one of them by name.
        for batch in paging.batches(stale.values_list("pk", F(run)), BATCH, pk_of=itemgetter(0)):
            by_run = defaultdict(list)
            for pk, run_id in batch:
                by_run[run_id].append(pk)
            for run_id, pks in by_run.items():
                yield _rewrite(run_id, table, pks)


def left() -> Counter[str]:
    """How many values are not under the first key: by the id of their key, or `UNENCRYPTED`."""
    found: Counter[str] = Counter()
    for table in TABLES:
        for field in _private(table):
            stale = table.objects.filter(_is_stale(field)).order_by()
            is_sealed = _has_mark(field, cipher.PREFIX) & ~_has_mark(field, cipher.mark(""))
            at = StrIndex(field.name, Value(cipher.PREFIX)) + len(cipher.PREFIX)
            key = Substr(field.name, at, cipher.ID_LENGTH)
            found.update(dict(stale.filter(is_sealed).values_list(key).annotate(Count("pk"))))
            found[UNENCRYPTED] += stale.exclude(is_sealed).count()
    return +found


def _private(table: type[Table]) -> list[PrivateText[Any, Any]]:
    return [field for field in table._meta.fields if isinstance(field, PrivateText)]


def _has_mark(field: PrivateText[Any, Any], mark: str) -> Q:
    """Select rows whose column begins with `mark`, or is a reference whose file's key has it."""
    name = field.name
    in_reference = Q((f"{name}__startswith", storage.PREFIX), (f"{name}__contains", mark))
    return Q((f"{name}__startswith", mark)) | (in_reference if field.is_json else Q())


def _is_stale(field: PrivateText[Any, Any]) -> Q:
    needs_no_key = ["", *(columns.NEVER_SEALED if field.is_json else ())]
    has_value = Q((f"{field.name}__isnull", False)) & ~Q((f"{field.name}__in", needs_no_key))
    return has_value & ~_has_mark(field, cipher.mark(cipher.key_ids()[0]))


def _rewrite(run_id: UUID, table: type[Table], pks: Sequence[Any]) -> int:
    fields, rewritten, has_clear_files = _private(table), 0, False
    with db.transaction():
        run = Run.objects.locked().filter(pk=run_id).first()
        for pk in pks if run else ():  # One at a time, since each may hold megabytes.
            row = table.objects.filter(pk=pk)
            texts = row.values(*(field.name for field in fields)).first()
            if not texts:
                continue
            json_texts = (texts[field.name] or "" for field in fields if field.is_json)
            has_clear_files |= any(map(storage.is_clear_file, json_texts))
            if table is Identifier and not isinstance(texts["text"], columns.Locked):
                texts |= Identifier.hashed(texts["text"])
            rewritten += row.update(**texts)  # The fields seal what they write.
    if has_clear_files:
        _replace_files(run_id)
    return rewritten


def _replace_files(run_id: UUID) -> None:
    """Replace the run's unencrypted files in `STORAGE` with encrypted ones.

    They are replaced all at once, since several rows may name one file. A running run is skipped,
    since its worker may hold the old names in memory.
    """
    with db.transaction():
        run = Run.objects.locked().filter(pk=run_id).exclude(state=RunState.RUNNING).first()
        if run is None:
            return
        names, is_done = set(), True
        for rows, name in _references(run_id):
            for pk, reference in rows.values_list("pk", name):
                try:
                    if storage.is_clear_file(reference):
                        anew = codec.dumps(codec.loads(reference), run=run_id)
                        rows.model.objects.filter(pk=pk).update(**{name: anew})
                        names.add(reference.rpartition("/")[2])
                except Unreadable:
                    is_done = False
    # Files that no row names are deleted only if the run has ended: until then, a worker may be
    # about to store a reference to one.
    if is_done:
        storage.delete(
            run_id, lambda name: name in names or (run.has_ended and name.endswith(storage.CLEAR))
        )


def _references(run_id: UUID) -> Iterator[tuple[QuerySet[Any], str]]:
    for table, run in TABLES.items():
        for name in (field.name for field in _private(table) if field.is_json):
            yield (
                table.objects.filter(Q((run, run_id), (f"{name}__startswith", storage.PREFIX))),
                name,
            )
