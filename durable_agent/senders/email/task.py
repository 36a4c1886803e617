"""`send_email`, and the base class that gives another task the same options."""

from durable_agent.rules.policies import UNSCORED, Clues, Review
from durable_agent.senders.email.checks import verify_email
from durable_agent.senders.email.delivery import clues_to, deliver_email
from durable_agent.senders.email.headers import mailbox
from durable_agent.senders.email.message import Email, Sent
from durable_agent.tasks import SendTask


def _review(email: Email) -> Review:
    """The HTML is dropped if only the body is edited, so a reviewer may edit that too."""
    return Review(editable=["subject", "body", "html"] if email.html else ["subject", "body"])


def _score(email: Email) -> object:
    return UNSCORED if email.confidence is None else email.confidence


def _emails(*args: object, **kwargs: object) -> list[Email]:
    """It takes any arguments, since a subclass's task may have others in place of an `Email`."""
    return [one for one in (*args, *kwargs.values()) if isinstance(one, Email)]


def _look_for(*args: object, **kwargs: object) -> Clues:
    emails = _emails(*args, **kwargs)
    return clues_to(emails[0]) if len(emails) == 1 else Clues()


def _recipients(*args: object, **kwargs: object) -> list[str]:
    emails = _emails(*args, **kwargs)
    addresses = [one for email in emails for one in (*email.to, *email.cc, *email.bcc)]
    return [mailbox(one).addr_spec for one in addresses]


def _ref(sent: Sent) -> str:
    return sent.ref


class EmailTask(SendTask):
    """The base class for a task that takes an `Email` and returns `deliver_email(email)`.

    It has the options of `send_email`. The channel is `email`, the score is the message's
    `confidence`, and a reviewer may edit its subject, body and HTML.
    """

    channel = "email"
    about = staticmethod(_recipients)
    review = staticmethod(_review)
    score = staticmethod(_score)
    verify = staticmethod(verify_email)
    ref = staticmethod(_ref)
    look_for = staticmethod(_look_for)


@EmailTask.task(name="durable_agent.send_email")
def send_email(email: Email) -> Sent | None:
    """Send one approved message, once.

    The result is None only when a person resolved the send as happened, and gave no result.
    """
    return deliver_email(email)
