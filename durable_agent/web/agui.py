"""A run's feed in the words of the AG-UI protocol, and what an AG-UI client sends back.

A client refuses a piece of a message whose start it has not seen, and can only add to a message.
So every stream begins at the start of the feed, and text is taken back with a snapshot of all
messages.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from uuid import UUID

import pydantic
from ag_ui import core
from ag_ui.encoder import EventEncoder
from django.urls import reverse
from pydantic_core import to_json, to_jsonable_python

from durable_agent import feed
from durable_agent.errors import InvalidValue
from durable_agent.feed.reading import Batch
from durable_agent.rules.states import RunState

STATE_KEY = "durable"  # The client may keep state of its own beside ours.
MAX_CONTENT_BYTES = 100_000  # Larger content is left out, and the viewer opens the approval's page.
_MAX_EXACT_INTEGER = 2**53 - 1  # In JavaScript.
_INTERRUPT_ID = re.compile(r"([0-9]{1,18}):([0-9a-f]{64})")  # An approval's id and its digest.

_encode = EventEncoder().encode


class Verdict(pydantic.BaseModel, extra="forbid", strict=True):
    """The answer to an approval. Anyone but the starter needs a note to reject it."""

    approved: bool
    note: str = ""


_VERDICT_SCHEMA = Verdict.model_json_schema()


@dataclass(frozen=True)
class Decision:
    approval_id: int
    digest: str
    verdict: Verdict


def parse(body: bytes) -> core.RunAgentInput:
    try:
        return core.RunAgentInput.model_validate_json(body)
    except pydantic.ValidationError as error:
        raise InvalidValue(f"The body is not AG-UI's RunAgentInput: {_first(error)}") from None


def decisions_in(request: core.RunAgentInput) -> list[Decision]:
    """The decisions that the request carries. A cancelled interrupt is left undecided."""
    found = []
    for entry in request.resume or ():
        if entry.status == "cancelled":
            continue
        if not (named := _INTERRUPT_ID.fullmatch(entry.interrupt_id)):
            raise InvalidValue("An interruptId is not one of ours. Give the id of the interrupt.")
        pk, digest = named.groups()
        try:
            found.append(Decision(int(pk), digest, Verdict.model_validate(entry.payload)))
        except pydantic.ValidationError as error:
            raise InvalidValue(
                f"The payload for approval {pk} does not fit: {_first(error)} "
                'Give {"approved": true}, or {"approved": false, "note": "Why not."}.'
            ) from None
    return found


class Translator:
    """Turns one stream's batches into server-sent events. It knows what the client has by now.

    With a `request`, the client is AG-UI's own. It expects the stream to end when the viewer has
    something to decide, and its messages and state must survive our snapshots.
    """

    def __init__(self, run_id: UUID, request: core.RunAgentInput | None) -> None:
        self.is_finished = False
        self._run_id, self._request = run_id, request
        self._ids: dict[str, Any] = {
            "thread_id": request.thread_id if request else str(run_id),
            "run_id": request.run_id if request else str(run_id),
        }
        self._messages = {one.id: one for one in request.messages} if request else {}
        # The client's copies of this run's answers. They keep their places while the feed is
        # replayed, and are dropped if it turns out not to have them any more.
        self._unconfirmed = self._answers()
        self._writing: dict[str, list[str]] = {}  # The pieces of each open message.
        self._approvals: dict[int, dict[str, Any]] = {}
        self._status, self._waiting_for = "working", ""
        self._sent_state: dict[str, Any] | None = None

    def begin(self) -> str:
        started = _encode(core.RunStartedEvent(**self._ids))
        # An EventSource that has reconnected still has the messages of its last connection.
        return started if self._request else started + _encode(self._snapshot(is_reset=True))

    def translate(self, batch: Batch) -> str:
        told = [one for event in batch.events for one in self._translate(event)]
        if batch.is_caught_up:
            told += self._conclude()
        return "".join(map(_encode, told))

    def error(self, message: str, code: str) -> str:
        self.is_finished = True
        return _encode(core.RunErrorEvent(message=message, code=code))

    def _translate(self, event: feed.Event) -> Iterator[core.BaseEvent]:
        match event:
            case feed.Progress(name, data):
                yield core.CustomEvent(name=_plain(name), value=_plain(data))
            case feed.Text(position, text):
                yield from self._write(self._id(position), _plain(text))
            case feed.Answer(position, text):
                yield from self._complete(self._id(position), _plain(text))
            case feed.Retraction(position):
                if (message_id := self._id(position)) in self._answers() - self._unconfirmed:
                    yield from self._drop({message_id})
            case feed.Reset():
                yield from self._drop(self._answers() - self._unconfirmed, is_reset=True)
            case feed.ApprovalOpened(approval):
                self._approvals[approval.pk] = _describe(event)
            case feed.ApprovalClosed(approval_id):
                del self._approvals[approval_id]
            case feed.Waiting(reason):
                self._status, self._waiting_for = "waiting", reason
            case feed.Working():
                self._status, self._waiting_for = "working", ""
            case feed.Ended(state):
                self._status, self._waiting_for = state, ""

    def _write(self, message_id: str, text: str) -> Iterator[core.BaseEvent]:
        if message_id not in self._writing:
            self._unconfirmed.discard(message_id)
            had = self._messages.get(message_id)
            self._messages[message_id] = core.AssistantMessage(id=message_id, content="")
            # The client has it from an earlier request. Empty it, or these pieces would be added to
            # it.
            if had:
                yield self._snapshot()
            self._writing[message_id] = []
            yield core.TextMessageStartEvent(message_id=message_id, role="assistant")
        if text:
            self._writing[message_id].append(text)
            yield core.TextMessageContentEvent(message_id=message_id, delta=text)

    def _complete(self, message_id: str, text: str) -> Iterator[core.BaseEvent]:
        self._unconfirmed.discard(message_id)
        so_far = "".join(self._writing.get(message_id, ()))
        is_new = message_id not in self._messages
        if (is_new and text) or (message_id in self._writing and text.startswith(so_far)):
            yield from self._write(message_id, text.removeprefix(so_far))
        yield from self._end(message_id)
        if (had := self._messages.get(message_id)) and had.content != text:
            self._messages[message_id] = core.AssistantMessage(id=message_id, content=text)
            yield self._snapshot()

    def _end(self, *message_ids: str) -> Iterator[core.BaseEvent]:
        for message_id in message_ids:
            if message_id in self._writing:
                self._messages[message_id] = self._as_written(message_id)
                del self._writing[message_id]
                yield core.TextMessageEndEvent(message_id=message_id)

    def _drop(self, message_ids: set[str], *, is_reset: bool = False) -> Iterator[core.BaseEvent]:
        yield from self._end(*message_ids)
        for message_id in message_ids:
            del self._messages[message_id]
        yield self._snapshot(is_reset=is_reset)

    def _conclude(self) -> Iterator[core.BaseEvent]:
        """The viewer has caught up: say how the run stands, and finish if it is time."""
        if self._unconfirmed:
            yield from self._drop(self._unconfirmed)
            self._unconfirmed = set()
        state = {
            "status": self._status,
            "waitingFor": self._waiting_for or None,
            "approvals": list(self._approvals.values()),
        }
        if state != self._sent_state:
            theirs = self._request.state if self._request else None
            theirs = theirs if isinstance(theirs, dict) else {}
            self._sent_state = state
            yield core.StateSnapshotEvent(snapshot={**theirs, STATE_KEY: state})
        is_interrupted = self._request and self._approvals and self._status == "waiting"
        if self._status in ("working", "waiting") and not is_interrupted:
            return
        self.is_finished = True
        yield from self._end(*self._writing)
        if is_interrupted:
            interrupts = list(map(_interrupt, self._approvals.values()))
            outcome = core.RunFinishedInterruptOutcome(interrupts=interrupts)
            yield core.RunFinishedEvent(**self._ids, outcome=outcome)
        elif self._status == RunState.FAILED:
            yield core.RunErrorEvent(message="The run failed.", code=self._status)
        elif self._status == RunState.COMPLETED:
            yield core.RunFinishedEvent(**self._ids, outcome=core.RunFinishedSuccessOutcome())
        else:
            yield core.RunFinishedEvent(**self._ids, outcome=core.RunFinishedCancelledOutcome())

    def _snapshot(self, *, is_reset: bool = False) -> core.BaseEvent:
        """`is_reset` tells a page to drop the progress events too, which are not messages."""
        messages = self._messages | {one: self._as_written(one) for one in self._writing}
        return core.MessagesSnapshotEvent(
            messages=list(messages.values()), metadata={"reset": True} if is_reset else None
        )

    def _as_written(self, message_id: str) -> core.AssistantMessage:
        return core.AssistantMessage(id=message_id, content="".join(self._writing[message_id]))

    def _answers(self) -> set[str]:
        return {one for one in self._messages if one.startswith(self._id(""))}

    def _id(self, position: int | str) -> str:
        return f"{self._run_id}:{position}"


def _describe(opened: feed.ApprovalOpened) -> dict[str, Any]:
    """An approval for the client. The digest in its id binds an answer to this content."""
    approval = opened.approval
    shown = _plain({"content": opened.content, "preview": opened.preview})
    return {
        "id": f"{approval.pk}:{approval.digest}",
        "title": _plain(approval.title),
        **(shown if len(to_json(shown)) <= MAX_CONTENT_BYTES else dict.fromkeys(shown)),
        "digest": approval.digest,
        "needsNote": approval.careful,
        "url": reverse("durable:approval", args=[approval.pk]),
    }


def _interrupt(approval: dict[str, Any]) -> core.Interrupt:
    return core.Interrupt(
        id=approval["id"],
        reason="approval",
        message=approval["title"],
        response_schema=_VERDICT_SCHEMA,
        metadata=approval,
    )


def _plain(value: Any) -> Any:
    """The value as JSON can carry it. A number that JavaScript would round becomes text."""
    match value:
        case str():
            return value.encode(errors="backslashreplace").decode()  # Lone surrogates.
        case dict() if all(isinstance(key, str) for key in value):
            return {_plain(key): _plain(item) for key, item in value.items()}
        case dict():
            return _plain(list(value.items()))
        case list() | tuple() | set() | frozenset():
            return list(map(_plain, value))
        case int() if abs(value) > _MAX_EXACT_INTEGER:
            return str(value)
        case float() if value - value != 0:  # Infinite, or not a number.
            return str(value)
    return to_jsonable_python(value, bytes_mode="base64")


def _first(error: pydantic.ValidationError) -> str:
    first = error.errors(include_input=False)[0]
    place = ".".join(map(str, first["loc"]))[:100]
    return f"{place}: {first['msg']:.200}." if place else f"{first['msg']:.200}."
