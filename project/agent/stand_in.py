"""What thinks when no model is configured: a few rules, which understand only "refund 12.50"."""

import json
import re

from project.agent.schemas import Move, Turn
from project.desk.schemas import Context

ASKS_FOR_REFUND = re.compile(r"\brefund (\d+(?:\.\d\d)?)(?![.,]?\d)\b", re.IGNORECASE)
CHARGE_ID = re.compile(r"(?:ch|py)_\w+")
TEMPLATE = """\
Hello {name},

Thank you for your {messages}. {news}

Example Support
(This reply comes from a few fixed rules: no model is configured.)"""


def next_move(context: Context, turns: list[Turn]) -> Move:
    """Refund the first amount that is asked for, from the newest charge. Then reply."""
    said = [context.message.text, *[turn.text for turn in turns if turn.move is None]]
    outcomes = {turn.move.tool: turn.text for turn in turns if turn.move}
    if outcomes.get("reply", "").startswith("Rejected"):
        return _move("hand_over", reason="The reply was rejected, and rules cannot read a note.")
    if (asked := ASKS_FOR_REFUND.search("\n".join(said))) and "refund" not in outcomes:
        if "look_up_charges" not in outcomes:
            return _move("look_up_charges")
        if newest := CHARGE_ID.match(outcomes["look_up_charges"]):
            return _move("refund", charge=newest[0], amount=asked[1])
    refund = outcomes.get("refund", "")
    body = TEMPLATE.format(
        name=context.message.name or "there",
        messages=f"{len(said)} messages" if said[1:] else "message",
        news=refund if refund.startswith("Refunded") else "We have made no refund or other change.",
    )
    return _move("reply", body=body)


def _move(tool: str, **arguments: str) -> Move:
    return Move(tool=tool, arguments=json.dumps(arguments))
