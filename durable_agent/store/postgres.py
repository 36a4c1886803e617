"""On PostgreSQL a commit is one statement, generated from its fences and writes.

It holds no business rule. Its one parameter is a JSON list with a list of values for each commit,
so the commits of many runs can share it. For a checkpoint it reads, in short:

    WITH given AS (SELECT v FROM jsonb_array_elements(%s) WHERE the clock is as reckoned),
    fence_0 AS (SELECT v FROM given, LATERAL (SELECT FROM run WHERE ... FOR UPDATE SKIP LOCKED)),
    write_0 AS (INSERT INTO step SELECT v->>6, v->>7, ... FROM fence_0),
    write_1 AS (UPDATE run SET lease_until = v->>25, ... FROM fence_0 WHERE ...)
    SELECT the commits that passed

It never waits for a fence's lock, since that would hold up the other runs. A commit that meets a
lock is refused like one that is stale, and `Lease` makes it again by itself.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from itertools import count
from typing import Any, TypeAlias, cast
from weakref import WeakKeyDictionary

from django.conf import settings
from django.db import DataError, IntegrityError
from django.db.backends.utils import CursorWrapper
from django.db.models import Field, JSONField
from pydantic_core import to_json

from durable_agent import clock_changes, db
from durable_agent.codec import columns
from durable_agent.models import Channel
from durable_agent.models.base import Table
from durable_agent.models.fields import PrivateText
from durable_agent.store import batches, clock, connections
from durable_agent.store.changes import Changes, FenceFailed, Verb
from durable_agent.store.clock import Clock
from durable_agent.store.connections import Database, Pool

PAUSE_LOCK = int.from_bytes(b"durable", "big")
_MAX_PARTS = 40  # A commit with more, which is rare, would be a statement that is never used again.

# A commit's shape: its tables and columns, without the values. Equal shapes have equal SQL.
FenceShape: TypeAlias = tuple[type[Table], tuple[str, ...], bool]
WriteShape: TypeAlias = tuple[type[Table], Verb, tuple[str, ...]]


def fits(changes: Changes) -> bool:
    return changes.size() <= _MAX_PARTS


def commit(changes: Changes, pool: Database | None) -> Clock:
    """Commit in one statement. With no pool it joins the open transaction, and is not shared."""
    values: list[Any] = [changes.not_before, changes.not_after]
    fences, writes = [], []
    for model, pk, expected, is_shared in changes.fences:
        fences.append((model, tuple(expected), is_shared))
        values += pk, *expected.values()
    for write in changes.writes.values():
        writes.append(shape := (type(write.row), write.verb, write.fields))
        values += _reader(shape)(write.row)
    sql, own = _commit_sql(tuple(fences), tuple(writes)), to_json(_exact(values))
    if pool is None:
        [answer] = _send(sql, db.connection(), [own])
    else:
        answer = batches.share(cast(Pool, pool), sql, own, partial(_send, sql), len(own))
    if answer is None:
        raise FenceFailed
    return answer


def insert(rows: Sequence[Table]) -> None:
    """Rows of one table, in the open transaction. Several times as fast as `bulk_create`."""
    shape = type(rows[0]), Verb.INSERT, ()
    sql = _write_sql(shape, count(), "jsonb_array_elements(%s::jsonb) AS v")
    with db.connection().cursor() as cursor:
        cursor.execute(sql, [as_json(list(map(values_of, rows)))])


def as_json(values: object) -> str:
    return to_json(values, fallback=str).decode()


def execute(connection: Any, sql: str, params: Sequence[Any]) -> list[Any]:
    """Run a statement and return its rows. On the engine's connections it is planned once."""
    rows = _fetch(connection, sql, params)
    if clock_changes.affect(connection):
        return [tuple(map(clock_changes.read, row)) for row in rows]
    return rows


def _fetch(connection: Any, sql: str, params: Sequence[Any]) -> list[Any]:
    connection.ensure_connection()
    if not connections.can_prepare(connection):
        with connection.cursor() as cursor:
            cursor.execute(sql, params)
            return list(cursor.fetchall())
    cursors = _cursors.get(connection) or _cursors.setdefault(connection, {})
    cursor, numbered = cursors.get(sql) or (None, numbered_sql(sql))
    if cursor is None or cursor.cursor.connection is not connection.connection:
        cursor = _new_cursor(connection)
        cursors[sql] = cursor, numbered
    cursor.execute(numbered, params)
    return list(cursor.cursor.fetchall())


# A cursor that repeats its statement keeps what it has worked out about the types in it.
_cursors: WeakKeyDictionary[Any, dict[str, tuple[Any, str]]] = WeakKeyDictionary()


def _new_cursor(connection: Any) -> CursorWrapper:
    psycopg = connection.Database
    cursor = psycopg.RawCursor(connection.connection)
    if settings.USE_TZ:  # Django's loader then gives the same times, at ten times the cost.
        times = psycopg.adapters.types["timestamptz"].oid
        loader = psycopg.adapters.get_loader(times, psycopg.pq.Format.TEXT)
        cursor.adapters.register_loader(times, loader)
    return CursorWrapper(cursor, connection)


def numbered_sql(sql: str) -> str:
    """With PostgreSQL's own placeholders: `$1`, `$2` and so on."""
    return sql % tuple(f"${place + 1}" for place in range(sql.count("%s")))


def _send(sql: str, connection: Any, commits: list[bytes]) -> list[Clock | None]:
    """For each commit, the database's clock if it passed its fences, and otherwise None.

    No two of them write the same row: each writes only what belongs to the run whose lease it has.
    """
    values = b"[%b]" % b",".join(commits)
    asked_at = clock.monotonic()
    try:
        [(numbers, now, _)] = execute(connection, sql, [values.decode()])
    except (DataError, IntegrityError):  # As when two runs take one key. Each then tries alone.
        return [None] * len(commits)
    passed = set(numbers)
    answer = Clock(now, asked_at, clock.monotonic())
    return [answer if place + 1 in passed else None for place in range(len(commits))]


@lru_cache(maxsize=256)
def _commit_sql(fences: tuple[FenceShape, ...], writes: tuple[WriteShape, ...]) -> str:
    """Each fence reads from the one before it, which makes PostgreSQL lock them in that order."""
    places, source = count(2), "given"
    is_valid = [f"{db.POSTGRESQL_CLOCK} BETWEEN (v->>0)::timestamptz AND (v->>1)::timestamptz"]
    if any(verb is Verb.INSERT for _, verb, _ in writes):
        # An insert can still wait, for another transaction that has inserted the same key.
        is_valid.append("set_config('lock_timeout', '1s', true) <> ''")
    if any(model is Channel for model, _, _ in fences):
        # Commits would otherwise share the fence's row without a break, and starve a pause.
        is_valid.append(f"pg_try_advisory_xact_lock_shared({PAUSE_LOCK})")
    given = "SELECT v, n FROM jsonb_array_elements(%s::jsonb) WITH ORDINALITY AS commits(v, n)"
    parts = [f"given AS MATERIALIZED ({given} WHERE {' AND '.join(is_valid)})"]
    for number, fence in enumerate(fences):
        held = f"SELECT v, n FROM {source}, LATERAL ({_fence_sql(fence, places)}) AS held"
        parts.append(f"{(source := f'fence_{number}')} AS MATERIALIZED ({held})")
    for number, write in enumerate(writes):
        parts.append(f"write_{number} AS ({_write_sql(write, places, source)})")
    passed = f"ARRAY(SELECT n FROM {source})"
    return f"WITH {', '.join(parts)} SELECT {passed}, {db.POSTGRESQL_CLOCK}, {db.COMMIT_DURABLY}"


def _fence_sql(shape: FenceShape, places: Iterator[int]) -> str:
    """The conditions are in the locking query, so they are tested on the row's latest version."""
    model, names, is_shared = shape
    pk, *others = _fields(model, ("pk", *names))
    tests = [f'"{pk.column}" = {value_sql(pk, next(places))}']
    tests += [f'"{f.column}" IS NOT DISTINCT FROM {value_sql(f, next(places))}' for f in others]
    lock = "FOR SHARE" if is_shared else "FOR NO KEY UPDATE"
    return f"SELECT FROM {model._meta.db_table} WHERE {' AND '.join(tests)} {lock} SKIP LOCKED"


def _write_sql(shape: WriteShape, places: Iterator[int], source: str) -> str:
    model, verb, _ = shape
    table, key = model._meta.db_table, [f'"{field.column}"' for field in _fields(model, model.KEY)]
    values = {f'"{field.column}"': value_sql(field, next(places)) for field in _written(shape)}
    if verb is Verb.UPDATE:
        changed = ", ".join(f"{name} = {sql}" for name, sql in values.items() if name not in key)
        # The last condition follows from the others. It keeps the plan on the index however small
        # the table was when the plan was made.
        tests = [f"{name} = {values[name]}" for name in key]
        tests.append(f"{key[0]} = ANY(ARRAY(SELECT {values[key[0]]} FROM {source}))")
        return f"UPDATE {table} SET {changed} FROM {source} WHERE {' AND '.join(tests)}"
    selected = ", ".join(values.values())
    sql = f"INSERT INTO {table} ({', '.join(values)}) SELECT {selected} FROM {source}"
    if verb is Verb.UPSERT:
        changed = ", ".join(f"{name} = EXCLUDED.{name}" for name in values if name not in key)
        return f"{sql} ON CONFLICT ({', '.join(key)}) DO UPDATE SET {changed}"
    return f"{sql} ON CONFLICT DO NOTHING" if verb is Verb.INSERT_IF_MISSING else sql


def value_sql(field: "Field[Any, Any]", place: int) -> str:
    if isinstance(field, JSONField):
        return f"v->{place}"
    # With no length, since a cast would cut off what is too long, and an insert refuses it.
    return f"(v->>{place})::{str(field.db_type(db.connection())).partition('(')[0]}"


@cache
def _reader(shape: WriteShape) -> Callable[[Table], list[Any]]:
    """A function that gives a row's values in the order of the shape's SQL."""
    fields = _written(shape)
    names = [field.attname for field in fields]
    private = [(at, f.is_json) for at, f in enumerate(fields) if isinstance(f, PrivateText)]

    def read(row: Table) -> list[Any]:
        values = list(map(vars(row).__getitem__, names))
        for place, is_json in private:
            if values[place]:
                values[place] = columns.write(values[place], is_json=is_json)
        return values

    return read


def values_of(row: Table) -> list[Any]:
    """In the order of `row.written_fields()`."""
    return _exact(_reader((type(row), Verb.INSERT, ()))(row))


def _exact(values: list[Any]) -> list[Any]:
    return values if settings.USE_TZ else list(map(clock_changes.write, values))


def _written(shape: WriteShape) -> list["Field[Any, Any]"]:
    model, verb, names = shape
    return _fields(model, (*model.KEY, *names)) if verb is Verb.UPDATE else model.written_fields()


def _fields(model: type[Table], names: Sequence[str]) -> list["Field[Any, Any]"]:
    by_name = {"pk": model._meta.pk, **{f.attname: f for f in model._meta.concrete_fields}}
    return [by_name[name] for name in names]
