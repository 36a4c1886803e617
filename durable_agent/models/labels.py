"""Conditions on runs' labels, in the form that PostgreSQL's index on them serves."""

import json
import re
from collections.abc import Mapping
from typing import Any
from uuid import UUID

from django.core.exceptions import EmptyResultSet
from django.db.models import Case, F, JSONField, Q, QuerySet, When
from django.db.models.fields.json import KeyTransform, KeyTransformExact
from django.db.models.lookups import Exact

from durable_agent import db
from durable_agent.models import Run
from durable_agent.models.indexes import HAS_LABELS

_FEW = 200
_LOOKUP = re.compile(r"labels__([A-Za-z](?:(?!__).)*)(?:__(exact|in))?")
_TYPED = re.compile(r"true|false|0|-?[1-9][0-9]{0,17}")


def has(name: str, text: str) -> Q:
    """Runs with this label, as a person types it: `7` is the text or the number."""
    values = _readings(text)
    if db.is_postgresql():
        return _contains_any(name, values)
    label = KeyTransform(name, F("labels"), output_field=JSONField())
    # Inside a CASE, since MariaDB finds nothing where a query compares the same label twice.
    matches = (When(KeyTransformExact(label, value), then=1) for value in values)
    return Q(Exact(Case(*matches, default=0), 1))


def implies(condition: Any, name: str, text: str) -> bool:
    """True only if every run that meets an `indexed` condition `has` this label."""
    if isinstance(condition, Q):
        found = [implies(part, name, text) for part in condition.children]
        is_met = any(found) if condition.connector == Q.AND else bool(found) and all(found)
        return is_met and not condition.negated
    match condition:
        case ("labels__contains", Mapping() as wanted):
            return repr(wanted.get(name)) in map(repr, _readings(text))  # Since 1 == True.
    return False


def required_by(condition: Q) -> dict[str, Any] | None:
    """The labels that a condition asks for, such as `Q(labels__tenant=7)`, if it asks no more."""
    if condition.negated or (condition.connector != Q.AND and len(condition) > 1):
        return None
    found: dict[str, Any] = {}
    for part in condition.children:
        own = required_by(part) if isinstance(part, Q) else _required_by_lookup(part)
        if own is None or any(found.setdefault(name, own[name]) != own[name] for name in own):
            return None
    return found


def _required_by_lookup(part: Any) -> dict[str, Any] | None:
    if not isinstance(part, tuple) or not (match := _LOOKUP.fullmatch(part[0])):
        return None
    (name, lookup), value = match.groups(), part[1]
    is_label = not Run._meta.get_field("labels").get_lookup(name)
    return {name: value} if is_label and lookup != "in" and type(value) in (str, int) else None


def few(runs: QuerySet[Run]) -> list[UUID] | None:
    """Their ids, if they are few and those are the faster way to them.

    PostgreSQL overrates a rare label, and two common ones that never meet. It would walk every run
    to fill a page, but with a limit that it cannot foresee it asks the index.
    """
    if not db.is_postgresql():
        return None
    try:
        sql, values = runs.values("id").query.get_compiler(runs.db).as_sql()
    except EmptyResultSet:
        return []
    with db.connection().cursor() as cursor:
        cursor.execute(f"{sql} LIMIT (SELECT %s::integer)", [*values, _FEW + 1])
        ids = [row[0] for row in cursor.fetchall()]
    return None if len(ids) > _FEW else ids


def indexed(condition: Q) -> Q:
    """The same runs. Under a negation nothing changes, since a missing label is NULL there."""
    if condition.negated or condition.connector == Q.XOR or not db.is_postgresql():
        return condition
    return Q(*map(_indexed_part, condition.children), _connector=condition.connector)


def _readings(text: str) -> list[Any]:
    return [text, json.loads(text.lower())] if _TYPED.fullmatch(text.lower()) else [text]


def _indexed_part(part: Any) -> Any:
    if isinstance(part, Q):
        return indexed(part)
    if not isinstance(part, tuple) or not (match := _LOOKUP.fullmatch(part[0])):
        return part
    (name, lookup), value = match.groups(), part[1]
    if Run._meta.get_field("labels").get_lookup(name):
        is_some = name == "contains" and isinstance(value, Mapping) and value
        return Q(part) & HAS_LABELS if is_some else part
    values = value if lookup == "in" else [value]
    is_plain = isinstance(values, list | tuple | set | frozenset) and all(
        type(one) in (str, int, bool) for one in values
    )
    return _contains_any(name, values) if is_plain and values else part


def _contains_any(name: str, values: Any) -> Q:
    return Q(*(("labels__contains", {name: one}) for one in values), _connector=Q.OR) & HAS_LABELS
