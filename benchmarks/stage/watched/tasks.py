"""Each waits for "go", so that its viewer is connected before anything happens."""

from benchmarks.stage.tasks import app
from durable_agent import WorkflowTask, emit, live, wait_for
from durable_agent.integrations.openai import chat


@app.task(base=WorkflowTask)
def answer(pieces: int) -> None:
    wait_for("go")
    with live():
        chat([{"role": "user", "content": str(pieces)}], model="gpt-4o")


@app.task(base=WorkflowTask)
def greet(name: str) -> None:
    wait_for("go")
    emit("greeting", name)
