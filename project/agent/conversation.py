"""Hearing from the customer, and answering. No reply leaves that overlooks a stored message."""

from datetime import timedelta
from uuid import UUID

from django.db import transaction
from django.utils import timezone

from durable_agent import Review, Stale, StepTask, current, notify
from durable_agent.senders import Email, EmailTask, Sent, deliver_email
from project.agent.models import FollowUp
from project.desk.models import Ticket


@transaction.atomic
def follow_up(run_id: UUID, text: str) -> bool:
    """Store a message and tell the run: both or neither. False if it comes too late for that run.

    The event makes a reply that waits for approval check its precondition.
    """
    ticket = Ticket.objects.select_for_update().filter(run_id=run_id).first()
    if (ticket and ticket.answered_at) or not notify(run_id, "follow_up"):
        return False
    FollowUp.objects.create(run_id=run_id, text=text)
    return True


@StepTask.task(name="agent.read_follow_ups")
def read_follow_ups() -> list[str]:
    return [one.text for one in FollowUp.objects.filter(run_id=current().run_id)]


def _is_all_read(follow_ups: list[str]) -> bool:
    return FollowUp.objects.filter(run_id=current().run_id).count() == len(follow_ups)


def _answers_everything(email: Email, follow_ups: list[str]) -> bool:
    if not _is_all_read(follow_ups):
        raise Stale("This reply was withdrawn, because the customer wrote again.")
    return True


@EmailTask.task(
    name="agent.send_reply",
    review=Review(editable=["email.subject", "email.body"], expires=timedelta(days=3)),
    precondition=_answers_everything,
)
def send_reply(email: Email, follow_ups: list[str]) -> Sent | None:
    """`follow_ups` are those that the draft answers. The reviewer sees them beside it."""
    return deliver_email(email)


@StepTask.task(name="agent.close_ticket", atomic=True)
def close_ticket(follow_ups: list[str]) -> bool:
    """False if the customer wrote while the reply was leaving. `follow_up` takes the same lock."""
    ticket = Ticket.objects.select_for_update().get(run_id=current().run_id)
    if not _is_all_read(follow_ups):
        return False
    ticket.answered_at = timezone.now()
    ticket.save(update_fields=["answered_at"])
    return True
