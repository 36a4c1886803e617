"""One assistant in each framework: a model turn, its tool calls, and a second turn."""

import sys
from importlib import import_module
from typing import Any, NamedTuple

from django.apps import apps

from benchmarks.stage import wait_until
from benchmarks.stage.model import Model
from durable_agent import start


class Assistant(NamedTuple):
    module: str
    workflow: str


#: In one that ends in "sync", the workflow and the tool are plain functions.
ASSISTANTS = {
    "plain": Assistant(f"{__name__}.plain", "with_async_tool"),
    **{
        name.replace("_", "-") + suffix: Assistant(f"{__name__}.with_{name}", workflow)
        for name in ("pydantic_ai", "openai_agents", "langchain")
        for suffix, workflow in [("", "with_async_tool"), ("-sync", "with_plain_tool")]
    },
}


def finished(assistant: Assistant, model: Model, count: int) -> list[Any]:
    """Start this many conversations, and check that each got its own answer for two requests."""
    workflow = getattr(import_module(assistant.module), assistant.workflow)
    before = model.requests
    questions = {start(workflow.s(f"question-{n}")).pk: f"question-{n}" for n in range(count)}
    runs = apps.get_model("durable_agent.Run").objects
    moving = runs.filter(state__in=["queued", "running", "waiting"])
    wait_until(lambda: not moving.exists(), "the conversations to end", every=0.25)
    ended = list(runs.filter(pk__in=questions))
    for run in ended:
        if run.state != "completed" or run.result != model.last_words(questions[run.pk]):
            sys.exit(f"{run} is {run.state}: {run.detail or run.result}")
    if model.requests - before != 2 * count:
        sys.exit(f"The model was asked {model.requests - before} times, and not {2 * count}.")
    return ended
