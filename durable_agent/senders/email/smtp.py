"""One SMTP conversation, watched closely enough to tell "never accepted" from "unknown".

smtplib raises the same error for a connection that drops before a message and after it, and
Django discards the refusals of single recipients. So the open connection's own calls are observed.
"""

import smtplib
import ssl
from contextlib import suppress
from typing import Any

from django.core.mail import EmailMessage
from django.core.mail.backends.smtp import EmailBackend

from durable_agent import mail_backends
from durable_agent.api import current
from durable_agent.errors import NotSent, Refused
from durable_agent.rules.smtp import may_pass
from durable_agent.senders.email.message import Tls
from durable_agent.senders.loopback import is_loopback

_START_MESSAGE = 354
_QUIT_SECONDS = 2.0
# One wait may use this share of the time left, so that its outcome is stored before the deadline.
_SHARE = 0.9


def send(backend: EmailBackend, message: EmailMessage) -> tuple[int, dict[str, str], Tls]:
    """The backend's count of messages sent, the refused recipients, and the connection's TLS."""
    conversation = None
    try:
        backend.timeout = _timeout(backend.timeout)
        backend.open()
        conversation = _Conversation(backend)
        return backend.send_messages([message]), conversation.refused, conversation.tls
    except Exception as error:
        if isinstance(error, NotSent | Refused) and not conversation:
            raise
        if conversation and conversation.may_have_been_accepted():
            raise
        raise _never_accepted(error, f"{backend.host}:{backend.port}") from error
    finally:
        _hang_up(backend)


class _Conversation:
    """Wraps the methods of an open connection, to learn whether a message was fully written."""

    def __init__(self, backend: EmailBackend) -> None:
        assert backend.connection is not None
        self.backend, self.connection = backend, backend.connection
        self.tls = _tls_of(self.connection)
        if self.tls != "verified" and not is_loopback(backend.host):
            raise Refused(
                f"{type(backend).__name__} connected to {backend.host} without verified TLS, "
                "whatever its settings say. Make its open() use its ssl_context."
            )
        self.refused: dict[str, str] = {}
        # For each message whose end was written: the code of the reply, once there is one.
        self.verdicts: list[int | None] = []
        self.last_code: int | None = None
        watched: Any = self.connection
        self._send, watched.send = watched.send, self.send
        self._getreply, watched.getreply = watched.getreply, self.getreply
        self._sendmail, watched.sendmail = watched.sendmail, self.sendmail

    def may_have_been_accepted(self) -> bool:
        # The backend reconnected, and the new connection was not watched.
        if self.backend.connection is not self.connection:
            return True
        return any(code is None or not 400 <= code < 600 for code in self.verdicts)

    def send(self, data: Any) -> None:
        self._limit_wait()
        is_message = self.last_code == _START_MESSAGE
        if is_message:
            self.verdicts.append(None)
        try:
            self._send(data)
        except smtplib.SMTPServerDisconnected:
            # This write did not finish, so the server never got the mark that ends the message.
            if is_message:
                self.verdicts.pop()
            raise

    def getreply(self) -> tuple[int, bytes]:
        self._limit_wait()
        is_verdict, self.last_code = self.last_code == _START_MESSAGE, None
        self.last_code, text = self._getreply()
        if is_verdict:
            self.verdicts[-1] = self.last_code
        return self.last_code, text

    def sendmail(self, *args: Any, **kwargs: Any) -> Any:
        refused = self._sendmail(*args, **kwargs)
        self.refused |= {address: _reply(*reply) for address, reply in refused.items()}
        return refused

    def _limit_wait(self) -> None:
        if self.connection.sock:
            self.connection.sock.settimeout(_timeout(self.backend.timeout))


def _timeout(configured: float | None) -> float | None:
    remaining = current().remaining
    if remaining is None:
        return configured
    if not remaining:
        raise TimeoutError("The attempt's deadline passed.")
    return min(remaining * _SHARE, configured or remaining)


def _tls_of(connection: smtplib.SMTP) -> Tls:
    if not isinstance(connection.sock, ssl.SSLSocket):
        return "none"
    return "verified" if mail_backends.verifies(connection.sock.context) else "unverified"


def _never_accepted(error: Exception, server: str) -> NotSent | Refused:
    """Return the error to raise: `NotSent` if waiting may help, or `Refused` if it needs a fix."""
    if isinstance(error, smtplib.SMTPRecipientsRefused):
        replies = error.recipients
        finding = "; ".join(f"{address}: {_reply(*reply)}" for address, reply in replies.items())
        fix = "Check the addresses."
    elif isinstance(error, smtplib.SMTPResponseException):
        finding = _reply(error.smtp_code, error.smtp_error)
        is_login = isinstance(error, smtplib.SMTPAuthenticationError)
        fix = "Check the username and password." if is_login else "Mend what its reply names."
    else:
        finding = f"{type(error).__name__}: {error}"
        fix = "Check the mail settings against the server and its certificate."
    sentence = f"{server} did not accept the message ({finding})."
    return NotSent(sentence) if may_pass(error) else Refused(f"{sentence} {fix}")


def _reply(code: int, text: bytes | str) -> str:
    words = text.decode(errors="replace") if isinstance(text, bytes) else text
    return " ".join([str(code), *words.split()])[:500]


def _hang_up(backend: EmailBackend) -> None:
    """Close every connection quickly, ignoring errors: QUIT cannot change the outcome."""
    backend.timeout = _QUIT_SECONDS
    # Besides `connection`, a backend may keep one on which STARTTLS or the login failed.
    connections = [one for one in vars(backend).values() if hasattr(one, "sock")]
    for connection in connections:
        with suppress(Exception):
            connection.sock.settimeout(_QUIT_SECONDS)
    with suppress(Exception):
        backend.close()
    for connection in connections:
        with suppress(Exception):
            connection.close()
