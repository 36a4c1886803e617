"""The log of actions."""

from uuid import UUID

from durable_agent import db
from durable_agent.models import Activity
from durable_agent.rules.people import Person
from durable_agent.text import storable

MAX_SUBJECT = 1_000


def record_error(run_id: UUID, finding: str) -> bool:
    """Log it once for the run, which may meet it at each check. Returns whether it is new."""
    subject = storable(finding, MAX_SUBJECT)
    with db.transaction():
        known = Activity.objects.filter(run_id=run_id, action="error", subject=subject)
        if is_new := not known.exists():
            record("error", None, run_id, subject)
    return is_new


def record(action: str, by: Person | None, run_id: UUID | None, subject: str = "") -> None:
    """Call it in the action's own transaction. `subject` holds names, and never a payload."""
    Activity.objects.create(
        run_id=run_id,
        action=action,
        subject=storable(subject, MAX_SUBJECT),
        user_id=by.id if by else "",
        username=by.name if by else "",
        created_at=db.Now(),
    )
