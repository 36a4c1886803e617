"""What one viewer is told next, from a run's entries, its approvals and its state."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple
from uuid import UUID

from django.contrib.auth import get_user_model
from django.contrib.auth.models import AnonymousUser

from durable_agent import access, codec, db
from durable_agent.errors import Unreadable
from durable_agent.feed import events, poller
from durable_agent.feed.events import Cursor, Event
from durable_agent.feed.poller import Entry, Head, Status, Update
from durable_agent.models import Approval, Run
from durable_agent.rules.states import FeedKind
from durable_agent.runs import deciding

# How long to remember that a user may not decide an approval. Asking may replay a workflow.
_REFUSAL_SECONDS = 60.0
# How many are open at a time for one viewer. Each is in every cursor, and its content is in every
# state snapshot.
MAX_APPROVALS = 100


class Batch(NamedTuple):
    events: list[Event]
    #: Whether the viewer is known to have everything now, approvals and the run's state included.
    is_caught_up: bool = True


class Reader:
    """Makes a viewer's events. Its cursor moves only after a whole batch, so reads can repeat."""

    def __init__(self, run_id: UUID, after: str | None, get_user: Callable[[], Any]) -> None:
        self.run_id, self.cursor = run_id, Cursor.parse(after, run_id)
        self.head: Head | None = None  # As of the last batch.
        self._get_user = get_user
        self._refused_at: dict[int, float] = {}

    @property
    def has_ended(self) -> bool:
        return bool(self.head and self.head.status.ended)

    @property
    def needs_to_look_for_itself(self) -> bool:
        """Whether it must read often, since the poller misses votes and children's approvals."""
        return bool(self.cursor.approvals or (self.head and self.head.status.waits_for_children))

    def read(self) -> Batch:
        """Check the user's access, and read one page from the database."""
        user, pk = self._get_user(), self.run_id
        access.require_follower(user, pk)
        if (head := poller.heads([pk]).get(pk)) is None:
            raise access.not_found(Run, pk)
        if head.status.is_erased:
            head = head._replace(sequence=0)
        since = self.cursor.sequence
        told: list[tuple[int, Event]] = []
        if since > head.sequence:  # The feed was erased, or restored from a backup.
            since, told = 0, [(0, events.Reset())]
        page = poller.entries({pk: (since, head.sequence)}, poller.PAGE)[pk]
        told += [(one.sequence, _event_of(one)) for one in page]
        if len(page) == poller.PAGE:
            self.cursor, batch = _stamped(self.cursor, told)
            self.head = head
            return Batch(batch, is_caught_up=False)
        told += [(head.sequence, one) for one in self._approvals(user, head.status)]
        return Batch(self._reach(head, told))

    def take(self, update: Update) -> list[Event] | None:
        """The events in what the poller has read. None if only a `read` can tell."""
        head, since = update.head, self.cursor.sequence
        if not (head and self.head and update.since <= since <= head.sequence):
            return None
        is_about_approvals = head.status.may_have_approvals or self.cursor.approvals
        if head.status.is_erased or (head.status != self.head.status and is_about_approvals):
            return None
        new = [(one.sequence, _event_of(one)) for one in update.entries if one.sequence > since]
        return self._reach(head, new)

    def _reach(self, head: Head, told: Iterable[tuple[int, Event]]) -> list[Event]:
        """Move the cursor to the head. Returns these events, and any change of the run's state."""
        cursor, batch = _stamped(self.cursor, told)
        status = head.status
        changes: list[Event] = []
        if status.ended:
            # Pieces that nothing has taken back by now will never become an answer.
            changes = [*map(events.Retraction, sorted(cursor.writing)), events.Ended(status.ended)]
        elif status.waiting != cursor.waiting:
            changes = [events.Waiting(status.waiting) if status.waiting else events.Working()]
        cursor, last = _stamped(cursor, [(head.sequence, one) for one in changes])
        self.cursor, self.head = replace(cursor, sequence=head.sequence), head
        return batch + last

    def _approvals(self, user: Any, status: Status) -> Iterator[Event]:
        """What has closed and opened for this user since they were last told."""
        is_asked = user is not None and status.may_have_approvals
        awaiting = _awaiting(self.run_id, status, user) if is_asked else []
        shown = {one.pk for one in awaiting} & self.cursor.approvals
        for pk in sorted(self.cursor.approvals - shown):
            yield events.ApprovalClosed(pk)
        for one in awaiting:
            if len(shown) < MAX_APPROVALS and one.pk not in shown and self._may_decide(one, user):
                with suppress(Unreadable):  # Nobody approves what nobody can read.
                    one.refresh_from_db(fields=one.get_deferred_fields())
                    yield events.ApprovalOpened(one, one.content, one.preview)
                    shown.add(one.pk)

    def _may_decide(self, approval: Approval, user: Any) -> bool:
        now = time.monotonic()
        if now < self._refused_at.get(approval.pk, -_REFUSAL_SECONDS) + _REFUSAL_SECONDS:
            return False
        if not (may := deciding.may_decide(approval, user)):
            self._refused_at[approval.pk] = now
        return may


def as_now(user: Any) -> Callable[[], Any]:
    """A function that gives `user` at first, then a fresh row, since users cache permissions."""
    is_first = True

    def get_user() -> Any:
        nonlocal is_first
        if is_first or user is None:
            is_first = False
            return user
        return get_user_model()._default_manager.filter(pk=user.pk).first() or AnonymousUser()

    return get_user


def _awaiting(run_id: UUID, status: Status, user: Any) -> list[Approval]:
    """The open approvals of the run and its children on which this user has not voted."""
    family = [run_id]
    if status.waits_for_children:
        family = list(Run.objects.unfinished().family(family))
    rows = Approval.objects.decidable().not_decided_by(user)
    rows = rows.defer("content_json", "preview_json").order_by("id")
    return [one for ids in db.chunks(family) for one in rows.filter(run__in=ids)]


def _event_of(entry: Entry) -> Event:
    text = codec.opened(entry.text)
    match entry.kind:
        case FeedKind.EVENT:
            return events.Progress(text, codec.decode(codec.loads(entry.data_json or "null")))
        case FeedKind.TEXT:
            return events.Text(entry.position, text)
        case FeedKind.ANSWER:
            return events.Answer(entry.position, text)
    return events.Retraction(entry.position)


def _stamped(cursor: Cursor, told: Iterable[tuple[int, Event]]) -> tuple[Cursor, list[Event]]:
    """The cursor after these events, and each event with its own."""
    batch = []
    for sequence, event in told:
        cursor = replace(cursor.past(event), sequence=sequence)
        batch.append(replace(event, cursor=str(cursor)))
    return cursor, batch
