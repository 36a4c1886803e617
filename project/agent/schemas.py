"""The values that pass between the steps."""

from decimal import Decimal

from pydantic import BaseModel, Field

from project.refunds.schemas import Claim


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

    def claim(self, id: str, amount: Decimal) -> Claim:
        fields = {"id": id, "charge": self.id, "amount": amount, "currency": self.currency}
        return Claim.model_validate(fields)
