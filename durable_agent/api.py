"""The public functions. The admin and the commands call nothing else to change anything.

A function that is given a `user` acts as that person: it needs their permission, treats a run that
`VISIBLE` hides from them as one that does not exist, and logs their name.

Each imports what it needs when it is called, because these names must be importable before Django
has loaded its models.
"""

from __future__ import annotations

from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast
from uuid import UUID

from celery.canvas import Signature, group
from django.db.models import Model

from durable_agent import feed
from durable_agent.celery import canvas, event_loops
from durable_agent.errors import InvalidValue, Unsupported
from durable_agent.rules import permissions
from durable_agent.rules.budgets import Budget, limits_of
from durable_agent.rules.gate import EVERY_CHANNEL
from durable_agent.rules.identifiers import About, Description
from durable_agent.rules.policies import Duration, Found, Review
from durable_agent.steps import context
from durable_agent.steps.context import Current

if TYPE_CHECKING:
    from durable_agent.models import Approval, Operation, Run
    from durable_agent.retention.customers import Erasure

T = TypeVar("T")

_UNCHANGED: Any = object()


def start(
    signature: Signature,
    *,
    key: str | None = None,
    by: Any = None,
    labels: Mapping[str, Any] | None = None,
    budget: Budget | None = None,
    deadline: Duration | None = None,
    title: str | None = None,
    about: About | None = None,
) -> Run:
    """Like `.delay()`, but returns the run. It is stored in the caller's transaction.

    Within a tenant, the same key and input give the same run. The same key with other input raises
    `Conflict`, as does the key of a run that `by` neither started nor may see.
    A run that has not ended `deadline` after its start is cancelled.

    `title` names the run in lists. `about` is whom or what it concerns, such as an address or a
    ticket number, or a list of those. The search finds both, and `Run.objects.about()` the latter.
    """
    from durable_agent.runs import starting

    plan = canvas.from_signature(signature)
    return starting.start(
        plan,
        key=key,
        by=by,
        labels=labels,
        budget=budget,
        deadline=deadline,
        title=title,
        about=about,
    )


def current() -> Current:
    """The step that this code runs in."""
    if (step := context.active()) is None:
        raise Unsupported(
            "current() was called outside a run. Call it in the body or an option of a durable "
            "task, and start that task with .delay()."
        )
    return step


def describe(*, title: str | None = None, about: About | None = None) -> None:
    """In a step's body: replace its run's title, and add to whom or what the run concerns.

    It is for a run that `.delay()` started, or that only learns its customer on the way.
    """
    from durable_agent.runs import describing

    describing.describe(Description.of(title, about))


def emit(name: str, data: Any = None) -> None:
    """Add an event to the run's feed. Async code does not await it.

    From a workflow it is added once, however often that is replayed. From a step's body it is
    added on each attempt.
    """
    from durable_agent.runs import emitting

    emitting.emit(name, data)


def live() -> AbstractContextManager[None]:
    """In `with live():`, model calls stream their text to the run's feed. No other text does."""
    from durable_agent.steps import live

    return live.block()


def follow(run: Run, after: str | None = None, *, user: Any = None) -> Iterator[feed.Event]:
    """The events of the run's feed, as they come, until it ends. `after` is an event's `cursor`.

    A `user` must have started the run, or be allowed to see it and its payloads. They also get the
    approvals that they may decide.
    """
    from durable_agent.feed import following

    return following.follow(run, after, user)


def approve(
    approval: Approval,
    *,
    user: Any,
    digest: str,
    edits: Mapping[str, Any] | None = None,
    note: str = "",
) -> Approval:
    """Approve the content whose `digest` the user saw. Repeating a decision changes nothing.

    `edits` maps field paths to new values. They make a new approval, which is returned.
    """
    from durable_agent.runs import deciding

    return deciding.approve(approval, user, digest, edits, note)


def reject(approval: Approval, *, user: Any, note: str = "") -> Approval:
    """The send raises `Rejected` with this note, which only `who="starter"` may leave out."""
    from durable_agent.runs import deciding

    return deciding.reject(approval, user, note)


def may_decide(approval: Approval, user: Any) -> bool:
    """Whether `approve` and `reject` accept this user. It does not say if the approval is open."""
    from durable_agent.runs import deciding

    return deciding.may_decide(approval, user)


def resolve(
    operation: Operation,
    *,
    attempt: int,
    user: Any,
    note: str,
    happened: str | None = None,
    result: Any = None,
    resend: bool = False,
    abandon: bool = False,
) -> None:
    """Settle an unknown outcome or a dispute, quoting the `attempt` that the user checked.

    `happened` is the provider's id for the effect, and `result` what the call would have returned.
    """
    from durable_agent import access
    from durable_agent.runs import resolving

    access.require(user, permissions.RESOLVE, operation)
    chosen = [happened is not None, bool(resend), bool(abandon)]
    if sum(chosen) != 1 or (result is not None and happened is None):
        raise InvalidValue(
            f"Resolve {operation} in exactly one way: as happened (with a result, if there is "
            "one), by a resend, or by abandoning it."
        )
    if happened is not None:
        resolving.happened(operation, attempt, user, note, happened, result)
    elif resend:
        resolving.resend(operation, attempt, user, note)
    else:
        resolving.abandon(operation, attempt, user, note)


def observe(idempotency_key: str | UUID, found: Found) -> Operation | None:
    """Record an effect that the provider told you of, as by a webhook. It can settle an unknown.

    Repeating it changes nothing. None if no operation has that key.
    """
    from durable_agent.sends import lookups

    return lookups.observe(idempotency_key, found)


def compensate(operation: Operation, *, effect: str, user: Any, note: str) -> Run:
    """Start the task's `compensate=` for one of its effects. It passes the gate like any send."""
    from durable_agent import access
    from durable_agent.runs import resolving

    access.require(user, permissions.COMPENSATE, operation)
    return resolving.compensate(operation, effect, user, note)


def adopt(run: Run, *, restored: bool = False, user: Any = None) -> Run:
    """Take over a run that started under a key which this site does not trust.

    With `restored`, for a database restored from backup, its next call starts as unknown, and so
    do those of the runs that it starts.
    """
    from durable_agent import access
    from durable_agent.runs import steering

    by = access.require(user, permissions.ADOPT, run)
    return steering.adopt(run.pk, by, restored=restored)


def resume(run: Run, *, user: Any = None) -> Run:
    """Go on with a failed or blocked run at the step that stopped it, or end a wait for a timer."""
    from durable_agent import access
    from durable_agent.runs import steering

    return steering.resume(run.pk, access.require(user, permissions.RESUME, run))


def revise(
    run: Run,
    input: Any = _UNCHANGED,
    redo: Sequence[str] = (),
    *,
    keep: Sequence[str] = (),
    resend: Sequence[str] = (),
    user: Any = None,
    note: str = "",
) -> Run:
    """Go through the run again. Steps whose input is unchanged are reused, unless in `redo`.

    A send that is done blocks the run if its input changes. Then name it in `keep`, to keep its
    result, or in `resend`, for a new operation. `resend` needs a user and a note.
    `keep=["all-paid"]` keeps the result of every paid call, so that none is paid for again.
    """
    from durable_agent import access
    from durable_agent.runs import revising

    access.require(user, permissions.REVISE, run)
    names = {"redo": redo, "keep": keep, "resend": resend}
    return revising.revise(run, [] if input is _UNCHANGED else [input], names, user, note)


def set_budget(run: Run, budget: Budget, *, user: Any = None) -> None:
    """Change the limits that `budget` names, for every run that shares this one's budget.

    Those that it had blocked go on by themselves.
    """
    from durable_agent import access
    from durable_agent.sends import spending

    by = access.require(user, permissions.BUDGET, run)
    access.require_own_budget(user, run)
    spending.set_limits(run.pk, limits_of(budget), by)


def notify(
    run_or_key: Run | UUID | str,
    name: str,
    data: Any = None,
    *,
    user: Any = None,
    key: str | None = None,
    emit: bool = False,
) -> bool:
    """Deliver an event to `wait_for`, in the caller's transaction. False if the run has ended.

    Repeating a call that has a `key` delivers nothing more. With `emit`, the run's feed gets the
    event too.
    """
    from durable_agent.runs import events

    return cast(bool, events.notify(run_or_key, name, data, user, key, emit))


def cancel(run: Run, *, user: Any = None) -> Run:
    """End the run and its children. A call in flight may still land, and is then recorded."""
    from durable_agent import access
    from durable_agent.runs import steering

    by = access.require(user, permissions.CANCEL, run)
    return steering.cancel(run.pk, by)


def erase(run: Run, *, user: Any = None) -> None:
    """Remove for good the payloads of a run that has ended. Its receipts still verify.

    Other runs about the same customer stay as they are: see `erase_about`.
    """
    from durable_agent import access
    from durable_agent.retention import removal

    access.require(user, permissions.ERASE, run)
    removal.erase(run.pk, user, {})


def erase_about(
    about: About,
    *,
    user: Any = None,
    labels: Mapping[str, Any] | None = None,
    dry_run: bool = False,
) -> Erasure:
    """Erase every run about a customer, and have the site clear its own rows, by `erasing`.

    `about` is one identifier, or all of the customer's. `labels` limits it to the runs that have
    those, such as a tenant's. A run that cannot be erased yet stays, so repeat the call until its
    result `is_complete`. If a receiver, the result backend or the storage fails, it raises
    `DurableError`, and can be repeated too.
    """
    from durable_agent.retention import customers

    return customers.erase(customers.Request.of(about, user, labels), dry_run=dry_run)


def pause(channel: str | None = None, *, user: Any = None) -> str | None:
    """Stop the paid calls and sends of one channel, or of all. None starts once this commits.

    A name that nothing uses is paused too. It returns and logs a warning with the nearest name.
    """
    from durable_agent import access
    from durable_agent.sends import channels

    by = access.require(user, permissions.PAUSE)
    return channels.pause(EVERY_CHANNEL if channel is None else channel, by)


def unpause(channel: str | None = None, *, user: Any = None) -> str | None:
    """Lift one channel's pause or, with no name, every pause.

    It returns and logs a warning if what was probably meant stays paused.
    """
    from durable_agent import access
    from durable_agent.sends import channels

    by = access.require(user, permissions.PAUSE)
    return channels.unpause(EVERY_CHANNEL if channel is None else channel, by)


# The same functions for async code. As Django's own, they work on the thread that has the caller's
# connection, and so in its transaction and its tenant's schema.


async def astart(
    signature: Signature,
    *,
    key: str | None = None,
    by: Any = None,
    labels: Mapping[str, Any] | None = None,
    budget: Budget | None = None,
    deadline: Duration | None = None,
    title: str | None = None,
    about: About | None = None,
) -> Run:
    """`start`, for async code."""
    return await _as_a_step_or_on_a_thread(
        partial(
            start,
            signature,
            key=key,
            by=by,
            labels=labels,
            budget=budget,
            deadline=deadline,
            title=title,
            about=about,
        )
    )


async def anotify(
    run_or_key: Run | UUID | str,
    name: str,
    data: Any = None,
    *,
    user: Any = None,
    key: str | None = None,
    emit: bool = False,
) -> bool:
    """`notify`, for async code."""
    return await _as_a_step_or_on_a_thread(
        partial(notify, run_or_key, name, data, user=user, key=key, emit=emit)
    )


async def aapprove(
    approval: Approval,
    *,
    user: Any,
    digest: str,
    edits: Mapping[str, Any] | None = None,
    note: str = "",
) -> Approval:
    """`approve`, for async code."""
    return await _on_a_thread(
        partial(approve, approval, user=user, digest=digest, edits=edits, note=note)
    )


async def areject(approval: Approval, *, user: Any, note: str = "") -> Approval:
    """`reject`, for async code."""
    return await _on_a_thread(partial(reject, approval, user=user, note=note))


async def amay_decide(approval: Approval, user: Any) -> bool:
    """`may_decide`, for async code."""
    return await _on_a_thread(partial(may_decide, approval, user))


async def acancel(run: Run, *, user: Any = None) -> Run:
    """`cancel`, for async code."""
    return await _on_a_thread(partial(cancel, run, user=user))


def afollow(run: Run, after: str | None = None, *, user: Any = None) -> AsyncIterator[feed.Event]:
    """`follow`, for `async for`."""
    from durable_agent.feed import following

    return following.afollow(run, after, user)


async def _as_a_step_or_on_a_thread(action: Callable[[], T]) -> T:
    """In an async workflow the action is a step, and gives something to await."""
    if context.flow():
        return await cast(Awaitable[T], action())
    return await _on_a_thread(action)


async def _on_a_thread(action: Callable[[], T]) -> T:
    """A row that it gives is loaded whole, since async code cannot load a field by reading it."""

    def act() -> T:
        result = action()
        if isinstance(result, Model) and (deferred := result.get_deferred_fields()):
            result.refresh_from_db(fields=deferred)
        return result

    return await event_loops.on_a_thread(act)


# What a workflow calls besides its steps. In an `async def` workflow, await each of these.


def approval(content: T, *, title: str, review: Review = Review()) -> T:  # noqa: B008
    """Wait for a person. Returns the content as it was approved, or raises `Rejected`."""
    from durable_agent.runs import workflow_calls

    return cast(T, workflow_calls.approval(content, title, review))


def aapproval(content: T, *, title: str, review: Review = Review()) -> Coroutine[Any, Any, T]:  # noqa: B008
    """`approval`, with the type that it has in an async workflow."""
    if not event_loops.is_running():
        raise Unsupported("aapproval() was called outside async code. Call approval() instead.")
    return cast(Coroutine[Any, Any, T], approval(content, title=title, review=review))


def sleep(seconds: Duration) -> Any:
    """Wait in the database, holding no worker."""
    from durable_agent.runs import workflow_calls

    return workflow_calls.sleep(seconds)


def wait_for(name: str, timeout: Duration | None = None) -> Any:
    """The data of the next event of this name, which may have come already; or `TimeoutError`."""
    from durable_agent.runs import workflow_calls

    return workflow_calls.wait_for(name, timeout)


def parallel(signatures: Iterable[Signature]) -> Any:
    """Run each as a child run. Returns the results in order; raises only once all have ended."""
    from durable_agent.runs import workflow_calls

    members = signatures.tasks if isinstance(signatures, group) else signatures
    return workflow_calls.parallel([canvas.from_signature(one) for one in members])
