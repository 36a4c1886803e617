"""Telling Celery's result backend how a run ended, under the ids that its starter holds."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from celery import current_app, states
from celery.app.task import Context
from celery.backends.base import Backend, DisabledBackend
from celery.canvas import maybe_signature
from celery.exceptions import TaskRevokedError
from pydantic_core import to_jsonable_python

from durable_agent import codec, db, registry
from durable_agent.celery import event_loops, private
from durable_agent.celery.wire import StoredResult
from durable_agent.codec import Tree
from durable_agent.errors import Unreadable, Unsupported
from durable_agent.models import Run
from durable_agent.rules.plan import GROUP, Plan, PlanNode
from durable_agent.rules.states import Kind, RunState

# A task of the plan, with the state, value and traceback to store for it.
_Report = tuple[PlanNode, str, Any, str | None]


class RunBackend(private.ReadOnlyBackend):
    """Reads results from the runs themselves: for eager mode, and for projects with no backend."""

    def read(self, task_id: str) -> dict[str, Any]:
        return event_loops.blocking(partial(self._read, task_id))

    def _read(self, task_id: str) -> dict[str, Any]:
        run = Run.objects.filter(result_id=task_id).order_by("created_at").last()
        state, value, trace = outcome(run) if run else (states.PENDING, None, None)
        return {"task_id": task_id, "status": state, "result": value, "traceback": trace}


def outcome(run: Run) -> tuple[str, Any, str | None]:
    """The run as Celery's state, value and traceback. Waiting and blocked read as pending."""
    if run.erased_at:
        return states.FAILURE, Unreadable(f"The run was {run.state}, and is erased."), None
    if run.state == RunState.COMPLETED:
        return states.SUCCESS, run.result, None
    if run.state == RunState.CANCELLED:
        return states.REVOKED, TaskRevokedError(run.detail), None
    if run.has_ended and (failure := run.error):
        return states.FAILURE, failure.revive(), failure.traceback or None
    return states.PENDING, None, None


def refuse_to_wait_for_own_commit(result_id: str) -> None:
    """Raise if the run cannot start until the caller, who wants its result, has committed."""
    queued = Run.objects.filter(result_id=result_id, state=RunState.QUEUED)
    if db.connection().in_atomic_block and queued.exists():
        raise Unsupported(
            "This run starts when the open transaction commits, so get() would wait for ever. "
            "Read the result after the commit. In a TestCase, start the run inside "
            "captureOnCommitCallbacks(execute=True)."
        )


def is_group(node: PlanNode) -> bool:
    """Whether Celery sees this node as a group. A map has branches too, but is one task to it."""
    return node.task == GROUP and not node.options.get("is_map")


def members_of(run: Run, position: int) -> list[Run]:
    """The child runs of the group at this place in the plan, if they have been started."""
    steps = run.steps.current().filter(kind=Kind.CHILDREN, node_index=position)
    return [child for step in steps for child in Run.objects.children_of(step).order_by("place")]


def is_wanted(plan: Plan, *, failed: bool) -> bool:
    """Whether Celery would have stored this result, given `ignore_result` and its like."""
    return any(_is_wanted(node, failed) for node in _ends(plan))


def store(run: Run, plan: Plan) -> None:
    """Write the run's end to the result backend."""
    for node, state, value, trace in _reports(run, plan):
        _backend(node).store_result(node.id, value, state, traceback=trace, request=_request(node))


def may_tell_chords_twice(plan: Plan) -> bool:
    """Whether repeating `tell_chords` after a crash is harmless, or would end a chord early."""
    members = [node for node in _ends(plan) if "chord" in node.options]
    return all(private.ignores_repeated_chord_parts(_backend(node)) for node in members)


def tell_chords(run: Run, plan: Plan) -> None:
    """Report to each plain Celery chord that has this run in its header."""
    if any("chord" in node.options for node in _ends(plan)):
        for node, state, value, _ in _reports(run, plan):
            if "chord" in node.options:
                _backend(node).on_chord_part_return(_request(node), state, value)


def forget(run: Run) -> None:
    """A run that goes on reads as pending again, where the backend can forget its end."""
    with suppress(Exception):
        for node in _ends(run.plan):
            if _is_wanted(node, failed=True):
                _backend(node).forget(node.id)


def erase(run: Run) -> None:
    """Delete what the backend holds under any of the run's ids. Raises if it cannot be reached."""
    try:
        plan = run.plan
    except Unreadable:
        plan = Plan([PlanNode(run.task, run.result_id)])
    for node in _nodes(plan):
        with suppress(NotImplementedError):  # That backend stores nothing.
            _backend(node).forget(node.id)


def _nodes(plan: Plan) -> Iterator[PlanNode]:
    for node in plan.nodes:
        if node.id:
            yield node
        for branch in node.branches:
            yield from _nodes(branch)


def _ends(plan: Plan) -> Iterator[PlanNode]:
    """The tasks whose results the starter holds."""
    last = plan.nodes[-1]
    if is_group(last):
        for branch in last.branches:
            yield from _ends(branch)
    else:
        yield last


def _is_wanted(node: PlanNode, failed: bool) -> bool:
    task, conf = registry.find_task(node.task), current_app.conf
    if isinstance(_backend(node), DisabledBackend):
        return False
    if "chord" in node.options:
        return True
    default = task.ignore_result if task else conf.task_ignore_result
    if node.options.get("ignore_result", default) and not (
        failed and getattr(task, "store_errors_even_if_ignored", False)
    ):
        return False
    return not conf.task_always_eager or bool(getattr(task, "store_eager_result", False))


def _reports(run: Run, plan: Plan) -> Iterator[_Report]:
    if run.state == RunState.COMPLETED:
        yield from _successes(plan, codec.loads(run.result_json or "null"))
    elif is_group(plan.nodes[-1]) and (members := members_of(run, len(plan.nodes) - 1)):
        for member, branch in zip(members, plan.nodes[-1].branches, strict=True):
            yield from _reports(member, branch)  # One's failure is not the others'.
    elif run.has_ended:
        failure = outcome(run)
        yield from ((node, *failure) for node in _ends(plan) if _is_wanted(node, failed=True))


def _successes(plan: Plan, result: Tree) -> Iterator[_Report]:
    last = plan.nodes[-1]
    if is_group(last):
        for branch, one in zip(last.branches, result, strict=True):
            yield from _successes(branch, one)
    elif _is_wanted(last, failed=False):
        yield last, states.SUCCESS, _storable(last, result), None


def _storable(node: PlanNode, result: Tree) -> Any:
    """The result in a form that the backend's serializer gives back unchanged, if there is one."""
    if node.task == GROUP:
        return [_storable(b.nodes[-1], one) for b, one in zip(node.branches, result, strict=True)]
    backend, value = _backend(node), registry.types_of(node.task).result(result)
    with suppress(Exception):
        if backend.decode(backend.encode(value)) == value:
            return value
    if backend.serializer == "json":
        return StoredResult(node.task, codec.dumps(result))
    return to_jsonable_python(codec.decode(result))


def _request(node: PlanNode) -> Context:
    return Context(
        id=node.id,
        correlation_id=node.id,
        task=node.task,
        reply_to=node.options.get("reply_to"),
        group=node.options.get("group_id"),
        group_index=node.options.get("group_index"),
        chord=maybe_signature(codec.decode(node.options.get("chord"))),
        delivery_info={},
    )


def _backend(node: PlanNode) -> Backend:
    return (registry.find_task(node.task) or current_app).backend
