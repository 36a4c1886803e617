from typing import Any

from pydantic_ai import Agent, Tool

from benchmarks.stage.assistants.tools import async_tool, plain_tool
from benchmarks.stage.tasks import app
from durable_agent import StepTask, WorkflowTask
from durable_agent.integrations.pydantic_ai import durable


def _agent(function: Any) -> Any:
    tools = [Tool(function, name="look_up")]
    agent = Agent("openai-chat:gpt-4o", name=function.__name__, tools=tools)
    return durable(agent, tools={"look_up": StepTask})


_ASYNC, _PLAIN = _agent(async_tool), _agent(plain_tool)


@app.task(base=WorkflowTask)
async def with_async_tool(question: str) -> str:
    return str((await _ASYNC.run(question)).output)


@app.task(base=WorkflowTask)
def with_plain_tool(question: str) -> str:
    return str(_PLAIN.run_sync(question).output)
