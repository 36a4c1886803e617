"""Sending the signal `erasing`, on which a site clears its own tables.

It is sent inside the erasing transaction, before anything is removed. A receiver that fails, or a
process that dies, therefore leaves the runs as they were, and they can be erased again. A signal
after the commit would need a copy of the customer's identifiers, kept until it was delivered.
"""

import logging
import traceback
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any
from uuid import UUID

from durable_agent import db, tenants
from durable_agent.errors import DurableError
from durable_agent.models import Run
from durable_agent.signals import erasing
from durable_agent.tenants import Tenant

log = logging.getLogger(__name__)


def is_heard() -> bool:
    """Whether the site has connected any receiver to `erasing`."""
    return erasing.has_listeners(Run)


def clear_runs(members: Sequence[UUID], user: Any, labels: Mapping[str, Any]) -> None:
    for ids in db.chunks(members) if is_heard() else ():
        by_schema = defaultdict(list)
        for run in Run.objects.filter(pk__in=ids).defer("plan_json", "result_json").order_by("pk"):
            by_schema[Tenant.of(run.labels).schema].append(run)
        for schema, runs in by_schema.items():
            left = f"The run {members[0]} was not erased"
            _send(schema, left, runs=runs, about=(), user=user, labels=labels)


def clear_customer(about: tuple[str, ...], user: Any, labels: Mapping[str, Any]) -> None:
    left = "The site's own data about the customer was not cleared"
    _send(Tenant.of(labels).schema, left, runs=[], about=about, user=user, labels=labels)


def _send(schema: str, left: str, **arguments: Any) -> None:
    """Send the signal in the tenant's schema. `left` says what stays undone if a receiver fails.

    Only the error's class and traceback are reported, since its message may quote the customer.
    """
    if schema and tenants.is_dropped(schema):
        return
    try:
        with tenants.in_schema(schema):
            erasing.send(Run, **arguments)
    except Exception as error:
        finding = f"{left}: a receiver of the signal `erasing` raised {type(error).__name__}."
        log.error("%s\n%s", finding, "".join(traceback.format_tb(error.__traceback__)))
        raise DurableError(
            f"{finding} The log has its traceback. Mend it, and erase again."
        ) from error
