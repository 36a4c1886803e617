from typing import Any

from agents import Agent, Runner, function_tool, set_default_openai_api, set_tracing_disabled

from benchmarks.stage.assistants.tools import async_tool, plain_tool
from benchmarks.stage.tasks import app
from durable_agent import StepTask, WorkflowTask
from durable_agent.integrations.openai_agents import durable

set_tracing_disabled(True)
set_default_openai_api("chat_completions")


def _agent(function: Any) -> Any:
    tool = function_tool(function, name_override="look_up")
    agent = Agent(name=function.__name__, model="gpt-4o", tools=[tool])
    return durable(agent, tools={"look_up": StepTask})


_ASYNC, _PLAIN = _agent(async_tool), _agent(plain_tool)


@app.task(base=WorkflowTask)
async def with_async_tool(question: str) -> str:
    return str((await Runner.run(_ASYNC, question)).final_output)


@app.task(base=WorkflowTask)
def with_plain_tool(question: str) -> str:
    return str(Runner.run_sync(_PLAIN, question).final_output)
