"""Tools as steps. The SDK turns any error into text for the model; here only harmless ones are."""

import asyncio
import copy
import inspect
from collections.abc import Mapping
from functools import lru_cache, partial, wraps
from typing import Any

import agents
from agents import FunctionTool, ModelBehaviorError, RunContextWrapper, Tool, function_tool
from agents.function_schema import function_schema
from agents.tool import (
    default_tool_error_function,
    invoke_function_tool,
    maybe_invoke_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext

from durable_agent.errors import DurableError, InvalidValue, Unsupported
from durable_agent.integrations.agents import delegates, state, steps
from durable_agent.integrations.agents.steps import ToolKind
from durable_agent.integrations.agents.tools import (
    REFUSALS,
    approving_by_the_send,
    function_of,
    kind_does_not_apply,
    on_the_steps_thread,
    refusal_for_model,
    with_defaults,
)
from durable_agent.integrations.openai_agents import approvals, results
from durable_agent.integrations.openai_agents.messages import parsed
from durable_agent.integrations.openai_agents.scope import scope
from durable_agent.rules.states import Kind
from durable_agent.steps import context
from durable_agent.tasks import SendTask, StepTask

# These run at the provider, within the paid request, and change nothing outside it.
_HOSTED = (
    agents.CodeInterpreterTool,
    agents.FileSearchTool,
    agents.ImageGenerationTool,
    agents.ToolSearchTool,
    agents.WebSearchTool,
)


def as_tool(task: Any, **options: Any) -> FunctionTool:
    """A durable task as a tool, with its name, docstring and parameters.

    The options are those of the SDK's `function_tool`, such as `name_override`.
    """
    function: Any = function_of(task)
    if refused := sorted(options.keys() & {"failure_error_function", "timeout"}):
        raise InvalidValue(
            f"as_tool() was given {refused[0]}=, which could make the model repeat {task.name}. "
            "Give the task timeout=, and raise Refused in it to answer the model."
        )
    function.task_kind = task.step_spec.kind
    return function_tool(function, failure_error_function=_only_bad_arguments, **options)


def _only_bad_arguments(call: RunContextWrapper[Any], error: Exception) -> str:
    if not isinstance(error, ModelBehaviorError) or _is_ours(error):
        raise error
    return default_tool_error_function(call, error)


def _task_kind(tool: Tool) -> Kind | None:
    return getattr(getattr(tool, "__wrapped__", None), "task_kind", None)


def send_tasks_among(tools: list[Tool]) -> set[str]:
    """Their names. One that another tool shares is left out, as a call may reach either."""
    functions = [one for one in tools if isinstance(one, FunctionTool)]
    others = {one.qualified_name for one in functions if _task_kind(one) != Kind.SEND}
    return {one.qualified_name for one in functions} - others


def as_steps(tool: Tool, agent: str, kinds: Mapping[str, ToolKind]) -> Tool:
    kind = kinds.get(tool.name)
    if not isinstance(tool, (FunctionTool, *_HOSTED)):
        raise Unsupported(
            f"{agent!r} has a {type(tool).__name__}, whose effects would go around the ledger. "
            "Use a function tool, as_tool(task), or a server in mcp_servers= instead."
        )
    is_task = _task_kind(tool) is not None
    if not isinstance(tool, FunctionTool) or is_task or tool._is_agent_tool:
        if kind:
            raise kind_does_not_apply(tool.name)
        if not isinstance(tool, FunctionTool):
            return tool
    twin = _without_error_handler(tool)
    twin.timeout_seconds = None  # It would cancel the step from outside.
    if is_task:
        set_function_tool_failure_error_function(twin, _only_bad_arguments)
        invoke = partial(_call_task, copy.copy(twin))
    elif tool._is_agent_tool:
        invoke = partial(_call_agent, tool)
    else:
        invoke = partial(_take_step, tool, f"{agent}:{tool.qualified_name}", kind)
    twin.on_invoke_tool = partial(_in_its_branch, invoke)
    if kind is SendTask:
        twin.needs_approval = False  # One review is enough.
    elif tool.needs_approval is True or callable(tool.needs_approval):
        twin.needs_approval = partial(approvals.must_interrupt, tool)
    return twin


async def _in_its_branch(invoke: Any, call: ToolContext[Any], arguments: str) -> Any:
    calls, task = scope.get().calls, asyncio.current_task()
    assert task is not None
    calls.add(task)
    task.add_done_callback(calls.discard)
    with steps.branch(call.tool_call_id):
        return await invoke(call, arguments)


async def _call_task(tool: FunctionTool, call: ToolContext[Any], arguments: str) -> Any:
    needs_approval = call.tool_call_id in scope.get().left_to_sends
    with delegates.calling_a_tool(), approving_by_the_send(needs_approval):
        return await tool.on_invoke_tool(call, arguments)


async def _call_agent(tool: FunctionTool, call: ToolContext[Any], arguments: str) -> Any:
    """It is no step itself. Its own requests and tools are."""
    try:
        return await _without_error_handler(tool).on_invoke_tool(call, arguments)
    except Exception as error:
        if _is_ours(error):
            raise
        return await _tell_the_model(tool, call, error)


async def _take_step(
    tool: FunctionTool, name: str, kind: ToolKind | None, call: ToolContext[Any], arguments: str
) -> Any:
    async def body() -> Any:
        call.usage = meter.own
        try:
            with delegates.calling_a_tool():
                return results.stored(tool, call, await _invoke(tool, kind, call, arguments))
        finally:
            call.usage = meter.usage

    try:
        checked = _checked(tool, arguments)
    except ModelBehaviorError as error:
        return await _tell_the_model(tool, call, error)
    shown = checked if kind is SendTask else parsed(arguments)
    take_step = partial(
        steps.call_tool,
        name,
        tool=tool.qualified_name,
        arguments=shown,
        kind=kind,
        as_sent=parsed(arguments),
    )
    meter = results.Meter(call.usage)
    try:
        result = await state.with_changes_replayed(take_step, body, call.context, meter)
    except REFUSALS as refusal:
        return refusal_for_model(refusal)
    except Exception as error:
        # The ledger lets an error out only if the call was not applied. Of a tool of unstated
        # kind nothing is known, and a free one has had its say in the step.
        if kind in (None, StepTask) or isinstance(error, DurableError):
            raise
        return await _tell_the_model(tool, call, error)
    return results.restored(tool, result)


async def _invoke(
    tool: FunctionTool, kind: ToolKind | None, call: ToolContext[Any], arguments: str
) -> Any:
    bare = _without_error_handler(tool)
    function = getattr(tool, "__wrapped__", None)
    if inspect.isroutine(function) and not inspect.iscoroutinefunction(function):
        bare, call._function_tool_arguments = _without_error_handler(_as_async(function)), None
    if kind is not StepTask:
        bare.timeout_behavior = "raise_exception"
    try:
        return await invoke_function_tool(function_tool=bare, context=call, arguments=arguments)
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise  # By the attempt's deadline.
        raise RuntimeError(f"{tool.name} was cancelled from within.") from error
    except Exception as error:
        if kind is not StepTask or isinstance(error, DurableError | agents.ToolTimeoutError):
            raise
        return await _tell_the_model(tool, call, error)


@lru_cache(maxsize=1024)
def _as_async(function: Any) -> FunctionTool:
    """The SDK would use a thread of its own, and Django would open a connection for each."""

    @wraps(function)
    async def call(*args: Any, **kwargs: Any) -> Any:
        return await on_the_steps_thread(function, *args, **kwargs)

    return function_tool(call, strict_mode=False)


def _checked(tool: FunctionTool, arguments: str) -> dict[str, Any]:
    """What the tool will get. Nobody reviews a call that cannot be made."""
    given, function = parsed(arguments), getattr(tool, "__wrapped__", None)
    try:
        if not isinstance(given, dict):
            raise ValueError("It is no JSON object.")
        if inspect.isroutine(function):
            valid = _parameters(function).model_validate(given)
            given = valid.model_dump(exclude_unset=True, by_alias=True)
    except ValueError as error:
        raise ModelBehaviorError(f"Invalid JSON input for tool {tool.name}") from error
    return with_defaults(given, tool.params_json_schema)


@lru_cache(maxsize=1024)
def _parameters(function: Any) -> Any:
    schema = function_schema(function, use_docstring_info=False, strict_json_schema=False)
    return schema.params_pydantic_model


async def _tell_the_model(tool: FunctionTool, call: ToolContext[Any], error: Exception) -> str:
    """As the tool's `failure_error_function` would."""
    words = await maybe_invoke_function_tool_failure_error_function(
        function_tool=tool, context=call, error=error
    )
    if words is None:
        raise error
    return words


def _without_error_handler(tool: FunctionTool) -> FunctionTool:
    return set_function_tool_failure_error_function(copy.copy(tool), None)


def _is_ours(error: BaseException | None) -> bool:
    """A step's failure, or a refusal of ours, must end the run: `resume` goes on from there."""
    if (flow := context.flow()) and flow.failure_behind(error):
        return True
    return isinstance(error, DurableError) or bool(
        error and error.__cause__ and _is_ours(error.__cause__)
    )
