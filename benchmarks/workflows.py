"""How workflows scale: long loops, resuming, wide fan-outs, and many runs that wait.

Times are the database's own, from a run's start or its event to its end. Each is a median.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from celery.canvas import Signature
from django.apps import apps
from django.db import connection
from django.test.utils import CaptureQueriesContext

from benchmarks.stage import messages, scratch_space, wait_until, worker
from benchmarks.stage.tasks import fan_out, loop
from durable_agent import notify, start
from durable_agent.sweeper import sweeps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = range(parser.parse_args().rounds)
    with scratch_space():
        with worker(2):
            to_the_end(fan_out.s(50), 50)  # Warms up.
            for name, sizes in [("loop", (1_000, 10_000)), ("fan_out", (500, 5_000))]:
                task = loop if name == "loop" else fan_out
                times = [[to_the_end(task.s(size), size) for size in sizes] for _ in rounds]
                compare(name, [f"{size:,}" for size in sizes], times)
            compare("1,000 steps", ["run", "resumed"], [run_and_resume(1_000) for _ in rounds])
        idle_sweep()
        with worker(2):
            waiting = [start(loop.s(0, then_wait=True)) for _ in range(10_000)]
            wait_until(
                lambda: runs(state="waiting") == len(waiting) and not messages(), "the waits"
            )
            time.sleep(3)  # For wake-ups that the worker has prefetched, and would hand back.
        idle_sweep()


def compare(what: str, labels: list[str], times: list[list[float]]) -> None:
    first, second = (statistics.median(column) for column in zip(*times, strict=True))
    shown = f"{labels[0]} in {first:.3f} s, {labels[1]} in {second:.3f} s"
    print(f"{what}: {shown} ({second / first:.3f} times as long)")


def to_the_end(signature: Signature, result: int) -> float:
    run = reach(start(signature), "completed")
    if run.result != result:
        sys.exit(f"{run} gave {run.result}, not {result}.")
    wait_until(lambda: not messages(), "the broker to empty")
    return float((run.finished_at - run.created_at).total_seconds())


def run_and_resume(steps: int) -> list[float]:
    run = reach(start(loop.s(steps, then_wait=True)), "waiting")
    ran = run.steps.get(position=steps - 1).updated_at - run.created_at
    notify(run, "go")
    resumed = reach(run, "completed").finished_at - run.events.get().created_at
    return [ran.total_seconds(), resumed.total_seconds()]


def idle_sweep() -> None:
    with connection.cursor() as cursor:
        cursor.execute("ANALYZE")  # As autovacuum would have by then.
    with CaptureQueriesContext(connection) as queries:
        sweeps.sweep()
    took = statistics.median(timed(sweeps.sweep) for _ in range(25))
    print(
        f"{runs(state='waiting'):,} waiting runs: {messages()} messages, "
        f"and an idle sweep makes {len(queries)} queries in {took * 1000:.1f} ms"
    )


def timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def reach(run: Any, state: str) -> Any:
    wait_until(lambda: runs(pk=run.pk, state=state), f"{run} to be {state}", every=0.2)
    run.refresh_from_db()
    return run


def runs(**which: Any) -> int:
    return int(apps.get_model("durable_agent.Run").objects.filter(**which).count())


if __name__ == "__main__":
    main()
