"""A short `make chaos`, which also plants breaches to see that its checks find them."""

import re
import subprocess
import sys

import pytest

from tests.workers.harness.processes import ROOT

pytestmark = pytest.mark.slow

# The package imports the example site and makes a Celery app, so it stays out of this process.
CHAOS = [sys.executable, "-m", "benchmarks.chaos"]


def chaos(*options):
    return subprocess.run([*CHAOS, *options], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.timeout(600)
def test_the_promises_hold_behind_pgbouncer_under_every_kind_of_fault():
    done = chaos("--stack=pgbouncer", "--sends=60", "--lease=2")
    if "NOT RUN" in done.stdout:
        pytest.skip(done.stdout)

    assert done.returncode == 0, done.stdout + done.stderr
    rows = re.findall(r"^ +(\S.*?) +(\d+) +\d+ *$", done.stdout, re.MULTILINE)
    counts = {label: int(count) for label, count in rows}
    faults = [
        *("Replies dropped", "Requests dropped", "Broker stopped", "Broker wiped"),
        *("Pool processes killed", "Pool processes frozen", "Sweepers killed"),
        *("Pool processes killed in a call", "Rolling deploys", "Failovers"),
        *(f"Provider outages: {how}" for how in ("refusing", "hanging up")),
        *(f"Groups signalled: {pool}" for pool in ("prefork", "gevent")),
        *(
            f"Workers {how}: {pool}"
            for how in ("killed", "frozen")
            for pool in ("prefork", "gevent")
        ),
        *(f"{it} {how}" for it in ("PostgreSQL", "PgBouncer") for how in ("restarted", "crashed")),
    ]
    assert [fault for fault in faults if not counts[fault]] == []
    assert counts["Sends"] >= 60
    assert counts["Runs restarted"]
    assert counts["Planted breaches overlooked"] == 0
