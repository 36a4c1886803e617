"""Twenty one-second tool calls in one turn, in plain async code and in each agent framework.

A time is the database's own, from the run's start to its end, and includes both model turns.
"""

import argparse
import statistics
import sys

from benchmarks.stage import scratch_space, worker
from benchmarks.stage.assistants import ASSISTANTS, Assistant, finished
from benchmarks.stage.model import Model, stand_in

TOOLS, TARGET_SECONDS = 20, 2.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=ASSISTANTS, default=ASSISTANTS)
    options, medians = parser.parse_args(), []
    with scratch_space(), stand_in(tools=TOOLS) as model:
        for name in options.only:
            assistant = ASSISTANTS[name]
            with worker(1, f"--include={assistant.module}"):
                timed(assistant, model)  # Warms up.
                times = [timed(assistant, model) for _ in range(options.rounds)]
            medians.append(statistics.median(times))
            print(f"{name}: {medians[-1]:.2f} s ({min(times):.2f} to {max(times):.2f})")
    if max(medians) >= TARGET_SECONDS:
        sys.exit(f"The target is under {TARGET_SECONDS} s for each.")


def timed(assistant: Assistant, model: Model) -> float:
    [run] = finished(assistant, model, 1)
    return float((run.finished_at - run.created_at).total_seconds())


if __name__ == "__main__":
    main()
