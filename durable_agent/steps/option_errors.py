"""Errors in the functions that a project hands us, such as `ref=` or a router.

The engine often has a safe way to go on without the function's answer. The error is still a bug
that somebody has to mend, so it is logged, and stored in the run's activity, once for each run.
"""

import logging
import traceback
from contextlib import suppress
from pathlib import Path
from uuid import UUID

from django.db import Error

from durable_agent.store import activity
from durable_agent.store.connections import CALLERS

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parents[1]


def report(run_id: UUID, source: str, error: Exception) -> None:
    """Name the error's class and where it was raised. Its message may hold personal data."""
    report_finding(run_id, f"{source} raised {type(error).__name__}{_place_of(error)}")


def report_finding(run_id: UUID, finding: str) -> None:
    """Log and store it. A database error is ignored: the caller may have an effect to record."""
    is_new = True
    with suppress(Error):
        is_new = CALLERS.run(lambda: activity.record_error(run_id, finding))
    if is_new:
        log.error("Run %s: %s.", run_id, finding)


def _place_of(error: Exception) -> str:
    """The first line outside this package, which is in the function that was handed to us."""
    for frame, line in traceback.walk_tb(error.__traceback__):
        path = Path(frame.f_code.co_filename)
        is_plumbing = frame.f_globals.get("__name__", "").startswith(("celery.", "contextlib"))
        if not (is_plumbing or path.is_relative_to(_PACKAGE)):
            return f" at {path.name}:{line}"
    return ""
