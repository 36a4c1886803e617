"""Each of pydantic-ai's operations as a step of the right kind."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic_ai import Agent, RunUsage, ToolCallPart
from pydantic_ai import durable_exec as theirs
from pydantic_core import to_json

from durable_agent.errors import Unsupported
from durable_agent.integrations.agents import delegates, state, steps, tools
from durable_agent.integrations.agents.conversation import Answer
from durable_agent.integrations.agents.live_text import own_request
from durable_agent.integrations.agents.steps import Body, ToolKind
from durable_agent.integrations.pydantic_ai import live_text, messages, models, outcomes
from durable_agent.tasks import SendTask, StepTask

# What only reads. Any other operation, such as a capability's, is of unstated kind.
_FREE: dict[type, str] = {
    theirs.ModelCancelSuspendedResponseId: "model:cancel",
    theirs.ModelCountTokensId: "model:count_tokens",
    theirs.ToolsetGetInstructionsId: "tools:instructions",
    theirs.ToolsetGetToolsId: "tools:list",
    theirs.ToolsetValidateToolArgumentsId: "tools:validate",
}

# Begins the id that a toolset of the user's own class is given. The rest is new on each replay.
OWN_TOOLSET = "own:"

_call: ContextVar[ToolCallPart | None] = ContextVar("durable_agent.tool_call", default=None)


@contextmanager
def current_tool_call(call: ToolCallPart) -> Iterator[None]:
    """A toolset knows neither the name that the model used, nor the arguments as it gave them."""
    token = _call.set(call)
    try:
        with delegates.calling_a_tool():
            yield
    finally:
        _call.reset(token)


class Backend(theirs.JournalCallableOperationBackend[dict[str, Any]]):
    def __init__(
        self,
        agent: str,
        kinds: Mapping[str, ToolKind],
        options: Callable[[str], Mapping[str, Any]],
        reviews_approve: Callable[[], bool],
        is_checked: bool,
    ) -> None:
        """`options` gives those of a model's requests, by its name.

        `reviews_approve` says whether a send's review is the approval that its tool asks for.
        `is_checked` is whether the agent's answers must pass a check before viewers get them.
        """
        config: Any = theirs.RoleBasedOperationConfig(model={}, event={}, capability={}, tool={})
        super().__init__(agent_name=agent, config=config)
        self.agent, self.kinds, self.options = agent, kinds, options
        self.reviews_approve, self.is_checked = reviews_approve, is_checked

    def bind(self, operation: theirs.DurableOperation[Any, Any, Any]) -> Any:
        if isinstance(operation.operation_id, theirs.ToolsetCallToolId):
            operation = replace(
                operation, result_codec=outcomes.AsTheModelReads(operation.result_codec)
            )
        return super().bind(replace(operation, cache_identity=_Parameters()))

    async def execute(
        self, *, operation_id: Any, name: str, body: Body, cache_key: Any, config: Any
    ) -> Any:
        has_run = False

        async def run() -> Any:
            nonlocal has_run
            has_run = True
            with Agent.using_thread_executor(_StepsThread()):
                return await body()

        result = await self._take(operation_id, name, run, *cache_key)
        theirs.record_durable_unit(executed=has_run)
        return result

    async def _take(self, operation: Any, name: str, body: Body, params: Any) -> Any:
        if isinstance(operation, theirs.ModelRequestId):
            return await self._request(operation.model_name, body, params)
        if isinstance(operation, theirs.ToolsetCallToolId):
            return await self._call_tool(operation.toolset_kind == "function", body, params)
        if isinstance(operation, theirs.ModelCompactMessagesId):
            raise Unsupported(
                f"{self.agent} asked its provider to compact the history, a paid call whose "
                "retries cannot be turned off. Use compaction within requests, or trim the history."
            )
        free = _FREE.get(type(operation))
        what = free or name.removeprefix(f"{self.agent}__")
        kind = StepTask if free else None
        with steps.branch(_what_is_asked(operation, params)):
            return await steps.call_tool(
                f"{self.agent}:{what}", body, tool=what, arguments=None, kind=kind
            )

    async def _request(self, model: str, body: Body, params: theirs.ModelRequestParams) -> Any:
        async def ask() -> Answer:
            with models.around_attempt():
                return messages.answer(await body())

        offered = params.model_request_parameters
        told, computed = messages.conversation(params)
        is_for_viewers = live_text.is_own_request() and live_text.asks_for_prose(offered)
        with own_request(may_be_shown=is_for_viewers and not self.is_checked):
            answer = await steps.call_model(
                f"{self.agent}:model",
                ask,
                model=model,
                computed=computed,
                messages=told,
                tools=messages.tools([*offered.function_tools, *offered.output_tools]),
                settings=messages.settings(params.model_settings),
                errors=models.errors,
                **self.options(model),
            )
        return answer["native"]

    async def _call_tool(
        self, is_local: bool, body: Body, params: theirs.ToolsetCallToolParams
    ) -> Any:
        call = _call.get()
        tool = call.tool_name if call else params.name
        kind = self.kinds.get(tool) or self.kinds.get(params.name)
        # A reviewer sees what the tool will get. Elsewhere a default, such as a new id, may vary.
        arguments = call.args if call and kind is not SendTask else _as_given(params, is_local)
        meter, ctx = _Meter(params.ctx.usage), copy(params.ctx)
        ctx.usage = meter.own
        # The body of a send runs only after its review.
        ctx.tool_call_approved |= kind is SendTask and self.reviews_approve()
        vars(params)["ctx"] = ctx  # These parameters are frozen, but this call's own.

        def take_step(step_body: Body) -> Any:
            name = f"{self.agent}:{tool}"
            as_sent = call.args if call else None
            return steps.call_tool(
                name, step_body, tool=tool, arguments=arguments, kind=kind, as_sent=as_sent
            )

        run = partial(outcomes.of_call, body, params, tool, kind, is_local)
        try:
            stored = await state.with_changes_replayed(take_step, run, ctx.deps, meter)
        except tools.REFUSALS as refusal:
            stored = outcomes.answer_to(refusal)
        return outcomes.restored(stored)


class _Meter:
    def __init__(self, usage: RunUsage) -> None:
        self.usage, self.before, self.own = usage, copy(usage), copy(usage)

    def added(self) -> Any:
        if self.own == self.before:
            return None
        return theirs.JSON_CODEC.dump(RunUsage, self.own - self.before)

    def add(self, added: Any) -> None:
        self.usage.incr(theirs.JSON_CODEC.load(RunUsage, added))


def _what_is_asked(operation: Any, params: Any) -> str:
    """Tells apart operations that are stored with no input, such as two toolsets' listings."""
    toolset = getattr(operation, "toolset_id", None) or ""
    arguments = getattr(params, "arguments", None) or getattr(params, "tool_args", None)
    asked = to_json(arguments, bytes_mode="base64", fallback=lambda one: type(one).__name__)
    return f"{'' if toolset.startswith(OWN_TOOLSET) else toolset}/{asked.decode()}"


def _as_given(params: Any, is_local: bool) -> dict[str, Any]:
    """A dynamic toolset or an MCP server fills in its defaults only within the call."""
    tool = getattr(params, "tool", None)
    definition = getattr(tool or params, "tool_def", None)
    schema = definition.parameters_json_schema if definition and not is_local else {}
    return tools.with_defaults(params.tool_args, schema)


class _Parameters(theirs.CacheIdentity[Any]):
    def project(self, params: Any) -> tuple[object, ...]:
        return (params,)


class _StepsThread(Executor):
    """pydantic-ai would use a thread of its own, whose connection nobody would close."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        call = tools.on_the_steps_thread(fn, *args, **kwargs)
        return asyncio.run_coroutine_threadsafe(call, asyncio.get_running_loop())
