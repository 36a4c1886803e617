"""The report of `audit`. It is made one operation at a time, however long the ledger."""

import gc
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic_core import to_json

from durable_agent.evidence.ledger import Finding, Ledger
from durable_agent.evidence.verdicts import SETTLED, Verdict
from durable_agent.management.evidence.findings import document, paragraph
from durable_agent.management.output import Output
from durable_agent.management.streams import opened, pour
from durable_agent.text import count

HELP = "Give each operation of a ledger its verdict, its safe action and its five facts."
FILE_HELP = "A ledger in NDJSON form, or - for standard input."

_COLORS = {Verdict.HEALTHY: "32", Verdict.NO_EFFECT: "32", Verdict.UNCERTAIN: "33"}


def of_file(path: str, output: Output) -> str | None:
    """Print the report, and return its alarm, if it has one."""
    with _without_collection():
        with opened(path) as file:
            ledger = Ledger.read(file)
        return of_ledger(ledger, output)


def of_ledger(ledger: Ledger, output: Output) -> str | None:
    report = _Report(ledger)
    text = report.for_programs() if output.options.json else report.for_people(output.is_colored)
    pour(text, output.stdout)
    return report.alarm()


@contextmanager
def _without_collection() -> Iterator[None]:
    """Switch the garbage collector off inside the block.

    A ledger is millions of small objects with no cycles, and scanning them would double the time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Report:
    """A report that is streamed. Its totals are counted while its text is being read."""

    def __init__(self, ledger: Ledger) -> None:
        self._verdicts: Counter[Verdict] = Counter()
        self._repeats = 0
        self._findings = self._counted(ledger)

    def alarm(self) -> str | None:
        """Return the alarm, if any. It counts the rest of the ledger if printing stopped early."""
        for _ in self._findings:
            pass
        unsettled = sum(n for verdict, n in self._verdicts.items() if verdict not in SETTLED)
        return f"A person should look at {count(unsettled, 'operation')}." if unsettled else None

    def _counted(self, ledger: Ledger) -> Iterator[Finding]:
        for finding in ledger.findings():
            self._verdicts[finding.verdict] += 1
            self._repeats += finding.timeout_policy_repeats
            yield finding

    def for_programs(self) -> Iterator[str]:
        yield '{"operations": ['
        separator = "\n"
        for finding in self._findings:
            text = to_json(document(finding)).decode()
            yield separator + (text if text.isascii() else json.dumps(json.loads(text)))
            separator = ",\n"
        totals = {
            "ok": self.alarm() is None,
            "verdicts": {verdict: self._verdicts[verdict] for verdict in Verdict},
            "timeoutPolicyRepeats": self._repeats,
        }
        yield f"\n], {json.dumps(totals)[1:]}\n"

    def for_people(self, colored: bool) -> Iterator[str]:
        names = {v: f"\x1b[{_COLORS.get(v, '1;31')}m{v}\x1b[0m" if colored else v for v in Verdict}
        for finding in self._findings:
            yield paragraph(finding, names[finding.verdict])
        tally = ", ".join(f"{n:,} {names[v]}" for v in Verdict if (n := self._verdicts[v]))
        yield f"{count(self._verdicts.total(), 'operation')}{': ' if tally else ''}{tally}.\n"
        repeated = count(self._repeats, "operation")
        yield f'A policy of "retry on timeout" would have repeated {repeated}.\n'
