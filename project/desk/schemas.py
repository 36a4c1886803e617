"""The values that pass between the steps. Each is checked on its way in and on its way out."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from durable_agent.senders import Address

_Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]  # PostgreSQL cannot store NUL.
_Short = Annotated[_Text, Field(max_length=200)]


class Message(BaseModel):
    """One record of a file of customer messages. Other columns are ignored."""

    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)

    text: _Text = Field(min_length=1)
    id: _Short = ""
    name: _Short = ""
    email: Address | None = None
    category: _Short = ""

    @property
    def title(self) -> str:
        ticket = f"Ticket {self.id}" if self.id else "A ticket"
        return f"{ticket} from {self.name}" if self.name else ticket

    @property
    def about(self) -> list[str]:
        """By these its run is found in the admin, and erased with its customer."""
        return [one for one in (self.email, self.id) if one]

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, record: Any) -> Any:
        """An empty cell means that the value is not known."""
        if not isinstance(record, dict):
            return record
        return {name: value for name, value in record.items() if value not in ("", None)}


class Context(BaseModel):
    """What the drafter knows."""

    ticket: int
    address: str
    message: Message
    earlier: list[str] = Field(description="The same customer's last messages, newest first.")
