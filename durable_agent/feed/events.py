"""What a follower of a run is told, and the cursor that says how much it has been told."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any
from uuid import UUID

from durable_agent.errors import InvalidValue

if TYPE_CHECKING:
    from durable_agent.models import Approval


@dataclass(frozen=True)
class Event:
    """The base class of what `follow` and `afollow` yield.

    Attributes:
        cursor: Give it to `follow` as `after`, to get only what comes after this event.
    """

    cursor: str = field(default="", kw_only=True, compare=False, repr=False)


@dataclass(frozen=True)
class Progress(Event):
    """The run called `emit` with this `name` and `data`. Models come back as dicts."""

    name: str
    data: Any = None


@dataclass(frozen=True)
class Text(Event):
    """A piece of `text` to add to the answer that the model call at this `position` is writing."""

    position: int
    text: str


@dataclass(frozen=True)
class Answer(Event):
    """The whole `text` of the answer at this `position`. It replaces the pieces.

    A follower who comes later gets only this.
    """

    position: int
    text: str


@dataclass(frozen=True)
class Retraction(Event):
    """Drop the text at this `position`. New pieces may follow.

    Its attempt failed, the run ended, or a revision replaced its model call.
    """

    position: int


@dataclass(frozen=True)
class Reset(Event):
    """Drop all text and progress so far, since the run was erased or restored from a backup."""


@dataclass(frozen=True)
class ApprovalOpened(Event):
    """The `user` given to `follow` may decide this `approval`, of the run or of a child.

    Its `content` and `preview` are loaded, so async code can read them. At most 100 are open at a
    time, and the others follow as those close.
    """

    approval: Approval
    content: dict[str, Any]
    preview: Any


@dataclass(frozen=True)
class ApprovalClosed(Event):
    """The approval is decided, void or expired, or it has this user's vote.

    One that a revision holds is closed too, and may open again.
    """

    approval_id: int


@dataclass(frozen=True)
class Waiting(Event):
    """The run waits. The `reason` is `"approval"`, `"event"`, `"timer"` or `"other"`."""

    reason: str


@dataclass(frozen=True)
class Working(Event):
    """The run no longer waits."""


@dataclass(frozen=True)
class Ended(Event):
    """The last event. The `state` is `"completed"`, `"failed"`, `"rejected"` or `"cancelled"`.

    If a failed run is resumed, follow it again from this event's cursor.
    """

    state: str


_NUMBERS = r"((?:[0-9]{1,18}(?:-[0-9]{1,18}){0,9999})?)"
_CURSOR = re.compile(rf"([0-9a-f]{{8}})\.([0-9]{{1,18}})\.{_NUMBERS}\.{_NUMBERS}\.([a-z]{{0,8}})")


@dataclass(frozen=True)
class Cursor:
    """All that a follower has been told so far.

    The feed stores neither approvals nor waiting, so a sequence number alone would not be enough.
    """

    run_tag: str
    sequence: int = 0
    #: The positions of the answers that have pieces, and are neither whole nor retracted.
    writing: frozenset[int] = frozenset()
    approvals: frozenset[int] = frozenset()
    waiting: str = ""

    @classmethod
    def parse(cls, text: str | None, run_id: UUID) -> Cursor:
        tag = run_id.hex[-8:]
        if text is None:
            return cls(tag)
        found = _CURSOR.fullmatch(text) if isinstance(text, str) else None
        if not found or found[1] != tag:
            raise InvalidValue(
                f"after={text!r:.60} is not a cursor of the run {run_id}. Give the `cursor` of one "
                "of its events, or None to follow it from the beginning."
            )
        return cls(tag, int(found[2]), _split(found[3]), _split(found[4]), found[5])

    def __str__(self) -> str:
        writing, approvals = _join(self.writing), _join(self.approvals)
        return f"{self.run_tag}.{self.sequence}.{writing}.{approvals}.{self.waiting}"

    def past(self, event: Event) -> Cursor:
        match event:
            case Text(position):
                return replace(self, writing=self.writing | {position})
            case Answer(position) | Retraction(position):
                return replace(self, writing=self.writing - {position})
            case Reset():
                return replace(self, writing=frozenset())
            case ApprovalOpened(approval):
                return replace(self, approvals=self.approvals | {approval.pk})
            case ApprovalClosed(approval_id):
                return replace(self, approvals=self.approvals - {approval_id})
            case Waiting(reason):
                return replace(self, waiting=reason)
            case Working() | Ended():
                return replace(self, waiting="")
        return self


def _split(numbers: str) -> frozenset[int]:
    return frozenset(int(one) for one in numbers.split("-") if one)


def _join(numbers: frozenset[int]) -> str:
    return "-".join(map(str, sorted(numbers)))
