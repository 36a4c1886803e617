"""Bytes stored for a conversation of 20 turns and of 200: every column of every table, as text.

The runs are worked in this process. To measure another agent, add it to `AGENTS`.
"""

import argparse
import random
import sys
import time
from collections.abc import Callable
from typing import Any

from celery.canvas import Signature
from django.apps import apps
from django.db import connection

from benchmarks.stage import pydantic_ai_agent, scratch_space
from benchmarks.stage.tasks import app
from durable_agent import PaidTask, WorkflowTask, notify, start, wait_for

LIMIT = 12
PROMPT = "Answer the customer politely, and look up their order first. " * 40


@app.task(base=PaidTask)
def think(history: Any, turn: int) -> str:
    return " ".join(random.Random(turn).choices(PROMPT.split(), k=150))


def messages(turns: list[str]) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": text} for text in turns]


SHAPES: dict[str, Callable[[list[str]], Any]] = {
    "messages": lambda turns: messages([PROMPT, *turns]),
    "one string": lambda turns: "\n".join([PROMPT, *turns]),
    "changing prompt": lambda turns: messages([f"Turn {len(turns)}. {PROMPT}", *turns]),
    "sliding window": lambda turns: messages([PROMPT, *turns[-50:]]),
    "two agents": lambda turns: messages([PROMPT, *turns[len(turns) % 2 :: 2]]),
}


@app.task(base=WorkflowTask)
def converse(length: int, shape: str, waits: bool = False) -> None:
    turns: list[str] = []
    for turn in range(length):
        turns.append(think(SHAPES[shape](turns), turn))
        if waits:
            wait_for("go")


# Each is given its number of turns as its first argument.
AGENTS: dict[str, Signature] = {shape: converse.s(shape) for shape in SHAPES}
AGENTS["a wait in each turn"] = converse.s("messages", waits=True)
AGENTS["pydantic-ai"] = pydantic_ai_agent.converse.s()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=AGENTS)
    only, worst = parser.parse_args().only, 0.0
    with scratch_space():
        for name in [only] if only else AGENTS:
            (few, _), (many, took) = (measure(AGENTS[name].clone([turns])) for turns in (20, 200))
            worst = max(worst, many / few)
            print(
                f"{name}: {few:,} bytes for 20 turns, {many:,} for 200 "
                f"({many / few:.1f} times, in {took:.1f} s)"
            )
    if worst > LIMIT:
        sys.exit(f"That is more than {LIMIT} times.")


def measure(signature: Signature) -> tuple[int, float]:
    from durable_agent.testing import draining  # It needs Django's apps.

    before, started = stored(), time.perf_counter()
    run = start(signature)
    while True:
        draining.work_off_queue(draining.StepLimit(100_000), draining.drive)
        run.refresh_from_db()
        if run.state == "completed":
            took = time.perf_counter() - started
            return stored() - before, took
        if run.reason != "event":
            sys.exit(f"{run} is {run.state}: {run.detail}")
        notify(run, "go")


def stored() -> int:
    total = 0
    with connection.cursor() as cursor:
        for model in apps.get_app_config("durable_agent").get_models():
            cursor.execute(f"SELECT * FROM {model._meta.db_table}")
            total += sum(len(str(one).encode()) for row in cursor for one in row if one is not None)
    return total


if __name__ == "__main__":
    main()
