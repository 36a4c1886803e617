"""Telling people that something waits for them: a signal for each wait, and an e-mail for many."""

import logging
import threading
import time
from collections.abc import Callable

from django.db import connections
from django.db.models import Q

from durable_agent.models import Approval, Notice, Operation, Run
from durable_agent.models.querysets import NEEDS_RESOLVING
from durable_agent.signals import needs_a_person
from durable_agent.sweeper import digests, outbox

log = logging.getLogger(__name__)

MAX_TRIES = 3
_BATCH = 100


def tell() -> None:
    """All that is due, in this thread."""
    _guarded(_send_signals)
    _guarded(digests.send)


class Teller:
    """The same for a sweeper, which must wait neither for a receiver nor for a mail server."""

    def __init__(self) -> None:
        self.threads: dict[Callable[[], None], tuple[threading.Thread, float]] = {}

    def nudge(self) -> None:
        if outbox.due(Notice.SIGNAL).exists():
            self._start(_send_signals)
        if outbox.is_digest_due():
            self._start(digests.send)

    def _start(self, job: Callable[[], None]) -> None:
        """A thread that seems to hang is left behind. Two never take the same notice."""
        thread, since = self.threads.get(job, (None, 0.0))
        if thread and thread.is_alive() and time.monotonic() - since < outbox.HOLD_SECONDS:
            return
        thread = threading.Thread(target=_in_a_thread, args=[job], daemon=True)
        self.threads[job] = thread, time.monotonic()
        thread.start()


def _in_a_thread(job: Callable[[], None]) -> None:
    try:
        _guarded(job)
    finally:
        connections.close_all()


def _guarded(job: Callable[[], None]) -> None:
    try:
        job()
    except Exception as error:
        log.warning("Telling people failed, and will be repeated. %r", error)


def _send_signals() -> None:
    while batch := list(outbox.due(Notice.SIGNAL)[:_BATCH]):
        for notice in batch:
            if not outbox.take(notice):
                continue
            if outbox.drop_if_over(notice):
                continue
            if notice.tries < MAX_TRIES:
                _send_signal(notice)
            else:
                log.error("A receiver of needs_a_person never returned for %s.", notice.run_id)
            outbox.mark_told([notice.pk])


def _send_signal(notice: Notice) -> None:
    """Django logs what a receiver raises."""
    approval = Approval.objects.get(pk=notice.approval_id) if notice.approval_id else None
    if pk := approval.operation_id if approval else notice.operation_id:
        which = Q(pk=pk)
    else:
        which = NEEDS_RESOLVING
    needs_a_person.send_robust(
        Run,
        run=notice.run,
        reason=notice.reason,
        approval=approval,
        operation=Operation.objects.filter(which, run_id=notice.run_id).first(),
        url=digests.link(notice),
    )
