from typing import Any

from langchain.agents import create_agent
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from benchmarks.stage.assistants.tools import async_tool, plain_tool
from benchmarks.stage.tasks import app
from durable_agent import StepTask, WorkflowTask
from durable_agent.integrations.langchain import Durable


def _agent(function: Any) -> Any:
    middleware = [Durable(tools={"look_up": StepTask})]
    model, tools = ChatOpenAI(model="gpt-4o"), [tool("look_up")(function)]
    return create_agent(model, tools, middleware=middleware)


_ASYNC, _PLAIN = _agent(async_tool), _agent(plain_tool)


@app.task(base=WorkflowTask)
async def with_async_tool(question: str) -> str:
    return str((await _ASYNC.ainvoke({"messages": question}))["messages"][-1].text)


@app.task(base=WorkflowTask)
def with_plain_tool(question: str) -> str:
    return str(_PLAIN.invoke({"messages": question})["messages"][-1].text)
