"""What an exception of smtplib, or of Django's SMTP backend, proves about the message."""

import smtplib
import ssl

from durable_agent.errors import NotSent, Refused
from durable_agent.rules.inspection import calls, causes

_REFUSALS = (
    smtplib.SMTPAuthenticationError,
    smtplib.SMTPConnectError,
    smtplib.SMTPHeloError,
    smtplib.SMTPNotSupportedError,
    smtplib.SMTPRecipientsRefused,
    smtplib.SMTPSenderRefused,
)

# A dropped connection raises the same error before a message and after it. Only the call that the
# error interrupted tells them apart, and these are the calls that come before.
_BEFORE_THE_MESSAGE = {
    "django.forbid_multi_line_headers",
    "django.prep_address",
    "django.sanitize_address",
    "smtplib.connect",
    "smtplib.ehlo",
    "smtplib.helo",
    "smtplib.login",
    "smtplib.mail",
    "smtplib.rcpt",
    "smtplib.starttls",
}


def smtp_errors(error: BaseException) -> type[NotSent] | type[Refused] | None:
    """Say what the error of smtplib, or of Django's SMTP backend, proves. Give it as `errors=`.

    - `NotSent`: a 4xx reply, or a failed or dropped connection before `DATA`.
    - `Refused`: a 5xx reply, a certificate that does not verify, no STARTTLS on offer, or a
      malformed address.
    - `None`, for an unknown outcome: a drop, a timeout or an unclear reply from `DATA` on, and any
      error at `QUIT` or after an earlier message of a batch has left.

    It is sound only for a body that sends one message.
    """
    for cause in causes(error):
        interrupted = dict(calls(cause))
        if interrupted.get("django.send_messages", {}).get("num_sent"):
            return None  # An earlier message of the same batch has left.
        if _is_a_refusal(cause) or not _BEFORE_THE_MESSAGE.isdisjoint(interrupted):
            return NotSent if may_pass(cause) else Refused
    return None


def may_pass(error: BaseException) -> bool:
    """Whether waiting may help a message that was never accepted. Otherwise it takes a fix."""
    if isinstance(error, smtplib.SMTPRecipientsRefused):
        return any(code < 500 for code, _ in error.recipients.values())
    if isinstance(error, smtplib.SMTPResponseException):
        return error.smtp_code < 500
    lasting = (ssl.SSLCertVerificationError, smtplib.SMTPNotSupportedError)
    return isinstance(error, OSError) and not isinstance(error, lasting)


def _is_a_refusal(error: BaseException) -> bool:
    if isinstance(error, smtplib.SMTPDataError):  # Also raised for a reply that makes no sense.
        return 400 <= error.smtp_code < 600
    return isinstance(error, _REFUSALS)
