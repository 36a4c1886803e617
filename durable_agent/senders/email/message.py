"""What `send_email` takes and what it returns."""

from typing import Annotated, Any, Literal

from django.conf import settings
from django.utils.functional import Promise
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from durable_agent.senders.email import headers


def _translated(value: Any) -> Any:
    """Lazy text is put into the language that is active now, so that the reviewer reads it too."""
    return str(value) if isinstance(value, Promise) else value


_Str = Annotated[str, BeforeValidator(_translated)]
Address = Annotated[_Str, AfterValidator(headers.address)]
_Line = Annotated[_Str, AfterValidator(headers.line)]
_Text = Annotated[_Str, AfterValidator(headers.text)]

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
