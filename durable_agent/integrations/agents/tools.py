"""Tools: the kinds that users state, tasks as tools, and what the model hears of a refusal."""

import inspect
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import wraps
from typing import Any

from asgiref.sync import sync_to_async

from durable_agent.api import aapproval
from durable_agent.codec.annotations import resolve
from durable_agent.errors import InvalidValue, Refused, Rejected, Stale
from durable_agent.integrations.agents import state, steps
from durable_agent.integrations.agents.steps import ToolKind
from durable_agent.rules.policies import Review
from durable_agent.rules.states import Kind
from durable_agent.runs import workflow_calls
from durable_agent.steps.spec import StepSpec

# Each is final and stored. A wait or an unknown outcome is no `Exception`, and never gets here.
REFUSALS = (Rejected, Stale, Refused)

_needs_approval: ContextVar[bool] = ContextVar("durable_agent.agents.needs_approval", default=False)


def refusal_for_model(refusal: Exception) -> str:
    """What the model is told. It is in the next prompt, so a new wording blocks waiting runs."""
    if isinstance(refusal, Rejected):
        note = f" The reviewer's note: {refusal.note}" if refusal.note else ""
        return f"Not done: this call was rejected in review. Do not repeat it unchanged.{note}"
    if isinstance(refusal, Stale):
        return "Not done: the facts changed while this call waited. Check them again first."
    return f"This call was refused or given up. Do not repeat it unchanged. The reason: {refusal}"


async def review(tool: str, arguments: Any, **more: Any) -> str | None:
    """Put a call that its framework holds for approval to a person. Returns a rejection's words."""
    content = {"tool": tool, "arguments": arguments, **more}
    try:
        await steps.uncancellable(aapproval(content, title=tool or "A tool call"))
    except Rejected as refusal:
        return refusal_for_model(refusal)
    return None


def was_put_to_review(tool: str, arguments: Any) -> bool:
    """Whether an earlier pass called `review` with these at this point."""
    return workflow_calls.has_asked_approval({"tool": tool, "arguments": arguments})


@contextmanager
def approving_by_the_send(needs_approval: bool) -> Iterator[None]:
    """Around a tool's call. If the framework wants it approved, the send's review is that approval.

    So a task that would waive its review gets the default one, or nobody would be asked.
    """
    token = _needs_approval.set(needs_approval)
    try:
        yield
    finally:
        _needs_approval.reset(token)


def _never_waived(spec: StepSpec) -> StepSpec:
    if not callable(choose := spec.review):
        return replace(spec, review=choose or Review())

    @wraps(choose)
    def chosen(*args: Any, **kwargs: Any) -> Any:
        return Review() if (given := choose(*args, **kwargs)) is None else given

    return replace(spec, review=chosen)


def _as_a_step(task: Any, args: Any, kwargs: Any) -> Any:
    """A turn's calls overlap, so a plain `def` task gets a thread of its own."""
    spec = task.step_spec
    if spec.kind == Kind.WORKFLOW:
        return task(*args, **kwargs)
    if _needs_approval.get() and spec.kind == Kind.SEND:
        spec = _never_waived(spec)
    return workflow_calls.step(replace(spec, runs_at_once=not spec.atomic), args, kwargs, None)


async def on_the_steps_thread(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a plain `def` tool where the engine looks after Django's connections and the tenant."""

    def call() -> Any:
        try:
            return function(*args, **kwargs)
        finally:
            state.note_changes()

    return await sync_to_async(call)()


def check_kinds(tools: Mapping[str, ToolKind] | None) -> dict[str, ToolKind]:
    """`tools={"search": StepTask}` states kinds by name, so the tools stay as they are."""
    if not isinstance(tools, Mapping | None):
        raise InvalidValue(f'tools= is {tools!r}. Give a dict, such as {{"search": StepTask}}.')
    for name, kind in (tools or {}).items():
        if not (isinstance(name, str) and isinstance(kind, type) and kind in steps.TOOL_TASKS):
            raise InvalidValue(
                f"tools= gives {kind!r} for {name!r}. Give a tool's name, and StepTask, PaidTask "
                "or SendTask itself. For options, write a task and pass as_tool(task) to the agent."
            )
    return dict(tools or {})


def refuse_unknown_names(
    names: Collection[str], agent: str, offered: Collection[str], *, before: str | None = None
) -> None:
    """Raise if there are `names`: those in `tools=` that no tool has. A send may hide behind one.

    Where a tool may still be offered later, the run goes on until the model calls a tool of
    unstated kind, which may be the one that was meant. `before` is then that tool's name.
    """
    if not names:
        return
    finding, fix = f"{agent} has no such tool", "Correct the name"
    if before:
        finding += f" so far, and {before!r} has no kind"
        fix += f", or if that tool is offered later, state the kind of {before!r} too"
    raise InvalidValue(
        f"tools= names {min(names)!r}, but {finding}. "
        f"Its tools are: {', '.join(sorted(offered)) or 'none'}. {fix}."
    )


def kind_does_not_apply(name: str) -> InvalidValue:
    """The error for a name in `tools=` whose tool is not run as a step of a stated kind."""
    return InvalidValue(
        f"tools= names {name!r}, which is a task already, an agent or a hosted tool, or has "
        "durable=False. Leave it out."
    )


def with_defaults(arguments: dict[str, Any], schema: Mapping[str, Any]) -> dict[str, Any]:
    """For a reviewer, who should see what the model left out too."""
    parameters = schema.get("properties", {}).items()
    return arguments | {
        name: one["default"]
        for name, one in parameters
        if name not in arguments and isinstance(one, dict) and "default" in one
    }


def function_of(task: Any) -> Callable[..., Awaitable[Any]]:
    """An async function with the task's name, docstring and signature, that calls it as a step."""
    if not hasattr(task, "step_spec"):
        raise InvalidValue(
            f"as_tool() was given {task!r}. Give a StepTask, PaidTask, SendTask or WorkflowTask."
        )

    async def call(*args: Any, **kwargs: Any) -> Any:
        if not steps.in_workflow():  # Where only a StepTask may be called.
            result = await sync_to_async(lambda: task(*args, **kwargs))()
            return await result if inspect.iscoroutine(result) else result
        try:
            return await steps.uncancellable(_as_a_step(task, args, kwargs))
        except REFUSALS as refusal:
            return refusal_for_model(refusal)

    body = inspect.unwrap(task.run)
    declared = task.step_spec.types.signature.parameters.values()
    parameters = [
        one.replace(annotation=resolve(one.annotation, body.__globals__)) for one in declared
    ]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
    call.__name__ = call.__qualname__ = task.name.rpartition(".")[2]
    call.__doc__ = body.__doc__
    return call
