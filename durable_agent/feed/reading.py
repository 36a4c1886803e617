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
from durable_agent.feed.poller import Entry, Head, Update
from durable_agent.models import Approval, Run
from durable_agent.rules.states import FeedKind, Reason
from durable_agent.runs import deciding

# How long it stands that a user may not decide an approval. Asking may take a workflow's replay.
_REFUSAL_SECONDS = 60.0


class Batch(NamedTuple):
    events: list[Event]
    #: Whether these are all that there are for now. If not, the next batch comes at once.
    is_last: bool = True


class Reader:
    """It moves its cursor only once a batch is complete, so a read that fails can be repeated."""

    def __init__(self, run_id: UUID, after: str | None, get_user: Callable[[], Any]) -> None:
        self.run_id, self.cursor = run_id, Cursor.parse(after, run_id)
        self.head: Head | None = None  # As of the last batch.
        self._get_user = get_user
        self._refused_at: dict[int, float] = {}

    def read(self) -> Batch:
        """Check the user's access, and read one page from the database."""
        user = self._get_user()
        run = access.require_follower(user, self.run_id)
        if (head := poller.heads([run.pk]).get(run.pk)) is None:
            raise access.not_found(Run, run.pk)
        since, told = self.cursor.sequence, []
        # A feed that is behind the cursor was restored from a backup.
        if since and (head.status.is_erased or since > head.sequence):
            since, told = 0, [(0, events.Reset())]
        span = (since, 0 if head.status.is_erased else head.sequence)
        page = poller.entries({run.pk: span}, poller.PAGE)[run.pk]
        told += [(one.sequence, _event_of(one)) for one in page]
        cursor, batch = _stamped(self.cursor, told)
        if is_last := len(page) < poller.PAGE:
            changes = self._changes(run, user, head, cursor)
            cursor, more = _stamped(cursor, ((span[1], one) for one in changes))
            cursor, batch = replace(cursor, sequence=span[1]), batch + more
        self.cursor, self.head = cursor, head
        return Batch(batch, is_last)

    def take(self, update: Update) -> list[Event] | None:
        """The events in what the poller has read. None if only a `read` can tell."""
        head, since = update.head, self.cursor.sequence
        if not (head and self.head) or head.status != self.head.status or update.since > since:
            return None
        new = ((one.sequence, _event_of(one)) for one in update.entries if one.sequence > since)
        cursor, batch = _stamped(self.cursor, new)
        self.cursor = replace(cursor, sequence=max(since, head.sequence))
        return batch

    def _changes(self, run: Run, user: Any, head: Head, told: Cursor) -> Iterator[Event]:
        """What the feed does not store, as far as it differs from what the viewer was told."""
        status = head.status
        awaiting = [] if status.ended or user is None else _awaiting(run, user)
        for pk in sorted(told.approvals - {one.pk for one in awaiting}):
            yield events.ApprovalClosed(pk)
        for one in awaiting:
            if one.pk not in told.approvals and self._may_decide(one, user):
                with suppress(Unreadable):  # Nobody approves what nobody can read.
                    one.refresh_from_db(fields=one.get_deferred_fields())
                    yield events.ApprovalOpened(one, one.content, one.preview)
        if status.ended:
            # A run that is cancelled in mid-answer leaves pieces that nothing else takes back.
            yield from map(events.Retraction, sorted(told.writing))
            yield events.Ended(status.ended)
        elif status.waiting != told.waiting:
            yield events.Waiting(status.waiting) if status.waiting else events.Working()

    def _may_decide(self, approval: Approval, user: Any) -> bool:
        now = time.monotonic()
        if now < self._refused_at.get(approval.pk, -_REFUSAL_SECONDS) + _REFUSAL_SECONDS:
            return False
        if not (may := deciding.may_decide(approval, user)):
            self._refused_at[approval.pk] = now
        return may


def as_now(user: Any) -> Callable[[], Any]:
    """Gives `user` the first time, and then their row anew, since a user caches its permissions."""
    is_first = True

    def get_user() -> Any:
        nonlocal is_first
        if is_first or user is None:
            is_first = False
            return user
        return get_user_model()._default_manager.filter(pk=user.pk).first() or AnonymousUser()

    return get_user


def _awaiting(run: Run, user: Any) -> list[Approval]:
    """The open approvals of the run and its children on which this user has not voted."""
    has_children = run.waits_for(Reason.CHILDREN)
    family = list(Run.objects.unfinished().family([run.pk])) if has_children else [run.pk]
    rows = Approval.objects.decidable().exclude(decisions__user_id=str(user.pk))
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
        case FeedKind.RETRACT:
            return events.Retraction(entry.position)
    return events.Reset()


def _stamped(cursor: Cursor, told: Iterable[tuple[int, Event]]) -> tuple[Cursor, list[Event]]:
    """The cursor after these events, and each event with its own."""
    batch = []
    for sequence, event in told:
        cursor = replace(cursor.past(event), sequence=sequence)
        batch.append(replace(event, cursor=str(cursor)))
    return cursor, batch
