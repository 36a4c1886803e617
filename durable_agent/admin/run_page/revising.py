"""The form that revises a run: which steps to redo, and which sends to keep or to send again."""

from collections.abc import Sequence
from dataclasses import dataclass

from django.db.models import QuerySet
from django.http import HttpRequest

from durable_agent import api
from durable_agent.admin.actions import Done
from durable_agent.admin.base import PageContext
from durable_agent.errors import InvalidValue
from durable_agent.evidence.verdicts import Verdict
from durable_agent.models import Activity, Run, Step
from durable_agent.reports.timeline import Entry
from durable_agent.rules.states import Kind, StepState
from durable_agent.runs import revising
from durable_agent.store.activity import MAX_SUBJECT
from durable_agent.text import storable
from durable_agent.web.editing import note_of


@dataclass(frozen=True)
class Choice:
    """One line of the form. What has sent can be kept or sent again, and anything else redone."""

    step: Step
    #: None for a step that made runs. They may be thousands, so only the revision looks into them.
    has_sent: bool | None
    chosen: str

    @property
    def field(self) -> str:
        return _field(self.step.position)


def form(request: HttpRequest, entries: Sequence[Entry], culprit: Step | None) -> PageContext:
    """The form's lines: the `culprit` that blocked the run, then this timeline page's steps."""
    sent: dict[Step, bool | None] = {culprit: revising.has_sent(culprit)} if culprit else {}
    for entry in entries:
        if entry.row.state != StepState.SUPERSEDED:
            sent.setdefault(entry.row, None if entry.made else _has_sent(entry.row))
    choices = [
        Choice(step, has_sent, request.POST.get(_field(step.position), ""))
        for step, has_sent in sent.items()
    ]
    to_redo = [one for one in choices if one.has_sent is False and one.step != culprit]
    to_restore = [one for one in to_redo if _can_be_restored(one.step)]
    return {
        "to_restore": to_restore,
        "to_redo": [one for one in to_redo if one not in to_restore],
        "to_keep": [one for one in choices if one not in to_redo],
        "keeps_paid": "keep_paid" in request.POST,
    }


def _can_be_restored(step: Step) -> bool:
    """Whether it had a result before a revision ran it again, and has now failed the run."""
    has_failed_again = step.revision and step.state == StepState.FAILED
    return bool(
        has_failed_again and step.name in step.run.failed_steps and revising.before_redo(step)
    )


def _has_sent(step: Step) -> bool:
    """As `revising.has_sent` for the step's own call, from what the timeline has loaded."""
    call = step.operation
    if call is None or call.kind != Kind.SEND or call.verdict == Verdict.NO_EFFECT:
        return False
    return call.run_id == step.run_id or step.state == StepState.COMPLETED


def revise(request: HttpRequest, run: Run) -> Done:
    redo, keep, resend = _chosen(request, run, run.steps.current())
    api.revise(run, redo=redo, keep=keep, resend=resend, user=request.user, note=note_of(request))
    told = _in_words(redo, keep, resend)
    return Done(f"Revised the run: {told}." if told else "Revised the run.")


def was_the_same(request: HttpRequest, run: Run, record: Activity) -> bool:
    """Whether the logged revision made these same choices, among steps now superseded too."""
    try:
        told = _in_words(*_chosen(request, run, run.steps.order_by("pk")))
    except InvalidValue:
        return False
    return record.subject == storable(told, MAX_SUBJECT)


def _chosen(request: HttpRequest, run: Run, steps: QuerySet[Step]) -> list[list[str]]:
    """The names of the steps to redo, to keep and to send again."""
    names: dict[str, list[str]] = {"redo": [], "keep": [], "resend": []}
    fields = {_field(position): name for position, name in steps.values_list("position", "name")}
    for field, chosen in request.POST.items():
        if field.startswith(_field("")) and chosen:
            if field not in fields or chosen not in names:
                raise InvalidValue(
                    f"The form names a step or a choice that the run {run.id} does not have now. "
                    "Look at its steps again."
                )
            names[str(chosen)].append(fields[field])
    if "keep_paid" in request.POST:
        names["keep"].append(revising.ALL_PAID)
    return list(names.values())


def _in_words(redo: list[str], keep: list[str], resend: list[str]) -> str:
    return str(revising.Revision(None, redo, keep, resend, None, ""))


def _field(position: int | str) -> str:
    return f"step-{position}"
