"""What receipts state, and whether to believe one."""

import json
from base64 import b64decode
from datetime import datetime
from typing import Any

from durable_agent import codec
from durable_agent.evidence.receipts import ReceiptKind
from durable_agent.models import Operation, Receipt
from durable_agent.reports.viewers import Viewer
from durable_agent.rules.states import Action


def signed_at(receipt: Receipt) -> datetime | None:
    """The time that the receipt states. Its row's own is not signed."""
    try:
        return datetime.fromisoformat(unverified(receipt.envelope)["predicate"]["at"])
    except (LookupError, TypeError, ValueError):
        return None


def as_shown(envelope: str, viewer: Viewer) -> tuple[Any, bool]:
    """What it claims, less what this viewer may not see, and whether that is all of it."""
    whole = unverified(envelope)
    statement = json.loads(viewer.without_hidden_ids(json.dumps(whole)))
    match statement:
        case {"predicate": {"gate": {"verify": {"returned": returned} as check}}}:
            if returned is not None and not viewer.sees_payloads:
                check["returned"] = "(hidden)"
    return statement, statement == whole


def unverified(envelope: str) -> Any:
    """What an envelope claims, if it can be read at all."""
    try:
        statement = json.loads(b64decode(json.loads(envelope)["payload"]))
        codec.encode(statement)  # Refuses what is nested too deeply to show.
    except (KeyError, RecursionError, TypeError, ValueError):
        return None
    return statement


def resolutions(operation: Operation, action: Action) -> list[dict[str, Any]]:
    """Oldest first. Only a receipt says which attempt, effect or run a resolution was about."""
    rows = operation.receipts.filter(kind=ReceiptKind.RESOLUTION)
    found = []
    for envelope in rows.values_list("envelope", flat=True):
        match unverified(envelope):
            case {"predicate": {"action": said} as predicate} if said == action:
                found.append(dict(predicate))
    return found
