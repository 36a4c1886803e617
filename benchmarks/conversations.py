"""Many conversations at once in one worker process, against a slow model.

Each is a model turn, a one-second tool call and a second turn. PostgreSQL counts the connections.
"""

import argparse
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from django.db import connection

from benchmarks.stage import peak_connections, scratch_space, worker
from benchmarks.stage.assistants import ASSISTANTS, finished
from benchmarks.stage.model import stand_in

MOST_CONNECTIONS = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=500)
    parser.add_argument("--seconds", type=float, default=20, help="For each of a model's answers.")
    parser.add_argument("--pool", choices=["threads", "gevent"], default="threads")
    parser.add_argument("--assistant", choices=ASSISTANTS, default="plain")
    options = parser.parse_args()
    count, assistant = options.conversations, ASSISTANTS[options.assistant]
    # A conversation has a socket, and an async one an event loop, which takes three more files.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 8 * count + 1_000), most_files))

    with (
        scratch_space(),
        stand_in(tools=1) as model,
        worker(count, f"--pool={options.pool}", f"--include={assistant.module}"),
        ThreadPoolExecutor(1) as thread,
    ):
        finished(assistant, model, 1)  # Warms up.
        model.seconds, is_over = options.seconds, Event()
        # Those of the worker and its sweeper: all but the one that starts the runs.
        starters = connection.connection.info.backend_pid
        peak = thread.submit(peak_connections, "pid <> %s", starters, is_over)
        try:
            runs = finished(assistant, model, count)
        finally:
            is_over.set()

    took = max(run.finished_at for run in runs) - min(run.created_at for run in runs)
    print(
        f"{options.assistant} under {options.pool}: {count} conversations in "
        f"{took.total_seconds():.1f} s, of which each waits {2 * options.seconds + 1:g} s. "
        f"At most {model.most_at_once} were at the model at once, on {peak.result()} connections."
    )
    if model.most_at_once < count or peak.result() > MOST_CONNECTIONS:
        sys.exit(f"The target is all {count} at once, on at most {MOST_CONNECTIONS} connections.")


if __name__ == "__main__":
    main()
