"""Noting that something waits for a person. `sweeper.notices` tells them.

A notice commits together with its wait, so no crash loses it. One that was told stays, and its key
keeps a run that blocks again at each re-check from being news each time.
"""

from typing import Any

from durable_agent import conf
from durable_agent.evidence.hashes import sha256
from durable_agent.models import Approval, Notice, Operation
from durable_agent.rules.states import OperationState, Reason, RunState
from durable_agent.signals import needs_a_person
from durable_agent.store.changes import Verb
from durable_agent.store.loaded import LoadedRun


def note_parked(run: LoadedRun) -> None:
    row = run.row
    if row.state == RunState.BLOCKED:
        # It is the same wait until its cause changes, or a person or evidence moves the run.
        # News for another branch moves it too, and is no new wait.
        moves = 0 if row.other_reasons else row.change_count
        _note(run, row.reason, [row.detail, moves, row.revision])
    if row.waits_for(Reason.APPROVAL) and _media():
        pending = Approval.objects.pending().filter(run=run.id)
        for pk in run.read(lambda: list(pending.values_list("pk", flat=True))):
            _note(run, Reason.APPROVAL, [pk], approval_id=pk)


def note_operation(run: LoadedRun, operation: Operation) -> None:
    """While its run goes on, an operation that needs a person blocks that run instead."""
    if run.row.has_ended and (operation.dispute or operation.state == OperationState.UNKNOWN):
        wait = [operation.id, operation.attempt_count, operation.accepted_effects]
        _note(run, operation.dispute or Reason.UNKNOWN_OUTCOME, wait, operation_id=operation.id)


def _note(run: LoadedRun, reason: str, wait: list[Any], **about: Any) -> None:
    for medium in _media():
        key = sha256(":".join(map(str, [medium, run.id, reason, *wait])))
        notice = Notice.unsaved(
            key=key, medium=medium, run_id=run.id, reason=reason, due_at=run.now, **about
        )
        run.add(notice, Verb.INSERT_IF_MISSING)


def _media() -> list[str]:
    """With nobody to tell, nothing is written."""
    wanted = {Notice.SIGNAL: needs_a_person.has_listeners(), Notice.MAIL: conf.ALERT_EMAILS.raw()}
    return [medium for medium in wanted if wanted[medium]]
