"""The buttons on a run's page."""

from django.http import HttpRequest

from durable_agent import api, codec
from durable_agent.admin.actions import Action, Done, typed_json
from durable_agent.admin.erasing import say_what_is_left
from durable_agent.admin.run_page import budgeting, revising
from durable_agent.errors import Conflict, InvalidValue, Unreadable
from durable_agent.models import Activity, Run
from durable_agent.reports.erasures import Siblings
from durable_agent.rules import permissions
from durable_agent.rules.states import RunState


def _resume(request: HttpRequest, run: Run) -> Done:
    api.resume(run, user=request.user)
    if run.state in (RunState.QUEUED, RunState.RUNNING):
        return Done(f"The run was already {run.state}.", changed=False)
    return Done("Resumed the run.")


def _cancel(request: HttpRequest, run: Run) -> Done:
    api.cancel(run, user=request.user)
    return Done("Cancelled the run.")


def _notify(request: HttpRequest, run: Run) -> Done:
    name, data = request.POST.get("name", ""), typed_json(request, "data", "The data")
    if not api.notify(run, name, data, user=request.user):
        raise Conflict(f"The run has ended, so the event {name!r} was not delivered.")
    return Done(f"Sent the event {name!r}.")


def _sent_the_same(request: HttpRequest, run: Run, record: Activity) -> bool:
    event = run.events.order_by("pk").last()
    try:
        typed = request.POST.get("name", ""), typed_json(request, "data", "The data")
        return event is not None and (event.name, codec.loads(event.data_json)) == typed
    except (InvalidValue, Unreadable):
        return False


def _erase(request: HttpRequest, run: Run) -> Done:
    siblings = Siblings.of([run.pk], request.user)
    api.erase(run, user=request.user)
    say_what_is_left(request, siblings)
    return Done("Erased the run's payloads.")


ACTIONS = (
    Action("resume", _resume, permissions.RESUME),
    Action("revise", revising.revise, permissions.REVISE, had_same_values=revising.was_the_same),
    Action("cancel", _cancel, permissions.CANCEL),
    Action("notify", _notify, permissions.NOTIFY, had_same_values=_sent_the_same),
    Action(
        "budget",
        budgeting.set_budget,
        permissions.BUDGET,
        budgeting.budget_of,
        budgeting.was_the_same,
    ),
    Action("erase", _erase, permissions.ERASE),
)
