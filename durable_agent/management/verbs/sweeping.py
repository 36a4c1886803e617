"""`sweep`."""

from argparse import Namespace
from collections import Counter

from durable_agent.management.drawing import facts, line
from durable_agent.management.output import Output, Report
from durable_agent.management.verbs.base import Verb
from durable_agent.sweeper import sweeps


class Sweep(Verb):
    """Do now what each worker's sweeper does: recover runs, and wake those that are due."""

    takes_user = False

    def run(self, options: Namespace, output: Output) -> Report:
        totals = Counter(counts := sweeps.sweep())
        while sweeps.has_more(counts):
            totals.update(counts := sweeps.sweep())
        rows = [(name.replace("_", " "), f"{total:,}") for name, total in totals.items()]
        return Report(dict(totals), [line("Swept.", "bold"), facts(rows)])
