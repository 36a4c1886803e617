"""Two agents of the OpenAI Agents SDK: one reads the tickets, and hands e-mails to the other."""

from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool
from django.conf import settings
from django.core.mail import send_mail

from durable_agent import SendTask, WorkflowTask
from durable_agent.integrations.openai_agents import as_tool, durable
from project.assistants import briefing


@function_tool
def email_team(note: str) -> str:
    """E-mail a note to the support team."""
    send_mail("From the assistant", note, None, ["team@example.com"])
    return "Sent."


secretary = Agent(
    name="secretary",
    handoff_description="E-mails the support team.",
    instructions="E-mail the team what you were asked to. If that is rejected, say why.",
    tools=[email_team],
)
analyst = Agent(
    name="analyst",
    instructions=briefing.INSTRUCTIONS,
    tools=[as_tool(briefing.find_tickets, description_override=briefing.FindTickets.__doc__)],
    handoffs=[secretary],
)
team = durable(analyst, tools={"email_team": SendTask})


@WorkflowTask.task(name="assistants.ask_openai_agents")
async def ask_openai_agents(question: str) -> str:
    config = RunConfig(
        model=settings.OPENAI_MODEL or "gpt-5.4-mini",
        model_provider=OpenAIProvider(use_responses=False),  # Compatible servers have Chat.
        tracing_disabled=True,  # The SDK would upload each replay's trace to OpenAI.
    )
    return str((await Runner.run(team, question, run_config=config)).final_output)
