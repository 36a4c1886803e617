"""Steps that make runs: a fan-out with its one join, and a start that is not waited for."""

from collections.abc import Callable, Sequence
from functools import partial

from celery.exceptions import QueueNotFound, TaskRevokedError

from durable_agent import codec
from durable_agent.codec import Tree, Types
from durable_agent.engine import context, starting, wakeups
from durable_agent.engine.call import Call, Suspend
from durable_agent.engine.patience import patiently
from durable_agent.engine.replay import Request
from durable_agent.engine.spec import StepSpec
from durable_agent.errors import Conflict, InvalidValue
from durable_agent.evidence.hashes import as_tree
from durable_agent.models import Run
from durable_agent.rules import holds
from durable_agent.rules.failures import Failure
from durable_agent.rules.plan import Link, Plan
from durable_agent.rules.states import Kind, RunState
from durable_agent.store import children, db, leases, revisions


def _parallel(signatures: object) -> None:
    """Gives the one argument its name, for the sentence that says that it changed."""


_SPEC = StepSpec(None, Kind.CHILDREN, Types("parallel", _parallel))
_START = StepSpec(None, Kind.START, Types("start", _parallel))


def request(plans: Sequence[Plan], label: str | None = None) -> Request:
    link = Link("parallel", "", [[as_tree(plan.input_hash) for plan in plans]])
    return Request(link, _SPEC, label, perform=partial(_perform, plans), plans=plans)


def request_start(plan: Plan, label: str, start: Callable[[], Run], terms: Tree = None) -> Request:
    """A run that goes its own way. It is a step, so that the replay's guards cover it."""
    link = Link("start", "", [[as_tree(plan.input_hash), terms]])
    return Request(link, _START, label, perform=partial(_start, start), plans=[plan])


def _start(start: Callable[[], Run], call: Call) -> Tree:
    def start_and_store() -> str:
        with context.inside(call.current(1)), db.transaction():
            leases.lock(call.lease)
            call.mark_completed(codec.dumps(run_id := str(start().id)))
            leases.checkpoint(call.lease, call.step)
        return run_id

    try:
        return patiently(start_and_store)
    except (Conflict, InvalidValue, QueueNotFound) as error:
        call.fail(error)


def _perform(plans: Sequence[Plan], call: Call) -> Tree:
    step = call.step
    try:
        if step.pk is None:
            _spawn(plans, call)
        if left := patiently(children.unfinished(step.run_id, step.position).count):
            raise Suspend(holds.children(left, len(plans)))
        results = patiently(lambda: _join(call))
        what = "The list of the children's results"
        call.mark_completed(codec.dumps(results, what, run=step.run_id))
    except (InvalidValue, QueueNotFound) as error:
        call.fail(error)
    call.save()
    return results


def _spawn(plans: Sequence[Plan], call: Call) -> None:
    drafts = [starting.draft(plan, here=call.is_local) for plan in plans]
    made = patiently(lambda: revisions.spawn(call.lease, call.step, drafts, call.replacing))
    if made is None:
        raise Suspend(holds.sent_with_other_input(call.step.name, ["signatures"]))
    wakeups.announce_all(made, here=call.is_local)


def _join(call: Call) -> list[Tree]:
    """Every child has settled. The first that did not complete speaks for them all."""
    ended = children.of(call.step).order_by("place")
    if (first := ended.exclude(state=RunState.COMPLETED).first()) is None:
        return [codec.loads(text or "null") for text in ended.values_list("result_json", flat=True)]
    if not first.has_ended:  # Someone has just resumed it.
        raise Suspend(holds.children(1, ended.count()))
    raise call.store_failure(first.error or Failure.of(TaskRevokedError(first.detail)))
