"""An ordinary pydantic-ai agent, and the few lines at the end that make it durable."""

from django.conf import settings
from django.core.mail import send_mail
from pydantic_ai import Agent

from durable_agent import SendTask, StepTask, WorkflowTask, describe
from durable_agent.integrations.pydantic_ai import durable
from project.assistants.briefing import INSTRUCTIONS
from project.desk.models import Ticket

agent = Agent(
    f"openai-chat:{settings.OPENAI_MODEL or 'gpt-5.4-mini'}",
    name="briefer",
    instructions=INSTRUCTIONS,
    defer_model_check=True,  # So that the site starts with no key.
)


@agent.tool_plain
def find_tickets(text: str) -> list[str]:
    """List the newest unanswered tickets that contain this text."""
    found = Ticket.objects.filter(answered_at=None, text__icontains=text.replace("\0", ""))
    found = found.order_by("-pk")[:10]
    describe(about=[one for ticket in found for one in ticket.about])  # The run keeps their text.
    return [f"#{ticket.pk}: {ticket.text}" for ticket in found]


@agent.tool_plain
def email_team(note: str) -> str:
    """E-mail a note to the support team."""
    send_mail("From the assistant", note, None, ["team@example.com"])
    return "Sent."


briefer = durable(agent, tools={"find_tickets": StepTask, "email_team": SendTask})


@WorkflowTask.task(name="assistants.ask_pydantic_ai")
async def ask_pydantic_ai(question: str) -> str:
    return (await briefer.run(question)).output
