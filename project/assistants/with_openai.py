"""A tool loop on the OpenAI SDK, for any compatible endpoint."""

from django.conf import settings

from durable_agent import WorkflowTask
from durable_agent.integrations.openai import chat
from project.assistants import briefing

TOOLS = [{"type": "function", "function": tool} for tool in briefing.declarations("parameters")]


@WorkflowTask.task(name="assistants.ask_openai")
def ask_openai(question: str) -> str:
    model = settings.OPENAI_MODEL or "gpt-5.4-mini"
    history = [
        {"role": "system", "content": briefing.INSTRUCTIONS},
        {"role": "user", "content": question},
    ]
    while (answer := chat(history, model=model, tools=TOOLS)).tool_calls:
        history += answer.with_results([briefing.use(call) for call in answer.tool_calls])
    return answer.text
