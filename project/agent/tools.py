"""What the model may ask for. It reads these docstrings and fields."""

from decimal import Decimal
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from durable_agent import Refused


class Tool(BaseModel):
    """No tool takes a customer, an address or a currency: the ticket and the charge say those."""

    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)


class LookUpCharges(Tool):
    """List this customer's charges, newest first, with how much of each can be refunded."""


class Refund(Tool):
    """Refund part or all of one of this customer's charges. A person may have to approve it."""

    charge: str = Field(description="The id of the charge.")
    amount: Decimal = Field(
        gt=0, lt=1_000_000, decimal_places=2, description="Such as 12.50, in the charge's currency."
    )


class Reply(Tool):
    """Answer the customer by e-mail, once a person approves. This closes the ticket."""

    body: str = Field(min_length=1, max_length=10_000, pattern=r"^[^\x00]*$")


class HandOver(Tool):
    """Leave the ticket to a person, unanswered."""

    reason: str


TOOLS: dict[str, type[Tool]] = {
    "look_up_charges": LookUpCharges,
    "refund": Refund,
    "reply": Reply,
    "hand_over": HandOver,
}


def declarations(offered: dict[str, type[Tool]]) -> list[dict[str, Any]]:
    return [
        {
            "type": "function",
            "function": {
                "name": name,
                "description": tool.__doc__,
                "parameters": tool.model_json_schema(),
            },
        }
        for name, tool in offered.items()
    ]


def parse(name: str, arguments: str, offered: dict[str, type[Tool]]) -> Tool:
    """Raises `Refused`, in words from which the model can mend its call."""
    if name not in offered:
        raise Refused(f"There is no tool {name!r}. Use one of: {', '.join(offered)}.")
    try:
        return offered[name].model_validate_json(arguments)
    except ValidationError as error:
        findings = (": ".join([*map(str, one["loc"]), one["msg"]]) for one in error.errors())
        raise Refused(f"Bad arguments. {'. '.join(findings)}.") from None
