"""Whether a run started under a later version of its workflow than this process has.

Older code must leave such a run. It would store steps that the newer code does not ask for, or with
other input, and the run would block as soon as a new worker took it.
"""

import re
import time
from datetime import datetime, timedelta
from functools import partial

from durable_agent.celery.worker import this_worker
from durable_agent.models import Run
from durable_agent.models.indexes import MOVING
from durable_agent.rules import causes
from durable_agent.rules.causes import Stop
from durable_agent.rules.plan import PlanNode
from durable_agent.steps.spec import find_spec
from durable_agent.store.leases import Lease

# A version with no order is only guessed to be newer. So a wrong guess holds a run no longer than
# this, which is meant to outlast a rolling deploy.
GUESS_HOLDS_FOR = timedelta(minutes=10)
_RECENT_RUNS = 100

# The kinds of version that have an order: 2, "v2" or "1.10.0"; and "2027-01-31". Text of seven
# digits or more may be a commit's hash.
_ORDERED = (re.compile(r"[vV]?\d{1,6}(\.\d+)*"), re.compile(r"\d{4}(-\d\d){1,2}"))


def why_too_old(node: PlanNode, lease: Lease | None = None) -> Stop | None:
    """Why this code must leave the workflow to newer code, or None if it may run it.

    For versions with no order it can only guess, and does so only for a worker, which gives its
    `lease`.
    """
    theirs, spec = node.options.get("version"), find_spec(node.task)
    if theirs is None or spec is None:
        return None
    ours = getattr(spec.task, "version", None)
    if str(theirs) == str(ours):
        return None
    is_newer = ours is None or _is_later(theirs, ours)
    if is_newer is None:
        is_newer = lease is not None and _came_after_this_worker(str(theirs), lease)
    if not is_newer:
        return None
    found = "no version" if ours is None else f"version {ours}"
    return causes.NEWER_VERSION(task=node.task, version=str(theirs), found=found)


def _is_later(one: object, other: object) -> bool | None:
    """None if the two have no order, as names and commit hashes have none."""
    if isinstance(one, int) and isinstance(other, int):
        return one > other
    texts = str(one), str(other)
    if not any(all(map(kind.fullmatch, texts)) for kind in _ORDERED):
        return None
    first, second = ([int(part) for part in re.findall(r"\d+", text)] for text in texts)
    return first > second


def _came_after_this_worker(version: str, lease: Lease) -> bool:
    """A version that no run had when this worker started was presumably deployed after it."""
    if this_worker.started_at is None:
        return False
    run = lease.run
    started = run.now - timedelta(seconds=time.monotonic() - this_worker.started_at)
    if run.row.created_at < max(started, run.now - GUESS_HOLDS_FOR):
        return False
    return version not in lease.read(partial(_versions_before, started, run.row.task))


def _versions_before(moment: datetime, task: str) -> set[str]:
    earlier = Run.objects.filter(task=task, created_at__lt=moment).exclude(state__in=MOVING)
    return set(earlier.order_by("-pk").values_list("version", flat=True)[:_RECENT_RUNS])
