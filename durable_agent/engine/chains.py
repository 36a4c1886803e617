"""The built-in workflow that every run is: it walks the plan."""

from contextlib import suppress
from functools import partial

from durable_agent.codec import Tree
from durable_agent.engine import aftermath, children, option_errors, routing, starting, workflows
from durable_agent.engine.call import StepFailed, Suspend
from durable_agent.engine.replay import Replay, Request
from durable_agent.engine.spec import find_spec
from durable_agent.rules import holds
from durable_agent.rules.plan import GROUP, Link, Plan
from durable_agent.rules.states import Kind


def walk(plan: Plan, replay: Replay) -> Tree:
    """An error in a router holds the run, which goes on by itself once that is mended."""
    try:
        return _walk(plan, replay)
    except Exception as error:
        if (task := routing.unrouted_task(error)) is None:
            raise
        if replay.is_real:
            option_errors.report(replay.lease.run_id, f"task_routes, for {task},", error)
        raise Suspend(holds.unroutable(f"{type(error).__name__}: {error}")) from None


def _walk(plan: Plan, replay: Replay) -> Tree:
    first, result = plan.links[0], None
    replay.root_id = first.options.get("root_id") or first.id
    replay.parent_id = first.options.get("parent_id")
    for position, link in enumerate(plan.links):
        replay.position = position
        result = _follow(link.given([result]) if position else link, replay, plan)
        replay.parent_id = link.id
        for callback in link.callbacks:
            _call_back(replay, callback.given([result]))
    return result


def _follow(link: Link, replay: Replay, plan: Plan) -> Tree:
    if link.task == GROUP:
        return replay.step(children.request(link.branches))
    spec = find_spec(link.task)
    if spec and spec.kind == Kind.WORKFLOW:
        return workflows.perform(replay, spec, link)
    request = Request(link, spec, needs_result=plan.uses_result_of(replay.position))
    if replay.position == len(plan.links) - 1 and not link.callbacks:
        request.report_end = aftermath.is_needed(plan, replay.lease, failed=False)
    return replay.step(request)


def _call_back(replay: Replay, plan: Plan) -> None:
    """What is wrong with a callback is its own failure, and not the chain's."""
    start = partial(starting.start, plan, here=not replay.should_yield, is_checked=True)
    with suppress(StepFailed):
        replay.step(children.request_start(plan, f"link:{plan.title}", start))
