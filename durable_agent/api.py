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
    """Start a run of a task, a workflow or any canvas, and return its `Run`.

    ```python
    run = start(gather.s(42) | draft.s(), key="ticket:42", by=request.user)
    ```

    The run is stored in your transaction, so a rollback leaves nothing. A broker that is down fails
    no start, and delays one by less than two seconds. A run that a step starts inherits the labels,
    the starter and `about`, and a retry of that step does not start it twice.

    Args:
        signature: What to run, such as `task.s(42)` or a chain.
        key: Makes the start safe to repeat. Within a tenant, the same key and input give the same
            run. The same key with other input raises `Conflict`, as does the key of a run that `by`
            neither started nor may see.
        by: The user who starts the run. They may follow its feed, and a `Review` can ask or exclude
            them.
        labels: Names and values to filter by, such as `{"tenant": "acme"}`. They are neither
            encrypted nor erased.
        budget: What the run and its children may spend.
        deadline: The run is cancelled if it has not ended this long after its start.
        title: The run's name in lists, of up to 1,000 characters. It is a payload, so it is
            encrypted and erased with the input. Starting a key again replaces it.
        about: Whom or what the run concerns, such as an address or a ticket number, or a list of up
            to 100 of those. Each is text of up to 1,000 characters, a whole number or a UUID. The
            search, `Run.objects.about()` and `erase_about` find the run by them. Starting a key
            again adds to them.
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
    """Return what is known of the step that this code runs in.

    Call it in a task's body, in a workflow or in an option's function. Anywhere else it raises
    `Unsupported`.
    """
    if (step := context.active()) is None:
        raise Unsupported(
            "current() was called outside a run. Call it in the body or an option of a durable "
            "task, and start that task with .delay()."
        )
    return step


def describe(*, title: str | None = None, about: About | None = None) -> None:
    """In a step's body, replace the run's title, or add to whom or what the run concerns.

    Use it for a run that `.delay()` started, or that only learns its customer on the way. The
    arguments are those of `start`.
    """
    from durable_agent.runs import describing

    describing.describe(Description.of(title, about))


def emit(name: str, data: Any = None) -> None:
    """Add an event to the run's feed, with up to 64 KB of data. Async code does not await it.

    From a workflow the event is added once, however often that is replayed, and again only if a
    revision gives it other data. From a step's body it is added on each attempt. Inside a
    transaction it commits with that, and locks the run until then. In an option's function or
    outside a run, it raises `Unsupported`.
    """
    from durable_agent.runs import emitting

    emitting.emit(name, data)


def live() -> AbstractContextManager[None]:
    """Stream the text of model calls to the run's feed, inside `with live():`.

    No other model text ever reaches the feed. Use it in a workflow or, for a chain, in the body of
    a `ModelTask`. There the feed gets only what was streamed, so it gets nothing from a stub or
    from a server that cannot stream.
    """
    from durable_agent.steps import live

    return live.block()


def follow(run: Run, after: str | None = None, *, user: Any = None) -> Iterator[feed.Event]:
    """Yield the events of the run's feed as they come, until the run ends.

    It outlasts a database outage that begins after its first read. An erased or pruned run has only
    its end. Inside a transaction it raises `Unsupported` where it would have to wait.

    Args:
        run: The run to follow.
        after: The `cursor` of the last event that you have. Another run's raises `InvalidValue`.
        user: They must have started the run, or be allowed to see it and its payloads, or else
            `Conflict` is raised. They also get the approvals that they may decide. With no user,
            nobody's access is checked.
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
    """Vote for an approval, and return it. Repeating a decision changes nothing.

    ```python
    approval = run.approvals.pending().get()
    approve(approval, user=request.user, digest=digest_that_they_saw)
    ```

    Args:
        approval: The approval that the user was shown.
        user: Who approves. The task's `Review` says who may.
        digest: The `approval.digest` of the content that they saw.
        edits: New values by field path, such as `{"reply.body": "..."}`, for fields that the
            `Review` makes editable. An edit voids the approval and returns a new one, in which the
            editor's is the only vote. It has no vote if the preview had changed meanwhile. A field
            that was unset stays unset unless the edit changes its value.
        note: What they checked, in up to 10,000 characters. A careful review needs one.

    Raises:
        PermissionDenied: The user may not decide this approval.
        InvalidValue: An edit is not allowed or does not fit the task's types, or a note is missing.
        Conflict: The approval is closed, held or not the one that they saw, or `VISIBLE` hides its
            run from them.
    """
    from durable_agent.runs import deciding

    return deciding.approve(approval, user, digest, edits, note)


def reject(approval: Approval, *, user: Any, note: str = "") -> Approval:
    """Turn an approval down, and return it. One rejection is enough, whatever the quorum.

    The send raises `Rejected` with the note, which only a review with `who="starter"` may leave
    out. This function raises what `approve` does.
    """
    from durable_agent.runs import deciding

    return deciding.reject(approval, user, note)


def may_decide(approval: Approval, user: Any) -> bool:
    """Return whether `approve` and `reject` accept this user. Ask before you show them content.

    It never raises, and does not say whether the approval is still open. For a workflow's
    `approval()` whose `who` is a function, each call replays the workflow up to that line.
    """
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
    """Settle an unknown outcome or a dispute, once you have checked with the provider.

    ```python
    resolve(operation, attempt=1, user=user, note="In Stripe's dashboard.", happened="re_3Nq8")
    ```

    Give exactly one of `happened`, `resend` and `abandon`.

    Args:
        operation: One of `Operation.objects.needing_resolution()`.
        attempt: The number of the attempt that you checked. It is refused if there is a later one.
        user: Who settles it. They need `durable_agent.resolve_operation`.
        note: What you found, and where.
        happened: The provider's id for the effect. The operation is done, and its run goes on.
        result: With `happened`, what the call would have returned, if the next step needs that.
        resend: The call had no effect, so try it again. This is refused until `settle` has passed
            since the attempt's deadline, unless the task has `repeat_unknown`.
        abandon: Give the call up. The step raises `Refused`, and its run cannot be resumed.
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
    """Record an effect that the provider told you of, as by a webhook, and return its operation.

    This settles an unknown outcome. Repeating it changes nothing, and a key that no operation has
    gives `None`. The ledger believes what it is told, so verify the webhook's signature first.
    """
    from durable_agent.sends import lookups

    return lookups.observe(idempotency_key, found)


def compensate(operation: Operation, *, effect: str, user: Any, note: str) -> Run:
    """Start the task's `compensate=` to undo the effect with this id, and return the new run.

    It is a send like any other, with its own review. Asking again gives the same run, unless that
    one came to nothing. The user needs `durable_agent.compensate_operation`.
    """
    from durable_agent import access
    from durable_agent.runs import resolving

    access.require(user, permissions.COMPENSATE, operation)
    return resolving.compensate(operation, effect, user, note)


def adopt(run: Run, *, restored: bool = False, user: Any = None) -> Run:
    """Take over a run that started under a signing key which this site does not trust.

    Never call it on a staging copy, where the untrusted key is what prevents sending. Give
    `restored` after a restore from backup: the run's next paid call or send then starts as unknown,
    and so do those of the runs that it starts. A `user` needs `durable_agent.adopt_run`.
    """
    from durable_agent import access
    from durable_agent.runs import steering

    by = access.require(user, permissions.ADOPT, run)
    return steering.adopt(run.pk, by, restored=restored)


def resume(run: Run, *, user: Any = None) -> Run:
    """Go on with a failed or blocked run, at the step that stopped it.

    It also ends a `sleep`, or the wait for a retry. A `user` needs `durable_agent.resume_run`.
    """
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
    """Take a run through its steps again, and reuse those whose input is unchanged.

    The step whose error ended the run runs again. A send that is done blocks the run if its input
    changes, until you name it in `keep` or `resend`. A cancelled run is refused, and so is one with
    an operation that is in flight, unknown or disputed.

    A fan-out keeps its completed children whose input is unchanged. If any child's input changes,
    that one and all the unfinished ones start from their beginning. The fan-out blocks if a child
    that has sent is changed or dropped. The runs that a step started make no paid call or send
    until the revision reaches that step, and are cancelled if it never does.

    Args:
        run: The run. It may have completed, failed or been rejected.
        input: A new first argument for the first task.
        redo: The names of steps to run again, even with the same input.
        keep: The names of steps whose stored result stands, whatever their input. For a step that
            failed at a redo, that is its earlier result. `"all-paid"` names every paid call, and
            holds until a revision with `input`, `redo` or `resend`.
        resend: The names of steps that have sent, to send again as new operations. It needs a
            `note`, and a `user` who also has `durable_agent.resolve_operation`.
        user: Who revises. They need `durable_agent.revise_run`.
        note: Why the steps in `resend` are sent again.
    """
    from durable_agent import access
    from durable_agent.runs import revising

    access.require(user, permissions.REVISE, run)
    names = {"redo": redo, "keep": keep, "resend": resend}
    return revising.revise(run, [] if input is _UNCHANGED else [input], names, user, note)


def set_budget(run: Run, budget: Budget, *, user: Any = None) -> None:
    """Raise or lower the limits that `budget` names, for every run that shares this one's budget.

    Runs that the budget had blocked go on by themselves. A completed, rejected or cancelled run is
    refused. A `user` needs `durable_agent.set_budget`, and must be able to see the run that owns
    the budget.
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
    """Deliver an event to a workflow's `wait_for`. Return `False` if the run has ended.

    The event is stored in your transaction, and one that comes early is kept. It also makes a
    waiting send check its `precondition` again. A step delivers it once, however often it is tried.

    Args:
        run_or_key: A run, its id or the key that it was started with. If there is no such run,
            `Conflict` is raised.
        name: The name that the workflow waits for.
        data: What `wait_for` returns.
        user: Who sends the event. They need `durable_agent.notify_run`.
        key: Makes the call safe to repeat. The same key, name and data deliver nothing more.
        emit: Whether to add the event to the run's feed too.
    """
    from durable_agent.runs import events

    return cast(bool, events.notify(run_or_key, name, data, user, key, emit))


def cancel(run: Run, *, user: Any = None) -> Run:
    """End a run and its children for good.

    A body that is running is not interrupted. So a call in flight may still take effect, and is
    then recorded. A `user` needs `durable_agent.cancel_run`.
    """
    from durable_agent import access
    from durable_agent.runs import steering

    by = access.require(user, permissions.CANCEL, run)
    return steering.cancel(run.pk, by)


def erase(run: Run, *, user: Any = None) -> None:
    """Remove for good the payloads of a run that has ended. Its receipts still verify.

    Other runs about the same customer stay as they are: see `erase_about`. Erasing a revised run
    that failed cancels the runs of the steps that it has not reached again. A `user` needs
    `durable_agent.erase_run`.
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
    """Erase every run about a customer, and send `erasing` so that your own rows can go too.

    A run that cannot be erased yet stays, so repeat the call until its result `is_complete`. If a
    receiver, the result backend or the storage fails, it raises `DurableError`, and can be repeated
    too. It raises `Conflict` while runs from version 0.1.0 wait for `durable reindex`.

    Args:
        about: One identifier, or a list of all the customer's.
        user: Who erases. They need `durable_agent.erase_run` and `durable_agent.view_payload`.
        labels: Only the runs that have these labels, such as a tenant's.
        dry_run: Only say what would be done.
    """
    from durable_agent.retention import customers

    return customers.erase(customers.Request.of(about, user, labels), dry_run=dry_run)


def pause(channel: str | None = None, *, user: Any = None) -> str | None:
    """Stop the paid calls and sends of one channel or, with no name, of all.

    None starts once your transaction commits. A name that nothing uses is paused too, so that you
    can pause a channel before you deploy it. The result is then a warning with the nearest name,
    which is also logged, and otherwise `None`. A `user` needs `durable_agent.pause_channel`.
    """
    from durable_agent import access
    from durable_agent.sends import channels

    by = access.require(user, permissions.PAUSE)
    return channels.pause(EVERY_CHANNEL if channel is None else channel, by)


def unpause(channel: str | None = None, *, user: Any = None) -> str | None:
    """Lift one channel's pause or, with no name, every pause.

    It returns and logs a warning if what was probably meant stays paused. A `user` needs
    `durable_agent.pause_channel`.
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
    """`start`, for async code.

    Like Django's `acreate`, it uses the connection of the sync code around it, with its transaction
    and its tenant's schema.
    """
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
    """Await the action as a step if this is an async workflow. Otherwise call it on a thread."""
    if context.flow():
        return await cast(Awaitable[T], action())
    return await _on_a_thread(action)


async def _on_a_thread(action: Callable[[], T]) -> T:
    """Call the action on a thread, and load the deferred fields of a row that it returns.

    Async code could not read those fields later, since reading one makes a query.
    """

    def act() -> T:
        result = action()
        if isinstance(result, Model) and (deferred := result.get_deferred_fields()):
            result.refresh_from_db(fields=deferred)
        return result

    return await event_loops.on_a_thread(act)


# What a workflow calls besides its steps. In an `async def` workflow, await each of these.


def approval(content: T, *, title: str, review: Review = Review()) -> T:  # noqa: B008
    """Wait for a person to approve this content, and return it with their edits.

    It raises `Rejected` if they turn it down, or if the review expires.
    """
    from durable_agent.runs import workflow_calls

    return cast(T, workflow_calls.approval(content, title, review))


def aapproval(content: T, *, title: str, review: Review = Review()) -> Coroutine[Any, Any, T]:  # noqa: B008
    """`approval`, with the type that it has in an async workflow."""
    if not event_loops.is_running():
        raise Unsupported("aapproval() was called outside async code. Call approval() instead.")
    return cast(Coroutine[Any, Any, T], approval(content, title=title, review=review))


def sleep(seconds: Duration) -> Any:
    """Wait this long in the database, holding no worker. `resume` ends the wait early."""
    from durable_agent.runs import workflow_calls

    return workflow_calls.sleep(seconds)


def wait_for(name: str, timeout: Duration | None = None) -> Any:
    """Return the data of the next event of this name, which `notify` may have delivered already.

    It raises `TimeoutError` if none has come within `timeout`.
    """
    from durable_agent.runs import workflow_calls

    return workflow_calls.wait_for(name, timeout)


def parallel(signatures: Iterable[Signature]) -> Any:
    """Run each signature or chain as a child run, and return their results in order.

    If a child fails, the first such error is raised once all have ended. Children inherit the
    labels and the starter. The parent's deadline binds them, and they are cancelled with it.
    """
    from durable_agent.runs import workflow_calls

    members = signatures.tasks if isinstance(signatures, group) else signatures
    return workflow_calls.parallel([canvas.from_signature(one) for one in members])
