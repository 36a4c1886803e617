"""Anymail's backends: one request for each attempt, and what the provider's answer proves."""

import logging
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from django.core.exceptions import ImproperlyConfigured

from durable_agent.errors import DurableError, NotSent, Refused
from durable_agent.rules.http import http_errors, retry_after
from durable_agent.rules.inspection import is_a
from durable_agent.senders.email.origin import Origin
from durable_agent.senders.loopback import is_loopback

log = logging.getLogger(__name__)

# Anymail's statuses of a recipient. The one that is left, "unknown", says neither.
_ACCEPTED = {"queued", "sent"}
_REFUSED = {"failed", "invalid", "rejected"}
_EXCERPT = 500


def owns(backend: object, module: str = "base") -> bool:
    """Whether the backend derives from a class in this module of Anymail's. It imports nothing."""
    return any(cls.__module__ == f"anymail.backends.{module}" for cls in type(backend).__mro__)


def check_url(backend: Any) -> None:
    if owns(backend, "base_requests"):
        url = urlsplit(backend.api_url)
        if url.scheme != "https" and not is_loopback(url.hostname or ""):
            raise ImproperlyConfigured(
                f"Mail to {backend.esp_name} at {url.hostname} would travel in the clear. "
                "Give the backend an API URL that starts with https://."
            )


def send(backend: Any, message: Any, origin: Origin) -> tuple[int, dict[str, str]]:
    """The count of messages sent, and the status of each recipient that was refused.

    Anymail counts some refused messages as sent, and raises after some that were accepted. So the
    provider's answer decides whenever there is one.
    """
    # Given a tuple, Anymail would encode a text file anew, in the site's DEFAULT_CHARSET.
    message.attachments = message.attachments_as_parts()
    _fit_to_provider(message, backend, origin)
    try:
        _open_for_one_request(backend)
        _watch_pre_send(backend)
        count = int(backend.send_messages([message]))
    except Exception as error:
        if not _statuses(message):
            if is_a(error, "anymail.AnymailAPIError"):
                _raise_if_not_accepted(backend, error, str(error))
            raise
        refused = _refused_recipients(backend, message)
        log.exception("%s accepted a message, and then Anymail raised.", backend.esp_name)
        return 1, refused
    finally:
        with suppress(Exception):  # Nothing that closing does can change the outcome.
            backend.close()
    # A subclass that overrides sending may set no status.
    was_asked = count and hasattr(message, "anymail_status")
    return count, _refused_recipients(backend, message) if was_asked else {}


def message_ids(message: Any) -> list[str]:
    """The provider's ids for a message that was sent. Some give each recipient another."""
    return sorted({str(one.message_id) for one in _answers(message).values() if one.message_id})


def _answers(message: Any) -> dict[str, Any]:
    return message.anymail_status.recipients if hasattr(message, "anymail_status") else {}


def _statuses(message: Any) -> dict[str, str]:
    return {address: one.status for address, one in _answers(message).items()}


def _refused_recipients(backend: Any, message: Any) -> dict[str, str]:
    """Return the refused recipients' statuses. Raises unless the provider accepted some."""
    statuses, response = _statuses(message), message.anymail_status.esp_response
    # Where a provider answers in another letter case, Anymail lists the address twice.
    accepted = {address.lower() for address, status in statuses.items() if status in _ACCEPTED}
    refused = {
        address: status
        for address, status in statuses.items()
        if status in _REFUSED and address.lower() not in accepted
    }
    if accepted:
        return refused
    listed = "; ".join(f"{address}: {status}" for address, status in refused.items())
    answer = f"{listed}. {getattr(response, 'text', '')}".strip(". ")
    if _is_an_http_error(backend, response, answer) or _is_a_guess(backend, statuses):
        raise DurableError(
            f"{backend.esp_name} did not say whether it accepted the message "
            f"({_excerpt(answer)}). Check its records."
        )
    if refused == statuses or _sparkpost_accepted_nobody(backend, response):
        raise Refused(
            f"{backend.esp_name} refused every recipient ({_excerpt(answer)}). Check the addresses."
        )
    return refused  # SparkPost, for one, does not say whom of several it accepted.


def _is_an_http_error(backend: Any, response: Any, answer: str) -> bool:
    """Whether the response has an error status. Raises if that proves that nothing was accepted.

    Anymail reads recipients' statuses even out of Mailjet's and Postmark's 4xx, which refuse the
    whole message.
    """
    if owns(backend, "base_requests"):
        try:
            response.raise_for_status()
        except OSError as error:
            _raise_if_not_accepted(backend, error, answer)
            return True
    return False


def _is_a_guess(backend: Any, statuses: dict[str, str]) -> bool:
    """Whether the statuses prove nothing.

    Anymail says "failed" whenever MailerSend's 202 has no message id, even if it gives no reason.
    """
    return not statuses or (owns(backend, "mailersend") and set(statuses.values()) == {"failed"})


def _sparkpost_accepted_nobody(backend: Any, response: Any) -> bool:
    """Read SparkPost's own count, since Anymail says "unknown" if its counts do not add up."""
    return (
        owns(backend, "sparkpost") and not response.json()["results"]["total_accepted_recipients"]
    )


def _raise_if_not_accepted(backend: Any, error: Exception, answer: str) -> None:
    """Raise `NotSent` or `Refused` if the error proves that. A bare 503, for one, does not."""
    finding = http_errors(error)
    sentence = f"{backend.esp_name} did not accept the message ({_excerpt(answer)})."
    if finding is NotSent:
        raise NotSent(sentence, retry_after=retry_after(error)) from error
    if finding is Refused:
        raise Refused(f"{sentence} Mend what its answer names.") from error


def _excerpt(text: str) -> str:
    return " ".join(text.split())[:_EXCERPT]


def _watch_pre_send(backend: Any) -> None:
    """Raise `Refused` or `NotSent` if a receiver of Anymail's `pre_send` stops the message.

    No request is made then, so the outcome need not count as unknown.
    """
    run_pre_send = backend.run_pre_send

    def watched(message: Any) -> bool:
        try:
            if run_pre_send(message):
                return True
        except Exception as error:
            raise NotSent(f"A receiver of Anymail's pre_send raised {error!r}.") from error
        raise Refused("A receiver of Anymail's pre_send cancelled the message.")

    backend.run_pre_send = watched


def _fit_to_provider(message: Any, backend: Any, origin: Origin) -> None:
    """Add our metadata, and drop that and then the Message-ID if the provider cannot take them."""
    message.metadata = origin.as_metadata()
    if _payload_error(message, backend):
        del message.metadata
    if _payload_error(message, backend):
        del message.extra_headers["Message-ID"]
    if error := _payload_error(message, backend):
        raise Refused(
            f"{backend.esp_name} cannot carry this message ({error}). Change the message."
        ) from error


def _payload_error(message: Any, backend: Any) -> Exception | None:
    """Return the error that building the provider's payload raises, if any. It sends nothing."""
    try:
        backend.build_message_payload(message, backend.send_defaults)
    except Exception as error:
        return error
    return None


def _open_for_one_request(backend: Any) -> None:
    """Open the backend with retries and redirects off, since either could send twice.

    By default boto3 tries three times, and requests posts again to follow a redirect.
    """
    try:
        if owns(backend, "amazon_ses"):
            config = backend.client_params["config"]
            once = type(config)(retries={"total_max_attempts": 1})
            backend.client_params["config"] = config.merge(once)
        backend.open()
        if owns(backend, "base_requests"):
            backend.session.max_redirects = 0
            for adapter in backend.session.adapters.values():
                adapter.max_retries = type(adapter.max_retries)(0, read=False)
    except Exception as error:
        raise NotSent(
            f"The {backend.esp_name} backend could not be opened ({error}). Check its settings."
        ) from error
