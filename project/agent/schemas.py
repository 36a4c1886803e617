"""The values that pass between the steps."""

from decimal import Decimal

from pydantic import BaseModel, Field


class Move(BaseModel):
    """A tool call as the model wrote it. Nothing in it is checked yet."""

    tool: str
    arguments: str = Field(default="{}", description="Meant to be JSON.")


class Turn(BaseModel):
    """A move and what came of it or, with no move, a follow-up from the customer."""

    move: Move | None = None
    text: str


class Charge(BaseModel):
    id: str
    description: str
    currency: str
    refundable: Decimal
