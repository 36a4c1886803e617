"""What `send_email` takes and what it returns."""

from operator import not_
from typing import Annotated, Any, Literal, Self

from django.conf import settings
from django.utils.functional import Promise
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from durable_agent.senders.email import attachments, extra_headers, headers
from durable_agent.senders.email.attachments import Attachment

_Str = Annotated[str, BeforeValidator(headers.translated)]
Address = Annotated[_Str, AfterValidator(headers.address)]
"""The type of one checked address, such as `Ada <ada@example.com>`, for models of your own."""

_Line = Annotated[_Str, AfterValidator(headers.line)]
_Text = Annotated[_Str, AfterValidator(headers.text)]
Files = Annotated[
    list[Attachment],
    BeforeValidator(attachments.from_any_form),
    AfterValidator(attachments.within_the_limit),
]
Headers = Annotated[dict[str, str], BeforeValidator(extra_headers.checked)]

Tls = Literal["verified", "unverified", "none", "not checked"]


class Email(BaseModel):
    """One message. `to`, `cc`, `bcc` and `reply_to` each take one address or a list."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    to: list[Address] = Field(min_length=1)
    """One address or a list, each `ada@example.com` or `Ada <ada@example.com>`. It is required.

    Several addresses in one string are refused. So is text outside ASCII before the `@`, and a
    domain that encoding would turn into another, such as `faß.de`: write that in punycode.
    """

    subject: _Line
    """One line of up to 998 characters, with no MIME encoded word. It is required.

    Like any text or address here, it may be a lazy translation. That is put into the language which
    is active when the `Email` is made.
    """

    body: _Text
    """The plain text. It is required."""

    from_email: Address = Field(default="", validate_default=True)
    """The sender. The default, `DEFAULT_FROM_EMAIL`, is filled in before review."""

    cc: list[Address] = []
    """The addresses that get a copy."""

    bcc: list[Address] = []
    """The addresses that get a blind copy."""

    reply_to: list[Address] = []
    """The addresses to which replies go."""

    html: _Text | None = None
    """An HTML alternative to `body`."""

    confidence: float | None = Field(default=None, ge=0, le=1)
    """The send's score, from 0 to 1. Below 0.5 the review is careful. By default it has none."""

    # Version 0.1.0 had neither of these. They are left out of a dump while they are empty, so that
    # a message without them has the hashes that it had then, and still matches its business key.
    # They are never in the JSON schema, which a model gets when it is asked to write an `Email`.
    attachments: SkipJsonSchema[Files] = Field(default=[], exclude_if=not_)
    """Up to 100 files, each an `Attachment`, a `(filename, content, mimetype)` or a dict."""

    headers: SkipJsonSchema[Headers] = Field(default={}, exclude_if=not_)
    """A dict of up to 30 extra headers, such as `In-Reply-To`.

    Each value is one line of ASCII, of up to 10,000 characters. `References` and `In-Reply-To` may
    be folded. A URL is never cut, so it must fit on a line of 998 characters with the header's
    name.
    """

    @field_validator("to", "cc", "bcc", "reply_to", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        if value is None:
            return []
        return [value] if isinstance(value, str | Promise) else value

    @field_validator("from_email", mode="before")
    @classmethod
    def _or_default(cls, value: Any) -> Any:
        """Filled in before review, so that a later change of the setting changes no message."""
        return str(settings.DEFAULT_FROM_EMAIL) if value in (None, "") else value

    @model_validator(mode="after")
    def _count_as_set(self) -> Self:
        """Hashes cover which fields are unset, and an empty list must hash as no list does."""
        self.model_fields_set.update(("attachments", "headers"))
        return self


class Sent(BaseModel):
    """A message that was accepted, for all its recipients but those in `refused`."""

    message_id: str
    """The `Message-ID`, which is `<operation id@sender's domain>` on every attempt."""

    refused: dict[str, str] = Field(default={}, description="The reply or status, by address.")
    """The reply or the status for each address that was turned down. These are not tried again."""

    tls: Tls = Field(default="not checked", description="Of the connection that carried it.")
    """The connection's TLS: `"verified"`, `"unverified"`, `"none"` or `"not checked"`."""

    repeat: int | None = Field(
        default=None, description="The attempt's number, if an earlier one may have arrived too."
    )
    """The attempt's number if an earlier copy may have arrived too, and otherwise `None`."""

    @property
    def ref(self) -> str:
        """The id of this copy in the ledger."""
        return self.message_id if self.repeat is None else f"{self.message_id}#{self.repeat}"
