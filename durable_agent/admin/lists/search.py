"""The search box. It matches whole values, since only those are found in an index."""

from typing import Any
from uuid import UUID

from django.db.models import Q

from durable_agent.evidence.hashes import sha256
from durable_agent.models import Operation, Run, visibility
from durable_agent.reports.filters import Filters, parse_label
from durable_agent.reports.joins import Rows
from durable_agent.text import storable

MAX_RUNS = 100  # Runs can share the id of a result.


def search(rows: Rows, term: str, user: Any) -> Rows:
    """The rows of the user's runs that the term names, or else of those that have it as a label."""
    if storable(term) != term:
        return rows.none()
    named, wanted = Q(key_hash=sha256(term)) | Q(result_id=term), _as_uuid(term)
    if wanted:
        named |= Q(pk=wanted) | Q(result_id=str(wanted))
    ids = list(visibility.runs(user).filter(named).values_list("pk", flat=True)[:MAX_RUNS])
    if not ids and (label := _as_label(term)):
        return Filters(labels=[label]).apply(rows, user)
    found = Q(pk__in=ids) if rows.model is Run else Q(run_id__in=ids)
    if wanted and rows.model is not Run:
        found |= Q(pk=wanted) if rows.model is Operation else Q(operation_id=wanted)
    return rows.filter(found)


def _as_label(text: str) -> tuple[str, str] | None:
    try:
        return parse_label(text)
    except ValueError:
        return None


def _as_uuid(text: str) -> UUID | None:
    try:
        return UUID(text)
    except ValueError:
        return None
