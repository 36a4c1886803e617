"""A framework's closure, run as a named step of the current workflow.

A closure cannot be stored, and need not be: each replay runs the agent again, which makes it anew.
It reaches its task in a context variable, and runs on the agent's own event loop.
"""

import asyncio
import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from operator import itemgetter
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import anyio
from celery import shared_task

from durable_agent.errors import InvalidValue, Refused
from durable_agent.evidence.hashes import sha256
from durable_agent.integrations.agents.conversation import Answer, Message, text_in
from durable_agent.rules.conversations import Conversation
from durable_agent.rules.http import http_errors
from durable_agent.rules.model_apis import LOST_ANSWERS_BOUGHT_AGAIN, model_errors
from durable_agent.rules.policies import Backoff, Duration, Limit, count, seconds
from durable_agent.runs import workflow_calls
from durable_agent.steps import context
from durable_agent.steps.spec import find_spec
from durable_agent.tasks import PaidTask, SendTask, StepTask
from durable_agent.text import storable

Body: TypeAlias = Callable[[], Awaitable[Any]]
ToolKind: TypeAlias = type[StepTask] | type[PaidTask] | type[SendTask]

_body: ContextVar[Body | None] = ContextVar("durable_agent.agents.body", default=None)
_previous_run: ContextVar[tuple[object, str]] = ContextVar("durable_agent.agents.previous_run")
# How many runs of agents that are alike each pass of a workflow has started.
_starts: WeakKeyDictionary[Any, Counter[str]] = WeakKeyDictionary()


async def _run_body() -> Any:
    if (body := _body.get()) is None:
        raise Refused("This task only runs as a step of an agent. Run the agent in a workflow.")
    async with asyncio.timeout(context.active().remaining):  # type: ignore[union-attr]
        return await body()


@shared_task(
    base=PaidTask,
    name="durable_agent.model_request",
    ref=itemgetter("id"),
    errors=model_errors,
    repeat_unknown=LOST_ANSWERS_BOUGHT_AGAIN,
    # So a deploy may add a tool under a waiting run, and a function may tell the model the date.
    volatile=["model", "settings", "tools", "instructions"],
)
async def model_request(
    instructions: Any, messages: Any, model: Any, settings: Any, tools: Any
) -> Answer:
    """With any other annotation, the whole history would be validated several times a turn."""
    answer: Answer = await _run_body()
    return answer


async def _tool(tool: str, arguments: Any) -> Any:
    try:
        return await _run_body()
    except Exception as error:
        if (step := context.active()) and step.cost:
            vars(error)["_has_paid"] = True
        raise


# A plain task's crash blocks its run for a person, which is just what an unstated kind needs.
TOOL_TASKS: dict[ToolKind | None, Any] = {
    None: shared_task(name="durable_agent.tool")(_tool),
    StepTask: shared_task(name="durable_agent.free_tool", base=StepTask)(_tool),
    PaidTask: shared_task(name="durable_agent.paid_tool", base=PaidTask)(_tool),
    SendTask: shared_task(name="durable_agent.send_tool", base=SendTask)(_tool),
}


def in_workflow() -> bool:
    """False outside a run, and inside a step."""
    return context.flow() is not None


@contextmanager
def branch(key: str) -> Iterator[None]:
    """Around a tool's call, with its id. On a replay, identical calls then keep their results.

    Their order cannot tell them apart, since a framework may run a hook on a thread first.
    """
    token = context.branch.set(sha256(f"{context.branch.get()}/{key}")[:32])
    try:
        yield
    finally:
        context.branch.reset(token)


@contextmanager
def agents_branch(name: str, prompt: object) -> Iterator[None]:
    """Around one run of an agent. Runs that are alike are numbered in the order of their starts.

    A run that follows another in its asyncio task is told apart by that one, whichever ended first.
    """
    starts = _starts.setdefault(context.flow(), Counter())
    of_pass, previous = _previous_run.get((None, ""))  # asgiref carries it over to the next pass.
    prompt = prompt if isinstance(prompt, str) else ""
    key = sha256(f"{context.branch.get()}/{previous if of_pass is starts else ''}/{name}/{prompt}")
    starts[key] += 1
    with branch(f"{key}/{starts[key]}"):
        _previous_run.set((starts, context.branch.get()))
        yield


def model_options(
    timeout: Duration = PaidTask.timeout,
    retries: Backoff = PaidTask.retries,
    limit: Limit | None = None,
    repeat_unknown: int = LOST_ANSWERS_BOUGHT_AGAIN,
) -> dict[str, Any]:
    """The options of a `PaidTask` that an agent may set for its model, checked."""
    if not isinstance(retries, Backoff):
        raise InvalidValue(f"retries= is {retries!r}. Give a Backoff, such as Backoff(attempts=3).")
    if not isinstance(limit, Limit | None):
        raise InvalidValue(f"limit= is {limit!r}. Give a Limit, such as Limit(concurrent=4).")
    if not (time_allowed := seconds(timeout, "timeout=")):
        raise InvalidValue("timeout= is 0, which leaves no time for the call. Give more.")
    repeats = count(repeat_unknown, "repeat_unknown=", least=0)
    return {"timeout": time_allowed, "retries": retries, "limit": limit, "repeat_unknown": repeats}


def call_model(
    name: str,
    body: Callable[[], Awaitable[Answer]],
    *,
    model: str,
    computed: str,
    messages: list[Message],
    tools: list[Any],
    settings: Mapping[str, Any],
    **options: Any,
) -> Any:
    """`body` makes one request, and records its cost. Headers are left out of what is stored.

    `computed` is the instructions that functions wrote. Literal ones belong in `messages`.
    """
    kept = {key: value for key, value in settings.items() if not key.startswith("extra_")}
    payload: dict[str, Any] = {
        "messages": messages,
        "model": model,
        "settings": kept,
        "tools": tools,
        "instructions": computed,
    }
    options |= {"channel": model, "conversation": Conversation()}  # System messages may change too.
    return _step(model_request, name, body, payload, text_of=_text_of, **options)


def _text_of(answer: Answer) -> str:
    return text_in(answer["message"])


def call_tool(
    name: str,
    body: Body,
    *,
    tool: str,
    arguments: Any,
    kind: ToolKind | None,
    as_sent: Any = None,
    **options: Any,
) -> Any:
    """The result must be plain data. A changed `tool` or `arguments` blocks a replay.

    A send's `arguments` have its defaults filled in, for its reviewer. `as_sent` is what the model
    gave, which is how the call was stored if it completed before the tool was stated as a send.
    """
    payload, earlier = {"tool": tool, "arguments": arguments}, {"tool": tool, "arguments": as_sent}
    is_filled_in = kind is SendTask and as_sent is not None and as_sent != arguments
    if is_filled_in and workflow_calls.has_completed(_label(name), earlier):
        payload = earlier
    title = storable(tool, workflow_calls.MAX_NAME)
    options |= {"channel": title, "title": title}
    # A deploy may state or change the tool's kind, and its completed calls stand.
    options["also_stored_as"] = tuple(task.name for task in TOOL_TASKS.values())
    if kind is PaidTask:
        options["errors"] = _http_errors_unless_paid
    return _step(TOOL_TASKS[kind], name, body, payload, **options)


def _http_errors_unless_paid(error: BaseException) -> Any:
    """An agent in a tool makes several requests. A 429 says nothing of those that came before."""
    return None if "_has_paid" in vars(error) else http_errors(error)


async def uncancellable(step: Awaitable[Any]) -> Any:
    """Await a step. If the caller is cancelled, it still waits until the step has ended.

    A step cannot be stopped once it is called, and its body needs the caller's event loop.
    """
    taken = asyncio.ensure_future(step)
    try:
        return await asyncio.shield(taken)
    finally:
        with anyio.CancelScope(shield=True):
            await asyncio.gather(taken, return_exceptions=True)


def _label(name: str) -> str:
    return workflow_calls.check_name(name.replace("#", "_"), "A step of the agent")


def _step(task: Any, name: str, body: Body, payload: dict[str, Any], **options: Any) -> Any:
    """The step's result or, in an event loop, an awaitable that gives it."""
    spec = find_spec(task.name)
    assert spec is not None
    token = _body.set(body)
    try:
        taken = workflow_calls.step(replace(spec, **options), (), payload, _label(name))
        return uncancellable(taken) if inspect.isawaitable(taken) else taken
    finally:
        _body.reset(token)
