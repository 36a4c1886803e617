"""What `send_http` and `send_webhook` take, and what they return."""

import json
import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlencode

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue, model_validator

from durable_agent.senders.http import headers, urls
from durable_agent.senders.provider_keys import API_KEY


def secret_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][\w.-]{0,63}", name, re.ASCII) or API_KEY.match(name):
        raise ValueError(
            "it is not a name. Put the secret in DURABLE_AGENT['HTTP_SECRETS'], and give its name"
        )
    return name


_SecretName = Annotated[str, AfterValidator(secret_name)]
_Headers = Annotated[dict[str, str], AfterValidator(headers.checked)]


class Message(BaseModel):
    """What requests and webhooks have in common."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    url: Annotated[str, AfterValidator(urls.normal)]
    """An `https://` URL on a host in `HTTP_HOSTS`. Plain `http://` is only for a loopback host.

    It may hold no user name, password, backslash, fragment, space or escaped `..`. Reviewers see
    it, so put no secret in its path or query.
    """

    payload: JsonValue = Field(default=None, description="Sent as JSON.")
    """A body that is sent as JSON."""

    headers: _Headers = {}
    """A dict of more headers, in printable ASCII. `Content-Type` overrides the body's own.

    A header that holds a credential, such as `Authorization`, is refused: use `auth`. So is one
    that routes or identifies the request, such as `Host` or `Idempotency-Key`.
    """

    auth: _SecretName | None = Field(default=None, description="A secret to send in its header.")
    """The name of a secret in `HTTP_SECRETS`, to send in that secret's header."""

    confidence: float | None = Field(default=None, ge=0, le=1)
    """The send's score, from 0 to 1. Below 0.5 the review is careful. By default it has none."""

    def content(self) -> tuple[bytes, str | None]:
        """The body, which is the same on every attempt, and its media type."""
        if self.payload is None:
            return b"", None
        text = json.dumps(self.payload, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
        return text.encode(), "application/json"

    def body_fields(self) -> list[str]:
        """The names of the fields that hold a body."""
        return [n for n in ("payload", "form", "text") if getattr(self, n, None) is not None]

    @model_validator(mode="after")
    def _has_a_body_that_can_be_sent(self) -> Self:
        if len(names := self.body_fields()) > 1:
            raise ValueError(f"it has {' and '.join(names)}, but a request has one body. Keep one")
        try:
            self.content()
        except ValueError:
            raise ValueError(
                f"its {names[0]} holds NaN, an infinity or a lone surrogate. Remove that"
            ) from None
        return self


class HttpRequest(Message):
    """One call that changes something. Its body is `payload`, `form`, `text`, or none."""

    method: Literal["POST", "PUT", "PATCH", "DELETE"] = "POST"
    """`"POST"`, which is the default, `"PUT"`, `"PATCH"` or `"DELETE"`."""

    form: dict[str, str | int] | None = None
    """A dict that is sent as a form, in place of `payload`."""

    text: str | None = None
    """A body of plain text, in place of `payload`."""

    def content(self) -> tuple[bytes, str | None]:
        if self.form is not None:
            return urlencode(self.form).encode(), "application/x-www-form-urlencoded"
        if self.text is not None:
            return self.text.encode(), "text/plain; charset=utf-8"
        return super().content()


class Webhook(Message):
    """One event, posted as JSON and signed as Standard Webhooks specifies."""

    payload: dict[str, JsonValue]
    """The event, as a dict. It is required."""

    secret: _SecretName = Field(description="The secret to sign with.")
    """The name of the secret in `HTTP_SECRETS` to sign with. It is required."""


class HttpReply(BaseModel):
    """A 2xx answer. The request's secrets are taken out of it, should the server echo them."""

    status: int = Field(examples=[200])
    """The status code."""

    headers: dict[str, str] = Field(default={}, description="By lower-case name. No cookies.")
    """The headers by their names in lower case, without cookies."""

    text: str = ""
    """The body."""

    is_complete: bool = Field(default=True, description="False if `text` is only the beginning.")
    """It is `False` if `text` is only the beginning of the body."""

    ref: str | None = Field(default=None, description="The provider's id for the effect.")
    """The provider's id for the effect, if the host's `ref` or `ref_header` option finds one."""

    def data(self) -> Any:
        """Return the body, parsed as JSON."""
        return json.loads(self.text)
