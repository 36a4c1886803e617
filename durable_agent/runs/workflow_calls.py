"""What a workflow's function calls: steps, child workflows, waits and fan-outs."""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from types import GenericAlias
from typing import Any

from durable_agent import codec, registry
from durable_agent.codec import Tree
from durable_agent.errors import InvalidValue, Unsupported
from durable_agent.evidence.hashes import input_hashes, sha256
from durable_agent.rules.plan import Plan, PlanNode
from durable_agent.rules.policies import Duration, Review, seconds
from durable_agent.rules.states import Kind
from durable_agent.runs import children, waits
from durable_agent.runs.replay import StepRequest
from durable_agent.runs.workflows import Flow
from durable_agent.sends import send
from durable_agent.steps import context, live
from durable_agent.steps.spec import StepSpec

MAX_NAME = 200


def step(spec: StepSpec, args: Sequence[Any], kwargs: Mapping[str, Any], label: str | None) -> Any:
    task = spec.types.task
    what = f"An argument of {task}"
    node = PlanNode(
        task,
        "",
        [codec.encode(value, what) for value in args],
        {name: codec.encode(value, what) for name, value in kwargs.items()},
    )
    # A person who resolves an unknown send need not give its result. A paid call is made for its
    # result, so there they must.
    request = StepRequest(node, spec, label, needs_result=spec.kind == Kind.PAID)
    request.is_live = spec.text_of is not None and live.is_on()
    return _flow(task).take(request, spec.types.result)


def child(plan: Plan, label: str | None) -> Any:
    request = children.request([plan], label or plan.nodes[0].task)
    return _flow(plan.title).take(request, lambda trees: registry.typed_result(plan, trees[0]))


def parallel(plans: list[Plan]) -> Any:
    def typed(trees: list[Tree]) -> list[Any]:
        if len(trees) != len(plans):  # A person has kept the results of other signatures.
            return list(codec.decode(trees))
        return [registry.typed_result(plan, tree) for plan, tree in zip(plans, trees, strict=True)]

    return _flow("parallel()").take(children.request(plans), typed)


def sleep(duration: Duration) -> Any:
    is_past = (duration.total_seconds() if isinstance(duration, timedelta) else duration) < 0
    length = 0 if is_past else seconds(duration, "The time to sleep")
    request = StepRequest(PlanNode("sleep", ""), waits.SLEEP, perform=partial(waits.sleep, length))
    request.branch = _with_length(request.branch, length)
    return _flow("sleep()").take(request, codec.decode)


def wait_for(name: str, timeout: Duration | None) -> Any:
    limit = None if timeout is None else seconds(timeout, "The timeout of wait_for()")
    perform = partial(waits.wait_for, check_name(name, "An event"), limit)
    request = StepRequest(
        PlanNode("wait_for", ""), waits.WAIT_FOR, f"wait_for:{name}", perform=perform
    )
    request.branch = _with_length(request.branch, limit)
    return _flow("wait_for()").take(request, codec.decode)


def approval(content: Any, title: str, review: Review) -> Any:
    if not isinstance(review, Review):
        raise InvalidValue(f"review= of approval() is {review!r}. Give a Review.")
    spec = waits.approval_spec(_hint_of(content), check_name(title, "An approval"), review)
    node = PlanNode("approval", "", [codec.encode(content, "The content of approval()")])

    def typed(approved: Tree) -> Any:
        # A run that version 0.1.0 left waiting holds the bare tree.
        is_unedited = codec.keeping(approved) in (
            codec.keeping(node.args[0]),
            codec.bare(node.args[0]),
        )
        return content if is_unedited else spec.types.result(approved)

    return _flow("approval()").take(StepRequest(node, spec, perform=send.review_only), typed)


def has_asked_approval(content: Any) -> bool:
    """Whether an earlier pass called `approval()` with this content at this point."""
    hashes = input_hashes([codec.encode(content, "The content of approval()")], {})
    return _flow("approval()").replay.journal.ahead("approval", hashes) is not None


def has_completed(label: str, kwargs: Mapping[str, Any]) -> bool:
    """Whether an earlier pass completed a step of this name, with these arguments, after here."""
    hashes = input_hashes([], {name: codec.encode(one, label) for name, one in kwargs.items()})
    step = _flow(label).replay.journal.ahead(label, hashes)
    return step is not None and step.result_json is not None


def notify(name: str, facts: Tree, deliver: Callable[[], bool]) -> Any:
    request = StepRequest(PlanNode("notify", "", [facts]), waits.NOTIFY, f"notify:{name}")
    request.perform = partial(waits.notify, deliver)
    return _flow("notify()").take(request, bool, must_be_awaited=False)


def _with_length(branch: str, length: float | None) -> str:
    """The `branch` of a wait, with its length mixed in.

    The length is not part of the input, so that a deploy may change it. This way it still tells
    apart the waits of two branches.
    """
    return sha256(f"{branch}/{length}")[:32]


def _hint_of(content: Any) -> Any:
    """What an edit is checked against: the content's own type, and that of its items if alike."""
    items = content.values() if isinstance(content, dict) else content
    kinds = set(map(type, items)) if type(content) in (list, dict) else set()
    if len(kinds) != 1:
        return type(content)
    return (
        GenericAlias(list, (*kinds,))
        if type(content) is list
        else GenericAlias(dict, (Any, *kinds))
    )


def check_name(name: str, what: str) -> str:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_NAME):
        raise InvalidValue(f"{what} is named {name!r}. Give 1 to {MAX_NAME} printable characters.")
    return name


def _flow(what: str) -> Flow:
    """The `Flow` of the workflow whose own function is calling `what`."""
    flow: Flow | None = context.flow()
    if flow is None:
        raise Unsupported(
            f"{what} was called outside a workflow's own function. "
            "Call it in a WorkflowTask, and not in one of its steps."
        )
    flow.refuse_transactions(what)
    return flow
