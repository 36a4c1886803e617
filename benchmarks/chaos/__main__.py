"""Put runs through real workers under faults, and check the five promises at the provider.

Every database and broker is started for the purpose, in a temporary folder.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from benchmarks.chaos.pace import DEFAULT_LEASE
from benchmarks.chaos.processes import Program
from benchmarks.chaos.provider import DROPS, MET_AN_OUTAGE
from benchmarks.chaos.stacks import STACKS
from project.demo.processes import Trouble, exit_with

SECTIONS = {
    "work": "Work",
    "faults": "Faults that hit",
    "recoveries": "Recoveries",
    "people": "Runs that needed a person",
    "breaches": "Breaches",
}

Report = dict[str, dict[str, Any]]

console = Console(highlight=False, markup=False, width=110)


def main() -> bool:
    options, began = _options(), time.monotonic()
    os.environ["CHAOS_LEASE"] = str(options.lease)
    console.print(f"Seed {options.seed}.")
    names = _runnable(wanted := options.stack or list(STACKS))
    root = Path(tempfile.mkdtemp(prefix="chaos-"))
    root.chmod(0o711)  # Under root, the servers run as another user.
    try:
        reports = _try_all(names, root, options)
    except BaseException:
        shutil.rmtree(root, ignore_errors=True)
        raise
    console.print(_table(reports))
    breaches = [
        f"{name}: {label}: {finding}"
        for name, report in reports.items()
        for label, findings in report["breaches"].items()
        for finding in findings[:5]
    ]
    for breach in breaches:
        console.print(breach, soft_wrap=True)
    is_sound = not breaches and len(reports) == len(names)
    faults = sum(sum(report["faults"].values()) for report in reports.values())
    sends = sum(report["work"]["Sends"] for report in reports.values())
    drops = sum(
        report["faults"][kind] for report in reports.values() for kind in [*DROPS, MET_AN_OUTAGE]
    )
    console.print(
        f"{len(reports)} of {len(set(wanted))} stacks ran. Of the faults, {drops:,} were calls "
        f"that the provider failed, and {faults - drops:,} struck a process or a server."
    )
    console.print(
        f"{'Passed' if is_sound else 'FAILED'}: {faults:,} faults over {sends:,} sends, "
        f"with seed {options.seed}, in {time.monotonic() - began:.0f} s."
    )
    if is_sound and not options.keep:
        shutil.rmtree(root)
    else:
        console.print(f"The logs and the databases are in {root}.")
    return is_sound


def _runnable(wanted: list[str]) -> list[str]:
    missing = {name: STACKS[name].missing() for name in wanted}
    for name, programs in missing.items():
        lack = f" NOT RUN: install {' and '.join(programs)}." if programs else ""
        console.print(f"{name}: {STACKS[name]}.{lack}", soft_wrap=True)
    if all(missing.values()):
        raise Trouble("No stack can run here.")
    return [name for name, programs in missing.items() if not programs]


def _try_all(names: list[str], root: Path, options: Namespace) -> dict[str, Report]:
    shares = sum(STACKS[name].share for name in names)
    waiting, running, reports = list(names), list[Program](), {}
    with ExitStack() as exits:
        while waiting or running:
            while waiting and len(running) < options.jobs:
                (folder := root / waiting.pop(0)).mkdir()
                folder.chmod(0o711)
                sends = -(-options.sends * STACKS[folder.name].share // shares)
                command = "-m", "benchmarks.chaos.trial", *map(str, [folder, options.seed, sends])
                running.append(trial := Program("trial", folder, sys.executable, *command))
                trial.start()
                exits.callback(trial.end, signal.SIGTERM)
            time.sleep(0.2)
            for trial in [trial for trial in running if trial.has_ended()]:
                running.remove(trial)
                name, report = trial.log.parent.name, trial.log.with_name("report.json")
                if report.exists():
                    reports[name] = json.loads(report.read_text())
                    console.print(f"{name} is done.")
                else:
                    console.print(f"{name} broke off:\n{trial.log.read_text()[-3000:]}")
    return {name: reports[name] for name in names if name in reports}


def _table(reports: dict[str, Report]) -> Table:
    table = Table("", box=None)
    for name in [*reports, "all"]:
        table.add_column(name, justify="right")
    for section, title in SECTIONS.items():
        table.add_row(title, style="bold")
        columns = [report[section] for report in reports.values()]
        labels = list(dict.fromkeys(label for column in columns for label in column))
        for label in sorted(labels) if section == "faults" else labels:
            found = [column.get(label) for column in columns]
            counts = [len(one) if isinstance(one, list) else one for one in found]
            cells = ["" if n is None else f"{n:,}" for n in [*counts, sum(filter(None, counts))]]
            table.add_row(f"  {label}", *cells)
    return table


def _options() -> Namespace:
    parser = ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=1)
    add("--sends", type=int, default=13_500, help="At least this many in all. Default: 13,500.")
    add("--lease", type=float, default=DEFAULT_LEASE, help="In seconds. Default: the product's.")
    add("--stack", action="append", choices=STACKS, help="Repeat it for several. Default: all.")
    add("--jobs", type=int, default=2, help="How many stacks run at once. Default: 2.")
    add("--keep", action="store_true", help="Keep the logs and the databases, as after a breach.")
    options = parser.parse_args()
    if options.sends < 1 or options.jobs < 1 or options.lease < 1:
        parser.error("--sends, --jobs and --lease must be at least 1.")
    return options


if __name__ == "__main__":
    exit_with(main)
