"""The body of the send: one message, handed to the project's mail backend."""

from django.core.mail.backends.smtp import EmailBackend as SmtpBackend

from durable_agent import mail_backends
from durable_agent.api import current
from durable_agent.errors import DurableError, NotSent
from durable_agent.senders.email import anymail, checks, headers, mime, repeats, smtp
from durable_agent.senders.email.message import Email, Sent
from durable_agent.senders.email.origin import Origin


def deliver_email(email: Email) -> Sent:
    """Call it once, in the body of a `SendTask`.

    `NotSent` and `Refused` mean that the message was not accepted. After any other error, it may
    have been.
    """
    step, domain = current(), headers.ascii_domain(headers.mailbox(email.from_email))
    operation_id = str(step.operation_id or step.idempotency_key)
    try:
        repeat = repeats.number_of(operation_id, step.attempt)
        backend = mail_backends.default()
        checks.findings(email, backend)  # Again, so that no task can leave them out.
    except Exception as error:
        raise NotSent(str(error)) from error
    origin = Origin(operation_id, domain, repeat)
    sent = origin.as_sent()
    message = mime.compose(email, sent.message_id)
    if isinstance(backend, SmtpBackend):
        count, sent.refused, sent.tls = smtp.send(backend, message)
    elif anymail.owns(backend):
        count, sent.refused = anymail.send(backend, message, origin)
    else:
        count = backend.send_messages([message])
    if not count:
        raise DurableError(
            f"The mail backend {type(backend).__module__} reported no message as sent, and no "
            f"reason. Ask the provider whether it has {sent.message_id}."
        )
    return sent
