"""Steps that make runs: a fan-out with its one join, and a start that is not waited for."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial

from celery.exceptions import QueueNotFound, TaskRevokedError

from durable_agent import codec
from durable_agent.celery import wakeups
from durable_agent.codec import Tree, Types
from durable_agent.errors import Conflict, InvalidValue
from durable_agent.evidence.hashes import as_tree
from durable_agent.models import Run, Step
from durable_agent.rules import causes
from durable_agent.rules.failures import Failure
from durable_agent.rules.plan import Plan, PlanNode
from durable_agent.rules.states import Kind, RunState
from durable_agent.runs import drafts, revising, starting
from durable_agent.runs.drafts import Draft
from durable_agent.runs.replay import StepRequest
from durable_agent.steps import context
from durable_agent.steps.call import Call, Suspend
from durable_agent.steps.spec import StepSpec
from durable_agent.store import commit, identifiers
from durable_agent.store.connections import CALLERS
from durable_agent.store.loaded import LoadedRun


def _parallel(signatures: object) -> None:
    """Never called. Its parameter names the input in the message that says it has changed."""


_SPEC = StepSpec(None, Kind.CHILDREN, Types("parallel", _parallel))
_START = StepSpec(None, Kind.START, Types("start", _parallel))


def request(plans: Sequence[Plan], label: str | None = None) -> StepRequest:
    """The step that runs these plans as child runs, and waits for them all."""
    node = PlanNode("parallel", "", [[as_tree(plan.input_hash) for plan in plans]])
    return StepRequest(node, _SPEC, label, perform=partial(_fan_out, plans), plans=plans)


def request_start(
    plan: Plan, label: str, start: Callable[[], Run], terms: Tree = None
) -> StepRequest:
    """The step that starts a run and does not wait for it. As a step, it is not repeated."""
    node = PlanNode("start", "", [[as_tree(plan.input_hash), terms]])
    return StepRequest(node, _START, label, perform=partial(_start, start), plans=[plan])


def _start(start: Callable[[], Run], call: Call) -> Tree:
    """Start the run and store the checkpoint in one transaction, on Django's own connection."""

    def start_and_store() -> str:
        with context.inside(call.current(1)), call.lease.in_callers_transaction():
            call.lease.reload()  # This locks the run, so that a cancel cannot miss the new one.
            call.mark_completed(codec.dumps(run_id := str(start().id)))
            call.save()
        return run_id

    call.lease.flush()
    try:
        return CALLERS.run(start_and_store)
    except (Conflict, InvalidValue, QueueNotFound) as error:
        call.fail(error)


def _fan_out(plans: Sequence[Plan], call: Call) -> Tree:
    """The first pass starts the children. The pass after the last has ended takes their results."""
    step, lease = call.step, call.lease
    try:
        if call.is_new:
            wanted = [starting.draft(plan, here=call.is_local) for plan in plans]
            made = lease.commit(partial(_spawn, step.snapshot(), wanted, call.replacing))
            if made is None:
                stop = causes.SENT_WITH_OTHER_INPUT(step=step.name, arguments=["signatures"])
                raise Suspend(stop)
            wakeups.announce_each(made, here=call.is_local)
        if left := lease.read(Run.objects.children_of(step).unfinished().count):
            raise Suspend(causes.CHILDREN(left=left, total=len(plans)))
        results = _join(call)
        what = "The list of the children's results"
        call.mark_completed(codec.dumps(results, what, run=step.run_id))
    except (InvalidValue, QueueNotFound) as error:
        call.fail(error)
    call.save()
    return results


def _spawn(
    step: Step, wanted: Sequence[Draft], replacing: Step | None, parent: LoadedRun
) -> list[Run] | None:
    """Insert the children together with their step, and return them.

    After a revision, the step may be `replacing` an earlier fan-out. A completed child of that one
    is taken over if its work is the same. Returns None if replacing the others would send again.
    """
    parent.require_lock()
    plans, kept = [draft.plan for draft in wanted], [None] * len(wanted)
    if replacing:
        if not revising.supersede(replacing, parent, plans):
            return None
        kept = revising.to_take_over(replacing, plans)  # type: ignore[assignment]
    children, about, inherited = [], [], identifiers.passed_on_by(parent.row)
    for place, draft in enumerate(wanted):
        where = {"parent_id": parent.id, "parent_position": step.position, "place": place}
        if child_id := kept[place]:
            Run.objects.filter(pk=child_id).update(**where)
            continue
        children.append(child := drafts.build(draft, parent.row))
        vars(child).update(where, shared_budget_id=parent.row.budget_id)
        about += identifiers.for_new_run(child, draft.description, inherited)
        for name, seconds in {**draft.moments, "created_at": place / 1e6}.items():
            if seconds is not None:
                setattr(child, name, parent.now + timedelta(seconds=seconds))
    commit.insert(children)
    identifiers.insert(about)
    parent.save_step(step)
    return children


def _join(call: Call) -> list[Tree]:
    """Return the results of the children, which have all ended.

    If any did not complete, the step fails with the error of the first of those.
    """
    ended = Run.objects.children_of(call.step).order_by("place")
    found = call.lease.read(lambda: list(ended.values_list("state", "result_json", "pk")))
    stopped = [pk for state, _, pk in found if state != RunState.COMPLETED]
    if not stopped:
        return [codec.loads(text or "null") for _, text, _ in found]
    first = call.lease.read(lambda: ended.get(pk=stopped[0]))
    if not first.has_ended or first.state == RunState.COMPLETED:  # Someone has just resumed it.
        raise Suspend(causes.CHILDREN(left=1, total=len(found)))
    raise call.store_failure(first.error or Failure.of(TaskRevokedError(first.detail)))
