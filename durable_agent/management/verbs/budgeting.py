"""`budget`, and the options that give a budget."""

from argparse import ArgumentParser, Namespace

from durable_agent import api, conf
from durable_agent.management import lookup, run_page
from durable_agent.management.drawing import line
from durable_agent.management.output import Output, Report
from durable_agent.management.verbs.base import RUN_HELP, Verb
from durable_agent.reports import documents, run_document, spending
from durable_agent.reports.viewers import Viewer
from durable_agent.rules.budgets import Budget

_LIMITS = {"usd": (str, "dollars"), "tokens": (int, "tokens"), "calls": (int, "paid calls")}


def add_limits(parser: ArgumentParser, prefix: str = "") -> None:
    for name, (kind, unit) in _LIMITS.items():
        about = f"No paid call starts once a run and its children have used this many {unit}."
        parser.add_argument(f"--{prefix}{name}", dest=name, type=kind, metavar="N", help=about)


def given(options: Namespace) -> Budget | None:
    limits = {name: it for name in _LIMITS if (it := getattr(options, name)) is not None}
    return Budget(**limits) if limits else None


class SetBudget(Verb):
    """Show what a run has spent, or change the limits of its budget."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("run", metavar="RUN", help=RUN_HELP)
        add_limits(parser)

    def run(self, options: Namespace, output: Output) -> Report:
        user = lookup.acting(options)
        run, viewer = lookup.run(options.run, user), Viewer(user)
        if budget := given(options):
            api.set_budget(run, budget, user=user)
            run.refresh_from_db()
        shown = {
            **documents.run(run, viewer),
            **run_document.money(run, spending.bill(run), viewer),
        }
        view = [line(f"{run} is {run.state}."), *run_page.spend(shown)]
        if budget and shown["budget"] and shown["budget"]["used_up"]:
            output.warn(f"The limit is now {budget.limits}, but the budget allows no paid call.")
        if not (shown["budget"] or run.shared_budget_id or run.pruned_at):
            cap = f"the site's cap of {conf.MAX_PAID_CALLS():,} paid calls"
            view.append(line(f"It has spent nothing, and has {cap}."))
        return Report(shown, view)
