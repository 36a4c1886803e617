"""What became of an approval: whether its send left, and how its run went on afterwards.

An approval's own state says only what people decided. The ledger knows whether the send left, even
where a workflow caught the error and its run completed. Every face takes its words from here.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Count, Exists, F, OuterRef, Prefetch, Q, QuerySet, Subquery
from django.db.models.functions import Coalesce
from django.db.models.lookups import GreaterThanOrEqual

from durable_agent import codec, db
from durable_agent.codec.files import with_files
from durable_agent.errors import NotSent, Refused, Stale, Unreadable
from durable_agent.evidence.receipts import ReceiptKind
from durable_agent.models import (
    Approval,
    Attempt,
    Decision,
    Observation,
    Operation,
    Receipt,
    Run,
    Step,
)
from durable_agent.models.querysets import ATTEMPT_IN_DOUBT, IS_DISPUTED
from durable_agent.reports import sentences, statements
from durable_agent.reports.joins import any_of
from durable_agent.reports.operation_record import WITNESSES, when
from durable_agent.reports.run_rows import if_small
from durable_agent.reports.viewers import ANYONE, ID, Viewer
from durable_agent.rules import mail, withdrawals
from durable_agent.rules.failures import Failure
from durable_agent.rules.states import (
    UNDECIDED,
    Action,
    ApprovalState,
    Kind,
    OperationState,
    Reason,
    RunState,
    StepState,
)
from durable_agent.text import storable

MAX_QUOTE = 500  # Of an error's message, or of a result.


class SendState(StrEnum):
    SENT = "sent"
    PARTLY_SENT = "partly_sent"
    SENDING = "sending"
    NOT_SENT_YET = "not_sent_yet"
    NOT_SENT = "not_sent"
    UNKNOWN = "unknown"
    GIVEN_UP = "given_up"
    DISPUTED = "disputed"
    UNDONE = "undone"


class Send(NamedTuple):
    """`headline` and `detail` read as one text, in that order."""

    state: SendState
    headline: str
    detail: str = ""
    at: datetime | None = None  # When it left, if its own worker saw that.

    def __str__(self) -> str:
        return f"{self.headline} {self.detail}".strip()


@dataclass(frozen=True)
class ApprovalOutcome:
    #: None if no send was ever due: it was turned down, or it is a workflow's `approval()`.
    send: Send | None
    #: Where its run stands, unless `send` says that already.
    run: str
    #: The result of the completed run, unless it is just the send's own.
    result: str
    #: The first approval that the run opened after this one closed.
    next_id: int | None
    #: What to call that one: a "draft" if it tries the same task again, or else an "approval".
    next_is: str


def outcome_of(approval: Approval, viewer: Viewer = ANYONE) -> ApprovalOutcome | None:
    return outcomes_of([approval], viewer).get(approval.pk)


def outcomes_of(
    approvals: Sequence[Approval], viewer: Viewer = ANYONE
) -> dict[int, ApprovalOutcome]:
    """The outcomes of the closed approvals, by id. It takes the same few queries for 1 as for 500.

    Errors, results and why an approval is void are quoted only to a viewer who sees payloads.
    """
    closed = [one.pk for one in approvals if one.state not in UNDECIDED]
    found = {}
    for ids in db.chunks(closed):
        rows = _load(ids)
        undoings = _undoings([row.operation for row in rows])
        for row in rows:
            found[row.pk] = _Teller(row, undoings[row.operation_id], viewer).outcome()
    return found


def votes() -> Coalesce:
    """An annotation for approvals: how many people have approved each."""
    own = Decision.objects.filter(approval=OuterRef("pk"), action=Action.APPROVE).order_by()
    return Coalesce(Subquery(own.values("approval").annotate(n=Count("pk")).values("n")), 0)


def approved_but_not_sent(approvals: QuerySet[Approval]) -> QuerySet[Approval]:
    """Those whose send has not wholly left, is in doubt or is disputed, and has no newer approval.

    The operations' partial indexes hold just such rows, so the search begins there. In the list's
    own order, a site with no such row would have every approval read.
    """
    not_done = Q(state__in=[one for one in OperationState if one != OperationState.DONE])
    was_approved = Q(state=ApprovalState.APPROVED) | Q(
        Q(state=ApprovalState.VOID), GreaterThanOrEqual(votes(), F("quorum")), ~_is_replaced()
    )
    sends = Operation.objects.filter(kind=Kind.SEND).values("pk")
    unsent = (sends.filter(one) for one in (not_done, IS_DISPUTED, Q(is_partial=True)))
    return any_of(approvals, [Q(was_approved, operation__in=some) for some in unsent])


# Loading


def _is_replaced() -> Exists:
    return Exists(Approval.objects.filter(operation=OuterRef("operation"), pk__gt=OuterRef("pk")))


def _load(ids: Sequence[int]) -> list[Any]:
    """The approvals, with all that `_Teller` reads. An operation and its run share one query."""
    in_doubt = Attempt.objects.filter(ATTEMPT_IN_DOUBT, operation=OuterRef("pk"))
    steps = Step.objects.filter(operation=OuterRef("pk"), run=OuterRef("run"))
    of_run = [f"run__{name}" for name in (*sentences.COLUMNS, "failed_step", "erased_at")]
    operations = (
        Operation.objects.select_related("run")
        .only("step_name", "task", "kind", "state", "dispute", "is_partial", *of_run)
        .annotate(
            last_error=if_small("payload__error_json"),
            own_result=if_small("payload__result_json"),
            run_result=if_small("run__result_json"),
            has_failed=Exists(steps.filter(state=StepState.FAILED)),
            is_in_doubt=Exists(in_doubt.filter(number__gt=OuterRef("cleared_count"))),
        )
        .prefetch_related(
            "observations",
            Prefetch("decisions", Decision.objects.filter(approval=None).defer("note"), "words"),
        )
    )
    # One that another branch opened while this was still open does not follow from it.
    later = Approval.objects.filter(
        run=OuterRef("run"), pk__gt=OuterRef("pk"), created_at__gte=OuterRef("closed_at")
    ).order_by("pk")
    rows = Approval.objects.filter(pk__in=ids).only("operation", "state", "quorum", "void_because")
    rows = rows.annotate(
        votes=votes(),
        is_replaced=_is_replaced(),
        next_id=Subquery(later.values("pk")[:1]),
        next_task=Subquery(later.values("operation__task")[:1]),
    )
    return list(rows.prefetch_related(Prefetch("operation", operations)))


def _undoings(operations: Sequence[Any]) -> dict[UUID, dict[str, str]]:
    """By operation and effect, the state of the latest run that was started to compensate."""
    found: dict[UUID, dict[str, str]] = defaultdict(dict)
    asked = [one.pk for one in operations if _last_word(one, Action.COMPENSATE)]
    receipts = Receipt.objects.filter(operation__in=asked, kind=ReceiptKind.RESOLUTION)
    started = {}
    for pk, envelope in receipts.values_list("operation", "envelope"):
        match statements.unverified(envelope):
            case {"predicate": {"action": Action.COMPENSATE, "effect": effect, "byRun": run_id}}:
                started[pk, effect] = UUID(run_id)
    states = dict(Run.objects.filter(pk__in=started.values()).values_list("pk", "state"))
    for (pk, effect), run_id in started.items():
        found[pk][effect] = states.get(run_id, "")
    return found


def _last_word(operation: Any, action: Action) -> Decision | None:
    return next((one for one in reversed(operation.words) if one.action == action), None)


# Putting it into words


class _Teller:
    """Tells one viewer about one row of `_load`. It makes no query for the row."""

    def __init__(self, approval: Any, undoings: dict[str, str], viewer: Viewer) -> None:
        self.approval, self.undoings, self.viewer = approval, undoings, viewer
        self.operation, self.run = approval.operation, approval.operation.run
        self.may_quote = viewer.sees_payloads and not self.run.erased_at

    def outcome(self) -> ApprovalOutcome:
        send, approval = self.send(), self.approval
        is_done = self.operation.state == OperationState.DONE and not approval.is_replaced
        is_same_task = approval.next_task == self.operation.task
        next_is = "draft" if is_same_task and not is_done else "approval"
        return ApprovalOutcome(send, self.standing(send), self.result(), approval.next_id, next_is)

    def send(self) -> Send | None:
        approval, operation = self.approval, self.operation
        if operation.kind != Kind.SEND:
            return None
        # The operation's state is that of its newest approval's content. It is told even if nobody
        # approved that, since a restored database may have lost both the vote and the call.
        if not approval.is_replaced:
            if operation.state == OperationState.DONE:
                return self.done()
            if operation.state == OperationState.IN_FLIGHT:
                return self.in_flight()
            if operation.is_in_doubt:
                return self.in_doubt()
        if approval.state != ApprovalState.APPROVED and approval.votes < approval.quorum:
            return None
        if why := self.why_not_sent():
            return Send(SendState.NOT_SENT, "Not sent:", why)
        return Send(SendState.NOT_SENT_YET, "Not sent yet:", self.with_error(self.sentence()))

    def in_flight(self) -> Send:
        """A send in flight. Its worker may have died, which the ledger shows only after a sweep."""
        if self.run.state == RunState.RUNNING and (halted := self.viewer.fleet.obstacle(self.run)):
            return Send(SendState.UNKNOWN, _NOBODY_KNOWS, halted)
        return Send(SendState.SENDING, "Being sent:", "The provider has not answered yet.")

    def done(self) -> Send:
        operation = self.operation
        seen = (one for one in operation.observations.all() if one.kind == Observation.EFFECT)
        first = next(seen, None)
        at = first.observed_at if first and first.source == Observation.WORKER else None
        sent, details = f"Sent at {when(at)}" if at else "Sent", []
        if word := _last_word(operation, Action.HAPPENED):
            said = f"{word.username} confirmed that at {when(word.decided_at)}."
            # If its worker had an answer, the person has overruled what was wrong with that.
            details.append(_joined(said, "The provider's answer was", self.answer() if at else ""))
        elif first and not at:
            witness = WITNESSES[first.source].capitalize()
            details.append(f"{witness} reported that at {when(first.observed_at)}.")

        if word := _last_word(operation, Action.COMPENSATE):
            stays = [e for e in operation.effects if self.undoings.get(e) != RunState.COMPLETED]
            if not stays:
                asked = f"{word.username} asked for that at {when(word.decided_at)}."
                return Send(SendState.UNDONE, f"{sent}, and then undone.", asked, at)
            if all(one in self.undoings for one in stays):
                details.append(f"{word.username} asked to undo it, which is not known to be done.")
        if operation.dispute == Reason.WRONG_OUTCOME:
            why = "The provider answered, but the task's outcome check does not accept the answer."
            return Send(SendState.DISPUTED, "Not confirmed:", _joined(why, "It was", self.answer()))
        if operation.dispute:
            return Send(SendState.DISPUTED, "Sent more than once.", _NEEDS_RESOLVING)
        # The flag outlives erasure. The result also covers a send that a lookup has reported.
        refused = mail.refused_recipients(_decoded(operation.own_result))
        if operation.is_partial or refused:
            why = _joined("Some recipients were refused.", "The replies were", self.quote(refused))
            return Send(SendState.PARTLY_SENT, f"Partly {sent[0].lower()}{sent[1:]}:", why, at)
        return Send(SendState.SENT, f"{sent}.", " ".join(details), at)

    def in_doubt(self) -> Send:
        if self.operation.state == OperationState.ABANDONED:
            word = _last_word(self.operation, Action.ABANDON)
            by = f" by {word.username} at {when(word.decided_at)}" if word else ""
            return Send(SendState.GIVEN_UP, f"Given up{by}.", "It may have been sent all the same.")
        goes_on = self.run.state != RunState.BLOCKED and not self.run.has_ended
        detail = self.with_error(self.sentence() if goes_on else _NEEDS_RESOLVING)
        return Send(SendState.UNKNOWN, _NOBODY_KNOWS, detail)

    def why_not_sent(self) -> str | None:
        """Why it will not be sent. None if it may still leave, with no person stepping in."""
        approval, operation = self.approval, self.operation
        because = approval.void_because if self.may_quote else ""
        if approval.is_replaced:
            return because or "A newer version has replaced it."
        if operation.state == OperationState.REFUSED:
            return self.error() or "It was refused."
        if operation.has_failed:
            return self.error() or because or "Its step ended without sending it."
        if self.run.state in (RunState.CANCELLED, RunState.FAILED):
            return self.standing(None)
        if approval.state == ApprovalState.VOID or operation.state == OperationState.ABANDONED:
            return because or "It was withdrawn after it was approved."
        return None

    def standing(self, send: Send | None) -> str:
        run = self.run
        if run.state == RunState.COMPLETED:
            return "The run has completed."
        if not run.has_ended:
            if send and send.state in _HOLDS_UP_ITS_RUN:
                return ""
            said = "needs a person" if run.state == RunState.BLOCKED else "goes on"
            return f"The run {said}. {self.sentence()}"
        said = f"The run {'has' if run.state == RunState.FAILED else 'was'} {run.state}."
        if send and send.detail.startswith(said):
            return ""
        is_explained = run.failed_step == self.operation.step_name
        why = None if is_explained else sentences.explanation(run, self.viewer)
        return f"{said} {why}" if why else said

    def result(self) -> str:
        """The run's result, in which a workflow may say what it did in place of the send."""
        if self.run.state != RunState.COMPLETED:
            return ""
        value = _decoded(self.operation.run_result)
        return "" if value == _decoded(self.operation.own_result) else self.quote(value)

    def answer(self) -> str:
        return self.quote(_decoded(self.operation.own_result))

    def sentence(self) -> str:
        return sentences.sentence(self.run, self.viewer)

    def error(self) -> str:
        """What the last attempt raised, or else why the operation was given up."""
        if not (self.may_quote and self.operation.last_error):
            return ""
        try:
            failure = Failure.loads(self.operation.last_error)
        except Unreadable:
            return ""
        if failure.is_a(Stale):
            return storable(withdrawals.because(failure.message), MAX_QUOTE)
        is_ours = failure.is_a(NotSent) or failure.is_a(Refused)
        return storable((is_ours and failure.message) or str(failure), MAX_QUOTE)

    def with_error(self, sentence: str) -> str:
        return _joined(sentence, "The last try", self.error())

    def quote(self, value: Any) -> str:
        if not self.may_quote:
            return ""
        text = ""
        for part in _parts(with_files(value)):
            if len(text := f"{text}, {part}" if text else part) > MAX_QUOTE:
                break
        # Asking which ids name a run that this viewer may not see would take queries for each row.
        return storable(ID.sub("(an id)", text) if self.viewer.is_limited else text, MAX_QUOTE)


_NOBODY_KNOWS = "Nobody knows whether it was sent."
_NEEDS_RESOLVING = "Somebody must check with the provider, and resolve the operation."
_HOLDS_UP_ITS_RUN = (
    SendState.SENDING,
    SendState.NOT_SENT_YET,
    SendState.UNKNOWN,
    SendState.DISPUTED,
)


def _joined(sentence: str, label: str, quoted: str) -> str:
    return f"{sentence} {label}: {quoted}" if quoted else sentence


def _decoded(stored: str | None) -> Any:
    """None for a value that is large, erased or cannot be read."""
    try:
        return codec.decode(codec.loads(stored or "null"))
    except Unreadable:
        return None


def _parts(value: Any, name: object = None) -> Iterator[str]:
    """Each plain value within this one, after the name of its field."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _parts(item, key)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _parts(item, name)
    elif value is not None:
        yield str(value) if name is None else f"{name}: {value}"
