import asyncio
import json
from typing import Any

from benchmarks.stage.assistants.tools import async_tool
from benchmarks.stage.tasks import app
from durable_agent import StepTask, WorkflowTask
from durable_agent.integrations.openai import chat

look_up = app.task(async_tool, base=StepTask)
TOOLS = [{"type": "function", "function": {"name": "look_up"}}]


@app.task(base=WorkflowTask)
async def with_async_tool(question: str) -> str:
    history: list[dict[str, Any]] = [{"role": "user", "content": question}]
    while (answer := await chat.acall(history, model="gpt-4o", tools=TOOLS)).tool_calls:
        calls = (look_up(**json.loads(call.arguments)) for call in answer.tool_calls)
        history += answer.with_results(await asyncio.gather(*calls))
    return answer.text
