"""`resume` and `cancel`."""

from typing import Any

from durable_agent import api
from durable_agent.bulk import acts
from durable_agent.management.drawing import line
from durable_agent.management.output import Output, Report
from durable_agent.management.verbs.many import OnRuns
from durable_agent.models import Run
from durable_agent.reports import documents
from durable_agent.reports.viewers import Viewer
from durable_agent.rules.states import OperationState


class Resume(OnRuns):
    """Go on with failed or blocked runs, at the step that stopped each.

    A run that you name also ends its sleep. Runs that filters choose never do.
    """

    act = acts.RESUME

    def one(self, run: Run, user: Any, output: Output) -> Report:
        return _report(api.resume(run, user=user), user)


class Cancel(OnRuns):
    """End runs. A call that is in flight may still land."""

    act = acts.CANCEL

    def one(self, run: Run, user: Any, output: Output) -> Report:
        run = api.cancel(run, user=user)
        in_doubt = (OperationState.IN_FLIGHT, OperationState.UNKNOWN)
        for operation in run.operations.filter(state__in=in_doubt):
            output.warn(
                f"{operation} is {operation.state}, so it may take effect all the same. "
                "`manage.py durable status` lists it while its outcome is unknown."
            )
        return _report(run, user)


def _report(run: Run, user: Any) -> Report:
    run.refresh_from_db()
    shown = documents.run(run, Viewer(user))
    halted = [line(shown["halted"], "yellow")] if shown["halted"] else []
    return Report(shown, [line(f"{run} is {run.state}."), *halted])
