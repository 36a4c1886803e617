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
    subject: _Line
    body: _Text
    from_email: Address = Field(default="", validate_default=True)
    cc: list[Address] = []
    bcc: list[Address] = []
    reply_to: list[Address] = []
    html: _Text | None = None
    confidence: float | None = Field(default=None, ge=0, le=1)
    # Version 0.1.0 had neither of these. They are left out of a dump while they are empty, so that
    # a message without them has the hashes that it had then, and still matches its business key.
    # They are never in the JSON schema, which a model gets when it is asked to write an `Email`.
    attachments: SkipJsonSchema[Files] = Field(default=[], exclude_if=not_)
    headers: SkipJsonSchema[Headers] = Field(default={}, exclude_if=not_)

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
    refused: dict[str, str] = Field(default={}, description="The reply or status, by address.")
    tls: Tls = Field(default="not checked", description="Of the connection that carried it.")
    repeat: int | None = Field(
        default=None, description="The attempt's number, if an earlier one may have arrived too."
    )

    @property
    def ref(self) -> str:
        """The id of this copy in the ledger."""
        return self.message_id if self.repeat is None else f"{self.message_id}#{self.repeat}"
