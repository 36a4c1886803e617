"""An agent's run as a conversation, a page at a time.

Each request holds the whole history, so a turn shows only what is new in it, and then the answer.
"""

import logging
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import takewhile

from django.core.exceptions import ImproperlyConfigured
from django.db.models import F, Subquery

from durable_agent import codec
from durable_agent.errors import Unreadable
from durable_agent.models import Approval, Payload, Run, Step
from durable_agent.reports import messages, run_rows
from durable_agent.reports.messages import Message
from durable_agent.reports.spending import Bill, Spend
from durable_agent.reports.viewers import Viewer
from durable_agent.reports.windows import Window, window
from durable_agent.rules.states import Kind, StepState
from durable_agent.steps.spec import StepSpec, find_spec

log = logging.getLogger(__name__)

MAX_MESSAGES = 50  # Of one request, and of one answer.
LOOK_BACK = 3  # Paid calls before a page, to know what its first requests repeat.

_SHOWN = (Kind.PAID, Kind.SEND, Kind.APPROVAL)


@dataclass
class Turn:
    """A model call, or else a send, an `approval()` or another paid call."""

    step: Step
    spend: Spend
    is_model_call: bool = False
    asked: list[Message] = field(default_factory=list)
    answered: list[Message] = field(default_factory=list)
    left_out: int = 0
    unreadable: str = ""
    reviews: list[Approval] = field(default_factory=list)

    @property
    def is_own(self) -> bool:
        """False if it shares another run's operation by a business key. That run may be hidden."""
        operation = self.step.operation
        return operation is not None and operation.run_id == self.step.run_id


def exists(run: Run, bill: Bill, viewer: Viewer) -> bool:
    """Guess whether the run has a conversation to show, reading one payload at most."""
    if not viewer.sees_payloads or not bill.total:
        return False
    if bill.total.tokens:
        return True
    first = run.steps.filter(kind=Kind.PAID, operation__run=run).order_by("position")
    rows = Payload.objects.filter(pk=Subquery(first.values("operation")[:1]))
    if (payload := rows.annotate(task=F("operation__task")).first()) is None:
        return False
    try:
        return bool(_describer(payload.task) or _asked(payload, None))
    except Unreadable:
        return False


def page_of(run: Run, bill: Bill, viewer: Viewer, size: int, page: int = 1) -> Window[Turn]:
    """The first page holds the latest turns. The viewer must be one who sees payloads."""
    rows = run.steps.current().order_by("-position")
    found = window(run_rows.without_large_values(rows.filter(kind__in=_SHOWN)), size, page)
    steps = found.rows[::-1]
    earlier = rows.filter(kind=Kind.PAID, position__lt=steps[0].position if steps else 0)
    before = list(run_rows.without_large_values(earlier)[:LOOK_BACK])[::-1]
    turns = [Turn(step, bill.of_step(step.position)) for step in [*before, *steps]]
    _add_messages([turn for turn in turns if turn.step.kind == Kind.PAID and turn.is_own])
    if "approval" not in viewer.barred:
        _add_reviews(run, turns)
    return Window(turns[len(before) :], found.total, found.page, found.pages)


def _add_messages(paid: list[Turn]) -> None:
    payloads = Payload.objects.in_bulk([turn.step.operation_id for turn in paid])
    Payload.read_together(payloads.values())
    said: Counter[Message] = Counter()
    for turn in paid:
        if (payload := payloads.get(turn.step.operation_id)) is None:  # Pruned meanwhile.
            continue
        try:
            asked = _asked(payload, spec := _describer(turn.step.task))
            result = asked and turn.step.state == StepState.COMPLETED and payload.result_json
            answered = messages.answered(codec.keeping(codec.loads(result))) if result else []
        except Unreadable as error:
            turn.unreadable = str(error)
            continue
        if spec:  # Its function may make up ids for the calls, which the results do not have.
            asked, answered = _without_ids(asked), _without_ids(answered)
        new = _unsaid(asked, said.copy()) or asked[-1:]
        said |= Counter([*asked, *answered])
        turn.is_model_call = bool(asked)
        turn.asked, turn.answered = new[-MAX_MESSAGES:], answered[:MAX_MESSAGES]
        turn.left_out = len(new) + len(answered) - len(turn.asked) - len(turn.answered)


def _describer(task: str) -> StepSpec | None:
    """The task's description, if it has a function that turns its arguments into messages."""
    try:
        spec = find_spec(task)
    except ImproperlyConfigured:  # The system checks report it.
        return None
    return spec if spec and spec.as_messages else None


def _asked(payload: Payload, spec: StepSpec | None) -> list[Message]:
    arguments = payload.arguments
    if not (spec and spec.as_messages):
        return messages.asked(codec.keeping(arguments))
    option = f"as_messages= of {spec.types.task}"
    try:
        given = codec.encode(list(spec.ask(spec.as_messages, arguments)), "Its result")
    except Exception as error:
        log.exception("%s raised.", option)
        raise Unreadable(
            f"{option} raised {type(error).__name__}, so this call is shown as it is stored. "
            "The log has the traceback."
        ) from error
    if given and not (found := messages.asked({"messages": codec.keeping(given)})):
        raise Unreadable(f"{option} gave no messages. Return dicts with a role and a content.")
    return found if given else []


def _without_ids(said: list[Message]) -> list[Message]:
    return [replace(one, call_id="") for one in said]


def _unsaid(asked: list[Message], said: Counter[Message]) -> list[Message]:
    """The messages that are new. They are counted, since a history may be trimmed or filtered."""
    new = []
    for message in asked:
        said[message] -= 1
        if said[message] < 0:
            new.append(message)
    # Instructions that change, as at a hand-off, come first in the request but last in time.
    head = list(takewhile(lambda one: one.role in (messages.SYSTEM, messages.RESULT), new))
    return [*sorted(head, key=lambda one: one.role == messages.SYSTEM), *new[len(head) :]]


def _add_reviews(run: Run, turns: list[Turn]) -> None:
    by_operation = {turn.step.operation_id: turn for turn in turns}
    rows = run.approvals.filter(operation__in=list(filter(None, by_operation))).order_by("pk")
    rows = rows.defer("content_json", "preview_json").prefetch_related("decisions")
    for approval in rows.annotate(inline_content=run_rows.if_small("content_json")):
        by_operation[approval.operation_id].reviews.append(approval)
