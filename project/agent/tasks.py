"""The agent's loop. After a wait or a crash it starts from the top, and its steps are replayed."""

from email.utils import parseaddr

import stripe

from durable_agent import PaidTask, Refused, Rejected, Stale, WorkflowTask, current
from project.agent import conversation, llm, refunding, stand_in, tools
from project.agent.schemas import Move, Turn
from project.desk import chat, drafter
from project.desk.schemas import Context, Message
from project.desk.tasks import gather

MAX_MOVES = 12


@PaidTask.task(name="agent.think", timeout=120, repeat_unknown=1, as_messages=llm.as_messages)
def think(context: Context, turns: list[Turn]) -> Move:
    """A stored move is never bought again. One that a crash lost is, once, without asking."""
    if chat.is_configured():
        return llm.next_move(context, turns, timeout=current().remaining)
    return stand_in.next_move(context, turns)


@WorkflowTask.task(name="agent.support_agent", version=1)
def support_agent(message: Message) -> str:
    context = gather(message)
    _, customer = parseaddr(context.address)
    turns: list[Turn] = []
    heard: list[str] = []
    for _move in range(MAX_MOVES):
        follow_ups = conversation.read_follow_ups()
        turns += [Turn(text=text) for text in follow_ups[len(heard) :]]
        heard = follow_ups
        move = think(context, turns)
        try:
            match tools.parse(move.tool, move.arguments, tools.TOOLS):
                case tools.LookUpCharges():
                    outcome = refunding.look_up_charges(customer)
                case tools.Refund(charge=charge, amount=amount):
                    outcome = refunding.refund(customer, charge, amount)
                case tools.Reply(body=body):
                    conversation.send_reply(drafter.as_email(context, body), heard)
                    if conversation.close_ticket(heard):
                        return "Answered."
                    outcome = "Sent, but the customer has written again."
                case tools.HandOver(reason=reason):
                    return f"Left to a person: {reason}"
        except Stale:
            outcome = "Not sent: the customer has written again. Write a new reply."
        except Rejected as rejection:
            outcome = f"Rejected in review: {rejection.note}"
        except (Refused, stripe.InvalidRequestError) as refusal:
            outcome = f"Refused: {refusal}"
        turns.append(Turn(move=move, text=outcome))
    return f"Left to a person: there was no answer within {MAX_MOVES} moves."
