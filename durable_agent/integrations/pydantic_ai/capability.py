"""The engine, as pydantic-ai's `durable_exec` sees it. One is made for each run of an agent."""

from collections.abc import Mapping, Sequence
from typing import Any
from uuid import uuid5

from pydantic_ai import (
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    TextOutput,
    ToolCallPart,
    ToolDefinition,
)
from pydantic_ai.capabilities import (
    AbstractCapability,
    BatchModelRequests,
    Hooks,
    ModelFallback,
    WrapperCapability,
)
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    conversation_id_from_run_id,
)
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset, DynamicToolset, ExternalToolset, FunctionToolset

from durable_agent.errors import InvalidValue, LeaseLost, Unsupported
from durable_agent.integrations.agents import steps, tools
from durable_agent.integrations.agents.steps import ToolKind
from durable_agent.integrations.pydantic_ai import live_text, marks, messages
from durable_agent.integrations.pydantic_ai.backend import OWN_TOOLSET, Backend, current_tool_call
from durable_agent.integrations.pydantic_ai.models import OneRequest
from durable_agent.rules.policies import DEFAULT_RETRIES, Backoff
from durable_agent.runs import workflow_calls
from durable_agent.steps import context
from durable_agent.steps.call import Suspend

# Its five tries take about 15 s. With a deadline, it is not held while the API turns calls away.
_BEFORE_FALLING_BACK = Backoff(deadline=3600)


class Durability(BaseDurabilityCapability[Any]):
    engine_spec = DurabilityEngineSpec(
        engine_name="durable_agent",
        durable_unit_noun="step",
        durable_container_noun="workflow",
        codec=JSON_CODEC,
        serialization_failure=lambda error: InvalidValue(
            f"A step of the agent gave what cannot be stored ({error}). Return data or a model."
        ),
        control_flow_error_types=(Suspend, LeaseLost),
    )

    def __init__(
        self,
        name: str | None,
        kinds: Mapping[str, ToolKind],
        options: Mapping[str, Any],
        output_types: Sequence[Any] = (),
    ) -> None:
        """`output_types` are all that the run's output may be."""
        super().__init__(name=name)
        self._kinds, self._options = kinds, options
        self._unseen = set(kinds)  # The names in `tools=` that no tool has had so far.
        self._offered: set[str] = set()
        self._dynamic_toolsets: list[Any] = []  # They may offer any tool later.
        self._returns_deferred = any(one is DeferredToolRequests for one in output_types)
        self._text_functions = [one for one in output_types if isinstance(one, TextOutput)]
        # What may reject or change an answer, which viewers therefore get only once it has passed.
        self.checks: list[Any] = []
        self._last_resorts: list[str] = []  # The name of the last model of each `ModelFallback`.
        self._approvers: list[Any] = []  # The agent's own handlers of deferred calls.
        self._to_review: dict[str, Any] = {}  # By the id of each call, why it needs approval.

    @property
    def in_durable_context(self) -> bool:
        return steps.in_workflow()

    def get_durable_operation_backend(self) -> Backend:
        is_checked = bool(self.checks)
        return Backend(self.name, self._kinds, self._options_for, self._reviews_approve, is_checked)

    def _options_for(self, model: str) -> Mapping[str, Any]:
        """A model that has another to fall back on does not wait for its outage to end."""
        has_fallback = self._last_resorts and model not in self._last_resorts
        if has_fallback and self._options.get("retries") is DEFAULT_RETRIES:
            return {**self._options, "retries": _BEFORE_FALLING_BACK}
        return self._options

    def _reviews_approve(self) -> bool:
        """A program that decides on approvals itself is still asked, as it may say no."""
        return not self._returns_deferred and not self._approvers

    def get_default_run_id(self) -> str | None:
        now = context.active()
        return str(uuid5(now.run_id, now.next_start_key("agent"))) if now else None

    def get_default_conversation_id(self, run_id: str) -> str:
        return conversation_id_from_run_id(run_id)

    async def durable_sleep(self, seconds: float) -> None:
        await steps.uncancellable(workflow_calls.sleep(seconds))

    async def before_run(self, ctx: RunContext[Any]) -> None:
        present: list[Any] = []
        if ctx.root_capability:
            ctx.root_capability.apply(present.append)
        if any(isinstance(one, BatchModelRequests) for one in present):
            raise Unsupported(
                f"{self.name} has BatchModelRequests, whose client could submit a batch twice. "
                "Leave it out of a durable agent."
            )
        self._approvers[:] = filter(_handles_deferred_calls, present)
        others = [one for one in present if not isinstance(one, Durability)]
        validators = getattr(ctx.agent, "_output_validators", ())
        self.checks[:] = [*self._text_functions, *validators]
        self.checks += filter(live_text.checks_answers, others)
        fallbacks = [one.models[-1] for one in present if isinstance(one, ModelFallback)]
        self._last_resorts[:] = [
            one.split(":", 1)[-1] if isinstance(one, str) else one.model_name for one in fallbacks
        ]
        await super().before_run(ctx)

    def get_wrapper_model(self, model: Model) -> Model | None:
        return OneRequest(model) if self.in_durable_unit else None

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> Any:
        self._admit(request_context.model)
        return await super().wrap_model_request(
            ctx, request_context=request_context, handler=handler
        )

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self._admit(request_context.model)
        return await super().prepare_model_request(ctx, request_context)

    def _admit(self, model: Model) -> None:
        """Steps run in the agent's process, so any model will do, such as `run(model=...)`."""
        self.register_model(f"object:{id(model)}", model)

    def _bind_to_agent(self, agent: Any) -> None:
        """Nothing is registered ahead, so toolsets need no `id`, and may come with the run."""

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return toolset.visit_and_replace(self._as_steps)

    def _as_steps(self, leaf: AbstractToolset[Any]) -> AbstractToolset[Any]:
        if isinstance(leaf, ExternalToolset):  # Its calls end the agent's run instead.
            return leaf
        if isinstance(leaf, FunctionToolset):
            self._unseen -= leaf.tools.keys()
        elif isinstance(leaf, DynamicToolset):
            self._dynamic_toolsets.append(leaf)
        # pydantic-ai would leave a toolset of the user's own class to run on every replay.
        wrapped = self._wrap_leaf_toolset(leaf) or self._wrap_leaf_toolset(
            DynamicToolset(
                lambda _: leaf, per_run_step=False, id=leaf.id or f"{OWN_TOOLSET}{id(leaf)}"
            )
        )
        assert wrapped is not None
        return wrapped.prepared(marks.with_own_names) if self._kinds else wrapped

    async def prepare_tools(
        self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        """A kind that applied to nothing would let a send leave with no review."""
        for tool in tool_defs:
            self._offered.add(tool.name)
            self._unseen.difference_update(marks.names_of(tool))
            if tool.durable is False and (name := marks.stated_name(tool, self._kinds)):
                raise tools.kind_does_not_apply(name)
        if not self._dynamic_toolsets:
            tools.refuse_unknown_names(self._unseen, self.name, self._offered)
        return await super().prepare_tools(ctx, tool_defs)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """Let each call go on to `wrap_tool_execute`, where it waits for a person.

        Were they all asked here, an approved call would not run until the last one was decided.
        """
        if self._returns_deferred or not requests.approvals:
            return None
        for call in requests.approvals:
            self._to_review[call.tool_call_id] = requests.metadata.get(call.tool_call_id)
        return requests.build_results(approve_all=True)

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, **rest: Any
    ) -> Any:
        tool: ToolDefinition = rest["tool_def"]
        if tool.durable is not False and not marks.stated_name(tool, self._kinds):
            tools.refuse_unknown_names(self._unseen, self.name, self._offered, before=tool.name)
        needs_approval = call.tool_call_id in self._to_review
        metadata = self._to_review.pop(call.tool_call_id, None)
        is_left_to_send = needs_approval and marks.is_a_send(tool, self._kinds)
        with steps.branch(call.tool_call_id):
            if needs_approval and not is_left_to_send:
                why = {"metadata": messages.plain(metadata)} if metadata else {}
                shown = tools.with_defaults(rest["args"], tool.parameters_json_schema)
                if rejection := await tools.review(call.tool_name, shown, **why):
                    return rejection
            with current_tool_call(call), tools.approving_by_the_send(is_left_to_send):
                return await super().wrap_tool_execute(ctx, call=call, **rest)


def _handles_deferred_calls(capability: Any) -> bool:
    while isinstance(capability, WrapperCapability):
        capability = capability.wrapped
    if isinstance(capability, Hooks):
        return bool(capability._get("handle_deferred_tool_calls"))
    inert = AbstractCapability.handle_deferred_tool_calls, Durability.handle_deferred_tool_calls
    return type(capability).handle_deferred_tool_calls not in inert
