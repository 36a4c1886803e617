"""What is checked at the moment of sending: who the message is from, and how it will travel."""

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.mail.backends import smtp
from django.core.mail.backends.base import BaseEmailBackend

from durable_agent import conf, mail_backends
from durable_agent.senders.email import anymail, headers
from durable_agent.senders.email.message import Email
from durable_agent.senders.loopback import is_loopback


def verify_email(email: Email) -> dict[str, str]:
    """The `verify=` of `EmailTask`. It checks the sender and the mail backend's use of TLS.

    It raises to hold the send. Its findings go into the receipt, so they name no address or host.
    """
    return findings(email, mail_backends.default())


def findings(email: Email, backend: BaseEmailBackend) -> dict[str, str]:
    _check_sender(email.from_email)
    if anymail.owns(backend):
        anymail.check_url(backend)
    name = f"{type(backend).__module__}.{type(backend).__qualname__}"
    tls = _check_tls(backend, name) if isinstance(backend, smtp.EmailBackend) else "not checked"
    return {"sender": "allowed", "backend": name, "tls": tls}


def _check_sender(from_email: str) -> None:
    allowed = conf.ALLOWED_SENDERS()
    entries = [str(settings.DEFAULT_FROM_EMAIL)] if allowed is None else allowed
    user, domain = _identity(from_email)
    if {_identity(entry) for entry in entries}.isdisjoint([(user, domain), (None, domain)]):
        finding = "is not DEFAULT_FROM_EMAIL" if allowed is None else "is not an allowed sender"
        raise ImproperlyConfigured(
            f"The from address {user}@{domain} {finding}. "
            f"Add it, or '@{domain}', to DURABLE_AGENT['ALLOWED_SENDERS']."
        )


def _identity(entry: str) -> tuple[str | None, str]:
    """An address as user and domain, or `@domain` with no user."""
    is_domain = entry.startswith("@")
    try:
        mailbox = headers.mailbox(f"anyone{entry}" if is_domain else entry)
    except ValueError:
        raise ImproperlyConfigured(
            f"The allowed sender {entry!r} is neither an address nor '@domain'. "
            "Mend it in DURABLE_AGENT['ALLOWED_SENDERS'] or DEFAULT_FROM_EMAIL."
        ) from None
    return None if is_domain else mailbox.username.lower(), headers.ascii_domain(mailbox)


def _check_tls(backend: smtp.EmailBackend, name: str) -> str:
    is_encrypted = backend.use_tls or backend.use_ssl
    if is_encrypted and mail_backends.verifies(backend.ssl_context):
        return "verification required"
    if is_loopback(backend.host):
        return "waived for loopback"
    if is_encrypted:
        raise ImproperlyConfigured(
            f"{name} would not verify the certificate and the name of {backend.host}. "
            "Make its ssl_context with ssl.create_default_context(), and leave both checks on."
        )
    raise ImproperlyConfigured(
        f"Mail to {backend.host} would travel in the clear. "
        f"Set {mail_backends.tls_setting()} to True."
    )
