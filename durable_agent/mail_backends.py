"""The project's mail backend, and what can be told about its transport."""

import ssl
from typing import Any

from django.conf import settings
from django.core import mail
from django.core.mail.backends.base import BaseEmailBackend


def default() -> BaseEmailBackend:
    """A new backend that has not connected yet. From Django 6.1, `mailers` reads both styles."""
    mailers = getattr(mail, "mailers", None)
    backend: BaseEmailBackend = mail.get_connection() if mailers is None else mailers.default
    backend.fail_silently = False
    return backend


def tls_setting() -> str:
    """How to turn TLS on, in the style of settings that this project uses."""
    if hasattr(mail, "mailers") and hasattr(settings, "MAILERS"):
        return "'use_tls' or 'use_ssl' in MAILERS['default']['OPTIONS']"
    return "EMAIL_USE_TLS or EMAIL_USE_SSL"


def verifies(context: Any) -> bool:
    """Whether a handshake under this context proves who the server is."""
    return bool(context.verify_mode == ssl.CERT_REQUIRED and context.check_hostname)
