"""Walking a run's plan: each task of the chain in turn, given the result of the one before."""

from contextlib import suppress
from functools import partial

from durable_agent.celery import private
from durable_agent.codec import Tree
from durable_agent.rules import causes
from durable_agent.rules.plan import GROUP, Plan, PlanNode
from durable_agent.rules.states import Kind
from durable_agent.runs import children, starting, workflows
from durable_agent.runs.replay import Replay, StepRequest
from durable_agent.steps import option_errors
from durable_agent.steps.call import StepFailed, Suspend
from durable_agent.steps.spec import find_spec


def walk(plan: Plan, replay: Replay) -> Tree:
    """Take every step of the plan, and return the last result.

    If the project's Celery router raises, the run is held. It goes on by itself once that is
    mended.
    """
    try:
        return _walk(plan, replay)
    except Exception as error:
        if (task := private.unrouted_task(error)) is None:
            raise
        if replay.is_real:
            option_errors.report(replay.lease.run_id, f"task_routes, for {task},", error)
        raise Suspend(causes.UNROUTABLE(finding=f"{type(error).__name__}: {error}")) from None


def _walk(plan: Plan, replay: Replay) -> Tree:
    first, result = plan.nodes[0], None
    replay.root_id = first.options.get("root_id") or first.id
    replay.parent_id = first.options.get("parent_id")
    for position, node in enumerate(plan.nodes):
        replay.position = position
        result = _follow(node.given([result]) if position else node, replay, plan)
        replay.parent_id = node.id
        for callback in node.callbacks:
            _call_back(replay, callback.given([result]))
    return result


def _follow(node: PlanNode, replay: Replay, plan: Plan) -> Tree:
    """Take one node of the plan: a group, a workflow or a single step."""
    if node.task == GROUP:
        return replay.step(children.request(node.branches))
    spec = find_spec(node.task)
    if spec and spec.kind == Kind.WORKFLOW:
        replay.enter_workflow(node)
        return workflows.perform(replay, spec, node)
    return replay.step(StepRequest(node, spec, needs_result=plan.uses_result_of(replay.position)))


def _call_back(replay: Replay, plan: Plan) -> None:
    """Start a task's `link=` callback as a run of its own. Its failure is not the chain's."""
    start = partial(starting.start, plan, here=not replay.should_yield, is_checked=True)
    with suppress(StepFailed):
        replay.step(children.request_start(plan, f"link:{plan.title}", start))
