"""A tool's call as a step of the kind that the user has stated."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from pydantic import BaseModel, ValidationError

from durable_agent.errors import ProviderFailed, Unsupported
from durable_agent.integrations.agents import delegates, steps
from durable_agent.integrations.agents.steps import Body, ToolKind
from durable_agent.integrations.agents.tools import (
    REFUSALS,
    kind_does_not_apply,
    refusal_for_model,
    refuse_unknown_names,
    with_defaults,
)
from durable_agent.integrations.langchain import branches, copies, guard, outputs
from durable_agent.integrations.langchain.models import agent_name
from durable_agent.integrations.langchain.outputs import StoredOutput
from durable_agent.rules.failures import Failure
from durable_agent.steps import live
from durable_agent.tasks import SendTask, StepTask


class _DurableTool:
    """A `ToolNode` calls these with the model's call, to which it has added what it injects."""

    def invoke(self: Any, input: Any, config: Any = None, **kwargs: Any) -> Any:
        call: Call = self._durable
        run: Body = sync_to_async(partial(call.tool.invoke, input, config, **kwargs))
        if _is_only_async(call.tool):  # Its `invoke` raises, which would leave a send in doubt.
            run = partial(call.tool.ainvoke, input, config, **kwargs)
        return call.run(run, input["args"])

    async def ainvoke(self: Any, input: Any, config: Any = None, **kwargs: Any) -> Any:
        call: Call = self._durable
        if _is_async(call.tool):
            run: Body = partial(call.tool.ainvoke, input, config, **kwargs)
        else:  # LangChain would use the loop's small pool, which knows nothing of Django.
            run = sync_to_async(partial(call.tool.invoke, input, config, **kwargs))
        return await call.arun(run, input["args"])


class Call:
    """One call that a model has made."""

    def __init__(
        self, request: ToolCallRequest, agent: str | None, kinds: Mapping[str, ToolKind]
    ) -> None:
        guard.require_workflow(request.runtime.config)
        self.request, self.id = request, request.tool_call["id"] or ""
        self.tool: Any = request.tool  # None if the agent has no tool of that name.
        self.name: str = self.tool.name if self.tool else request.tool_call["name"]
        self.agent = agent_name(agent, request.runtime.config)
        self.kind = kinds.get(self.name)
        self._check(kinds)

    def _check(self, kinds: Mapping[str, ToolKind]) -> None:
        """A kind that applied to nothing would let a send leave with no review."""
        if not self.tool:
            return
        if self.kind and not guard.is_a_step(self.tool.metadata):
            raise kind_does_not_apply(self.name)
        if not self.kind and guard.is_a_step(self.tool.metadata):
            offered = {self.name, *(one.name for one in self.request.runtime.tools)}
            refuse_unknown_names(kinds.keys() - offered, self.agent, offered, before=self.name)

    @contextmanager
    def in_its_branch(self) -> Iterator[None]:
        """Viewers get no text of the models that the tool asks."""
        config, state = self.request.runtime.config, self.request.state
        with branches.of_call(config, state, self.id), live.switched(on=False):
            yield

    def with_durable_tool(self) -> ToolCallRequest:
        if not (self.tool and guard.is_a_step(self.tool.metadata)):
            return self.request
        return self.request.override(tool=copies.with_mixin(self.tool, _DurableTool, self))

    def run(self, tool: Body, arguments: dict[str, Any]) -> Any:
        guard.require_no_event_loop()
        try:
            return self._restored(self._call_as_step(tool, arguments))
        except REFUSALS as refusal:
            return self._error(refusal_for_model(refusal))

    async def arun(self, tool: Body, arguments: dict[str, Any]) -> Any:
        try:
            return self._restored(await self._call_as_step(tool, arguments))
        except REFUSALS as refusal:
            return self._error(refusal_for_model(refusal))

    def keep(self, answer: Any) -> Any:
        """Store LangChain's answer to a call of a tool that the agent does not have.

        That answer lists the tools, which a deploy may change. And if a deploy has removed this
        tool, the step finds the result that it once gave.
        """
        return self._restored(self._store(self._stored(answer), self.request.tool_call["args"]))

    async def akeep(self, answer: Any) -> Any:
        arguments = self.request.tool_call["args"]
        return self._restored(await self._store(self._stored(answer), arguments))

    def _call_as_step(self, tool: Body, arguments: dict[str, Any]) -> Any:
        shown = self._without_injected(arguments)
        if error := _why_invalid(self.tool, arguments):  # So nobody is asked to review it.
            return self._store(StoredOutput(invalid_arguments=Failure.of(error).dumps()), shown)
        return self._step(partial(self._body, tool), shown, self.kind)

    async def _body(self, tool: Body) -> Any:
        try:
            with delegates.calling_a_tool():
                output = await tool()
        except GraphInterrupt:
            raise Unsupported(guard.INSTEAD_OF_INTERRUPT) from None
        except GraphBubbleUp as signal:
            raise Unsupported(
                f"A graph inside {self.name} raised {type(signal).__name__}, which cannot leave a "
                'step. Return the Command, or give the tool metadata={"durable": False}.'
            ) from None
        if self.kind is SendTask and getattr(output, "status", None) == "error":
            # Stored as any other result, it would make the ledger say that the send was done.
            raise ProviderFailed(
                f"{self.name} ended with an error, and may have had its effect. Where it surely "
                f"did nothing, raise Refused. It said: {output.text}"
            )
        return self._stored(output)

    def _store(self, result: Any, arguments: Any) -> Any:
        async def body() -> Any:
            return result

        return self._step(body, arguments, StepTask)

    def _step(self, body: Body, arguments: Any, kind: ToolKind | None) -> Any:
        options = {"types": outputs.types_for(steps.TOOL_TASKS[kind].name), "as_sent": arguments}
        if kind is SendTask:  # A reviewer also sees the defaults of what the model left out.
            arguments = with_defaults(arguments, {"properties": self.tool.args})
        # The model may have made the name up.
        label = f"{self.agent}:{self.name if self.name.isprintable() else '?'}"[:200]
        return steps.call_tool(
            label, body, tool=self.name, arguments=arguments, kind=kind, **options
        )

    def _without_injected(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """What the model chose."""
        given, declared = self.request.tool_call["args"], self.tool.args
        return {
            name: value
            for name, value in arguments.items()
            if name in declared or (name in given and given[name] is value)
        }

    def _stored(self, output: Any) -> Any:
        return outputs.stored(output, self.name, self.id)

    def _restored(self, result: Any) -> Any:
        if not (isinstance(result, StoredOutput) and result.invalid_arguments):
            return outputs.restored(result, self.name, self.id)
        error = Failure.loads(result.invalid_arguments).revive()
        if not (handling := getattr(self.tool, "handle_validation_error", False)):
            raise error  # The `ToolNode` puts it into words for the model.
        words = handling(error) if callable(handling) else handling
        return self._error("Tool input validation error" if words is True else words)

    def _error(self, words: str) -> ToolMessage:
        return ToolMessage(words, name=self.name, tool_call_id=self.id, status="error")


def _is_async(tool: BaseTool) -> bool:
    if hasattr(tool, "coroutine"):
        return tool.coroutine is not None
    return type(tool)._arun is not BaseTool._arun  # A subclass of BaseTool defines it, or not.


def _is_only_async(tool: BaseTool) -> bool:
    return _is_async(tool) and getattr(tool, "func", True) is None


def _why_invalid(tool: BaseTool, arguments: dict[str, Any]) -> ValidationError | None:
    """The tool checks its arguments only once it is called, where an error would prove nothing."""
    schema = tool.args_schema
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        with suppress(Exception):  # A validator's own error is left for the step to meet.
            try:
                schema.model_validate(dict(arguments))
            except ValidationError as error:
                # The tool itself fills in some, such as the call's id.
                injected = {(name,) for name in schema.model_fields.keys() - tool.args.keys()}
                if any(finding["loc"][:1] not in injected for finding in error.errors()):
                    return error
    return None
