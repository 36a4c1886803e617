"""What is checked at the moment of sending: where a request goes, and with which secrets."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from django.core.exceptions import ImproperlyConfigured

from durable_agent.rules.policies import ProviderKey
from durable_agent.senders.http import config, credentials, headers, urls
from durable_agent.senders.http.config import Host, Secret
from durable_agent.senders.http.messages import HttpRequest, Message, Webhook

if TYPE_CHECKING:
    import httpx


@dataclass(frozen=True)
class Route:
    """What the settings allow one message. `url` is the very object that the client is given."""

    url: "httpx.URL"
    host: Host
    key: ProviderKey | None
    auth: Secret | None
    signer: Secret | None

    @property
    def secrets(self) -> list[Secret]:
        return [secret for secret in (self.auth, self.signer) if secret]


def verify_http(request: HttpRequest) -> dict[str, str]:
    """The `verify=` of `HttpTask`. It checks the host, TLS and the secrets against the settings.

    It raises to hold the send. Its findings go into the receipt, so they name no URL or secret.
    """
    return _findings(route_of(request))


def verify_webhook(webhook: Webhook) -> dict[str, str]:
    """The `verify=` of `WebhookTask`. It also checks that the signing secret is for this host."""
    return _findings(route_of(webhook)) | {"signature": "standard-webhooks v1"}


def provider_key(message: Message) -> ProviderKey | None:
    """The de-duplication that the settings declare for this message, if any."""
    url = urls.parse(message.url)
    host = config.hosts().get(urls.authority(url), Host())
    if isinstance(message, HttpRequest):
        return host.key_for(message.method, urls.path(url))
    return host.webhook_key


def route_of(message: Message) -> Route:
    type(message).model_validate(vars(message))  # A body may have changed it since it was made.
    url = urls.parse(message.url)
    name = urls.authority(url)
    if (host := config.hosts().get(name)) is None:
        raise ImproperlyConfigured(
            f"{name} is not an allowed host. If requests may go there, add {name!r}: {{}} to "
            "DURABLE_AGENT['HTTP_HOSTS']. Otherwise cancel the run."
        )
    auth = credentials.for_header(message.auth, name) if message.auth else None
    if auth and headers.folded(auth.header or "") in map(headers.folded, message.headers):
        raise ImproperlyConfigured(
            f"The request sets {auth.header}, which is the header of the secret {message.auth!r}. "
            "Cancel the run, and start it again without that header."
        )
    signer = credentials.for_signing(message.secret, name) if isinstance(message, Webhook) else None
    return Route(url, host, provider_key(message), auth, signer)


def _findings(route: Route) -> dict[str, str]:
    return {
        "host": "allowed",
        "tls": "verification required" if route.url.scheme == "https" else "waived for loopback",
        "secrets": "bound to the host" if route.secrets else "none",
    }
