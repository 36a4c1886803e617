"""The search box of every list. It matches whole values, since only those are found in an index.

A term may be several things at once, as 17 is a ticket's number and an approval's. Each reading of
it is a condition, and a row need meet only one.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from uuid import UUID

from django.db.models import Q, Value
from django.db.models.functions import Lower
from django.db.models.lookups import Exact

from durable_agent.errors import Unreadable
from durable_agent.evidence.hashes import sha256
from durable_agent.models import Approval, Identifier, Observation, Operation, Run
from durable_agent.models.indexes import ref_as_indexed
from durable_agent.reports import joins
from durable_agent.reports.filters import Filters, parse_label
from durable_agent.reports.joins import Rows
from durable_agent.retention import reindexing
from durable_agent.rules.identifiers import IdentifierKind
from durable_agent.rules.permissions import VIEW_PAYLOAD
from durable_agent.rules.policies import STARTER
from durable_agent.runs import deciding
from durable_agent.text import storable

# Asking who may decide runs the project's own code, so only so many approvals are asked.
MAX_ASKED = 200

Warn = Callable[[str], object]

_APPROVAL = re.compile(r"(?:approval\s*)?#?\s*([0-9]{1,18})", re.IGNORECASE)
# A mail's is made of its operation's id, so it is found before anything is known to have left.
_MESSAGE_ID = re.compile(r"(?:message-id:\s*)?<?([0-9a-f-]{36})@[^\s<>]+>?(?:#\d+)?", re.IGNORECASE)
# Some providers, such as Amazon SES, make a mail's Message-ID of their own id and a domain.
_ANY_MESSAGE_ID = re.compile(
    r"(?:message-id:\s*)?<?(?P<whole>(?P<local>[^\s<>@]+)@[^\s<>]+)>?", re.IGNORECASE
)


def search(rows: Rows, term: str, user: Any, warn: Warn) -> Rows:
    """Those of the user's `rows` that the term names. `warn` is told of what was not searched."""
    if storable(term) != term:
        return rows.none()
    found = [*_by_ids(rows.model, term), *_by_ledger(rows.model, term)]
    try:
        found += _by_identifiers(rows, term, user, warn)
    except Unreadable as error:
        warn(str(error))
    named = joins.any_of(rows, found)
    with suppress(ValueError):
        labelled = Filters(labels=[parse_label(term)]).apply(rows, user)
        # A label is best served alone, and few terms are anything else besides.
        return (
            joins.any_of(rows, [*found, Q(pk__in=labelled.values("pk"))])
            if named.exists()
            else labelled
        )
    return named


def _by_ids(model: Any, term: str) -> Iterator[Q]:
    """A run's id, its key or the id of its result, and an approval's number."""
    named = Q(key_hash=sha256(term)) | Q(result_id=term)
    if wanted := _as_uuid(term):
        named |= Q(pk=wanted) | Q(result_id=str(wanted))
    yield from joins.of_runs(model, Run.objects.filter(named), "pk")
    if number := _APPROVAL.fullmatch(term):
        approval = Approval.objects.filter(pk=int(number[1]))
        if model is Approval:  # Not the other versions of the same send.
            yield Q(pk=int(number[1]))
        else:
            yield from joins.of_calls(model, approval)


def _by_ledger(model: Any, term: str) -> Iterator[Q]:
    """An operation's idempotency key, its Message-ID, and the provider's id for its effect."""
    message_id = _MESSAGE_ID.fullmatch(term)
    if wanted := _as_uuid(message_id[1] if message_id else term):
        yield from joins.of_calls(model, Operation.with_key(wanted), call="pk")
    bare = term.removeprefix("<").removesuffix(">")
    spellings = (
        Q(Exact(ref_as_indexed("ref"), ref_as_indexed(one)), Exact(Lower("ref"), Lower(one)))
        for one in map(Value, dict.fromkeys([term, bare, f"<{bare}>"]))
    )
    effects = Observation.objects.filter(
        Q(*spellings, _connector=Q.OR), is_stand_in=False, kind=Observation.EFFECT
    )
    yield from joins.of_calls(model, effects, run="operation__run")


def _by_identifiers(rows: Rows, term: str, user: Any, warn: Warn) -> list[Q]:
    """Titles and identifiers are payloads. A match would confirm a guess at one, so it counts only
    for a user who may see payloads, or who may read the approval that it leads to.
    """
    sees_payloads = user is None or user.has_perm(VIEW_PAYLOAD)
    if not (sees_payloads or rows.model is Approval):
        return []
    if reason := reindexing.why_incomplete(user):
        warn(reason)
    matches = Identifier.objects.matching({term, term.removeprefix("#")})
    if quoted := _ANY_MESSAGE_ID.fullmatch(term):
        by_id = Identifier.objects.matching({quoted["whole"], quoted["local"]})
        matches |= by_id.filter(kind=IdentifierKind.PROVIDER_ID)
    found = joins.of_identifiers(rows.model, matches)
    return found if sees_payloads else _for_reviewer(joins.any_of(rows, found), user, warn)


def _for_reviewer(matches: Rows, user: Any, warn: Warn) -> list[Q]:
    matches = matches.order_by()
    needed = set(matches.values_list("permission", flat=True).distinct()) - {"", STARTER}
    entitled = matches.filter(permission__in=[one for one in needed if user.has_perm(one)])
    entitled = entitled.exclude(exclude_starter=True, run__started_by=user.pk)
    to_ask = matches.filter(permission__in=["", STARTER]).select_related("run", "operation")
    asked = list(to_ask.order_by("-pk")[: MAX_ASKED + 1])
    if asked[MAX_ASKED:]:
        warn(
            f"Only the newest {MAX_ASKED} matches were searched among the approvals whose "
            "reviewers a function chooses. Add a filter."
        )
    theirs = [one.pk for one in asked[:MAX_ASKED] if deciding.is_reviewer(one, user)]
    return [Q(pk__in=entitled.values("pk")), Q(pk__in=theirs)]


def _as_uuid(text: str) -> UUID | None:
    try:
        return UUID(text)
    except ValueError:
        return None
