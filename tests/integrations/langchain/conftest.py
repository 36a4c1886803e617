import pytest
from langchain_openai import ChatOpenAI

from durable_agent import WorkflowTask, start


@pytest.fixture
def model(server):
    return ChatOpenAI(model="gpt-4o")


@pytest.fixture
def way():
    """The method by which `converse` runs its agent. A test may be parametrized with it."""
    return "invoke"


@pytest.fixture
def converse(database, durable, task, way):
    """Runs a graph in a workflow, as far as it goes.

    `converse.graph` may be replaced, as by a deploy. `converse.states` has the graph's last state
    from each pass that got that far, and `then` is a step for the workflow to take after it.
    """

    def finish(state):
        begin.states.append(state)
        return state["messages"][-1].text

    def begin(graph, *, then=lambda: None, config=None):
        begin.graph, begin.states = graph, []
        question = {"messages": [{"role": "user", "content": "Help."}]}

        def conversation():
            if way == "invoke":
                state = begin.graph.invoke(question, config)
            else:
                parts = list(begin.graph.stream(question, config, stream_mode=MODES))
                state = parts[-1][1]
            answer = finish(state)
            then()
            return answer

        async def async_conversation():
            if way == "ainvoke":
                state = await begin.graph.ainvoke(question, config)
            else:
                parts = begin.graph.astream(question, config, stream_mode=MODES)
                state = [part async for part in parts][-1][1]
            answer = finish(state)
            if step := then():
                await step
            return answer

        workflow = async_conversation if way.startswith("a") else conversation
        run = start(task(WorkflowTask, workflow).s())
        durable.drain()
        run.refresh_from_db()
        return run

    return begin


MODES = ["messages", "values"]
