"""Telling people and receivers what `store.notices` has noted."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from django.db import connections
from django.db.models import Q, QuerySet
from django.dispatch import Signal

from durable_agent import db
from durable_agent.models import Approval, Decision, Notice, Operation, Run
from durable_agent.models.notices import Medium
from durable_agent.models.querysets import NEEDS_RESOLVING
from durable_agent.signals import needs_a_person, person_decided, run_ended
from durable_agent.sweeper import digests, outbox, reviewers

log = logging.getLogger(__name__)

MAX_CALLS = 3


def tell() -> None:
    """Deliver all that is due, on this thread. One notice may lead to another, as a click does."""
    done: set[str] = set()
    while medium := next((one for one in _due_media() if one not in done), None):
        done.add(medium)
        _deliver(medium)


class Teller:
    """Delivers each medium on its own thread, so that no receiver or server holds up a sweep."""

    def __init__(self) -> None:
        self.threads: dict[Medium, tuple[threading.Thread, float]] = {}

    def nudge(self) -> None:
        for medium in _due_media():
            self._start(medium)

    def _start(self, medium: Medium) -> None:
        """A thread that seems to hang is left behind. Two never take the same notice."""
        thread, since = self.threads.get(medium, (None, 0.0))
        if thread and thread.is_alive() and time.monotonic() - since < outbox.HOLD_SECONDS:
            return
        thread = threading.Thread(target=_in_a_thread, args=[medium], daemon=True)
        self.threads[medium] = thread, time.monotonic()
        thread.start()


def _due_media() -> list[Medium]:
    found = db.column(_media_of_due_notices)
    return [medium for medium in Medium if medium in found]


def _media_of_due_notices() -> QuerySet[Notice, str]:
    return outbox.due(*Medium).order_by().values_list("medium", flat=True).distinct()


def _in_a_thread(medium: Medium) -> None:
    try:
        _deliver(medium)
    finally:
        connections.close_all()


def _deliver(medium: Medium) -> None:
    try:
        COURIERS[medium](medium)
    except Exception as error:
        log.warning("Telling people failed, and will be repeated. %r", error)


def _send_needs_a_person(notice: Notice) -> None:
    approval = Approval.objects.get(pk=notice.approval_id) if notice.approval_id else None
    if pk := approval.operation_id if approval else notice.operation_id:
        which = Q(pk=pk)
    else:
        which = NEEDS_RESOLVING
    operation = Operation.objects.filter(which, run_id=notice.run_id).first()
    about = {"approval": approval, "operation": operation, "url": digests.link(notice)}
    _send(needs_a_person, notice, reason=notice.reason, **about)


def _send_person_decided(notice: Notice) -> None:
    decision = Decision.objects.select_related("operation").get(pk=notice.target)
    about = {"decision": decision, "approval": decision.approval, "operation": decision.operation}
    outbox.as_tenant_of(notice.run, partial(_send, person_decided, notice, **about))


def _send_run_ended(notice: Notice) -> None:
    outbox.as_tenant_of(notice.run, partial(_send, run_ended, notice, state=notice.target))


def _send(signal: Signal, notice: Notice, **arguments: Any) -> None:
    """Django logs what a receiver raises. One that kills the sweeper must not do so for ever."""
    if notice.calls >= MAX_CALLS:
        log.error("A receiver never returned for the %s.", notice)
        return
    Notice.objects.filter(pk=notice.pk).update(calls=notice.calls + 1)
    signal.send_robust(Run, run=notice.run, **arguments)


#: For each medium, the function that delivers what is due. `durable_agent.slack` adds its own.
COURIERS: dict[Medium, Callable[[Medium], None]] = {
    Medium.NEEDS_A_PERSON: partial(
        outbox.one_by_one, deliver=_send_needs_a_person, only_while_waiting=True
    ),
    Medium.PERSON_DECIDED: partial(outbox.one_by_one, deliver=_send_person_decided),
    Medium.RUN_ENDED: partial(outbox.one_by_one, deliver=_send_run_ended),
    Medium.ALERT: partial(outbox.gathered, compose=digests.compose),
    Medium.FIND_REVIEWERS: reviewers.find,
    Medium.REVIEWER: partial(outbox.gathered, compose=reviewers.compose),
}
