"""The body of the send: one message, handed to the project's mail backend."""

from contextlib import suppress

from django.core.mail.backends.smtp import EmailBackend as SmtpBackend

from durable_agent import mail_backends
from durable_agent.api import current
from durable_agent.errors import DurableError, NotSent
from durable_agent.rules.policies import Clues
from durable_agent.senders.email import anymail, checks, headers, mime, repeats, smtp
from durable_agent.senders.email.message import Email, Sent
from durable_agent.senders.email.origin import Origin
from durable_agent.steps.context import Current


def deliver_email(email: Email) -> Sent:
    """Hand one message to the project's mail backend. Call it once, in the body of a `SendTask`.

    `NotSent` and `Refused` mean that the message was not accepted. After any other error, it may
    have been.
    """
    step = current()
    try:
        origin = _origin(email, step)
        backend = mail_backends.default()
        checks.findings(email, backend)  # Again, so that no task can leave them out.
    except Exception as error:
        raise NotSent(str(error)) from error
    sent = origin.as_sent()
    message = mime.compose(email, sent.message_id)
    if isinstance(backend, SmtpBackend):
        count, sent.refused, sent.tls = smtp.send(backend, message)
    elif anymail.owns(backend):
        count, sent.refused = anymail.send(backend, message, origin)
        step.provider_ids += anymail.message_ids(message)
    else:
        count = backend.send_messages([message])
    if not count:
        raise DurableError(
            f"The mail backend {type(backend).__module__} reported no message as sent, and no "
            f"reason. Ask the provider whether it has {sent.message_id}."
        )
    return sent


def clues_to(email: Email) -> Clues:
    """How to find the message that `deliver_email` sends, in a mail server's or provider's log."""
    origin = _origin(email, current())
    sent = origin.as_sent()
    ids = {"Message-ID": sent.message_id}
    with suppress(Exception):  # The Message-ID is worth showing even if the backend is broken.
        if anymail.owns(mail_backends.default()):  # Some providers give it an id of their own.
            ids["Metadata"] = origin.label
    recipients = {"To": email.to, "Cc": email.cc, "Bcc": email.bcc}
    details = {name: ", ".join(some) for name, some in recipients.items() if some}
    return Clues(ids, {**details, "Subject": email.subject}, sent)


def _origin(email: Email, step: Current) -> Origin:
    operation_id = str(step.operation_id or step.idempotency_key)
    domain = headers.ascii_domain(headers.mailbox(email.from_email))
    return Origin(operation_id, domain, repeats.number_of(operation_id, step.attempt))
