"""Answering a customer: gather the facts, draft a reply, send it once approved, and note that."""

from celery import Signature
from django.utils import timezone

from durable_agent import PaidTask, StepTask, current, describe
from durable_agent.senders import Email, Sent, send_email
from project.desk import drafter
from project.desk.models import Ticket
from project.desk.schemas import Context, Message


@StepTask.task(name="desk.gather", atomic=True)
def gather(message: Message) -> Context:
    """Atomic: the ticket commits with the checkpoint, so a crash never makes a second one.

    A revision runs it again on purpose, perhaps with a corrected message. That updates the ticket.
    """
    ticket, _ = Ticket.objects.update_or_create(
        run_id=current().run_id,
        defaults={
            "reference": message.id,
            "name": message.name,
            "email": message.email or "",
            "category": message.category,
            "text": message.text,
        },
    )
    describe(title=message.title, about=ticket.about)  # For a run that `.delay()` started.
    history = Ticket.objects.filter(email=message.email) if message.email else Ticket.objects.none()
    newest_first = history.filter(pk__lt=ticket.pk).order_by("-pk")
    earlier = list(newest_first.values_list("text", flat=True)[:3])
    return Context(ticket=ticket.pk, address=ticket.reply_address, message=message, earlier=earlier)


@PaidTask.task(name="desk.draft", timeout=120, repeat_unknown=1)
def draft(context: Context) -> Email:
    """A stored draft is never bought again. One that a crash lost is, once, without asking."""
    return drafter.as_email(context, drafter.write(context, timeout=current().remaining))


@StepTask.task(name="desk.mark_answered", atomic=True)
def mark_answered(sent: Sent | None) -> Sent | None:
    Ticket.objects.filter(run_id=current().run_id).update(answered_at=timezone.now())
    return sent


def answer(message: Message) -> Signature:
    """An ordinary Celery chain. Start it with `.delay()`."""
    return gather.s(message) | draft.s() | send_email.s() | mark_answered.s()
