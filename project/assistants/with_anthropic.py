"""A tool loop on the Anthropic SDK, with streamed answers."""

from typing import Any

from django.conf import settings

from durable_agent import WorkflowTask
from durable_agent.integrations.anthropic import message
from project.assistants import briefing

OPTIONS: dict[str, Any] = {
    "model": settings.ANTHROPIC_MODEL,
    "max_tokens": 1_000,
    "system": briefing.INSTRUCTIONS,
    "tools": briefing.declarations("input_schema"),
    "stream": True,
}


@WorkflowTask.task(name="assistants.ask_anthropic")
def ask_anthropic(question: str) -> str:
    history = [{"role": "user", "content": question}]
    while (answer := message(history, **OPTIONS)).tool_calls:
        history += answer.with_results([briefing.use(call) for call in answer.tool_calls])
    return answer.text
