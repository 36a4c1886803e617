"""`Runner.run` in a workflow: the SDK's own loop, over copies of the agents that take steps."""

import asyncio
from dataclasses import replace
from typing import Any

from agents import (
    Agent,
    ModelRetrySettings,
    ModelSettings,
    RunConfig,
    RunResult,
    RunResultStreaming,
    RunState,
)
from agents.run import AgentRunner

from durable_agent.errors import Unsupported
from durable_agent.integrations.agents import delegates, live_text
from durable_agent.integrations.agents.steps import agents_branch, in_workflow
from durable_agent.integrations.openai_agents import approvals, copies, models, sessions
from durable_agent.integrations.openai_agents.scope import Options, Scope, scope


class DurableRunner(AgentRunner):
    def __init__(self, earlier: AgentRunner) -> None:
        """`earlier` still gets every run that is not a workflow's."""
        super().__init__()
        self.earlier = earlier

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        outer = scope.get(None)
        if not in_workflow():
            starting_agent = _if_in_a_tool(starting_agent, options)
            return await self.earlier.run(starting_agent, input, **options)
        delegates.install()
        config = options["run_config"] = _without_races(_with_our_models(options.get("run_config")))
        _refuse_outside_state(input, config)
        options["session"] = sessions.as_steps(options.get("session"))
        inherited = outer.options if outer else Options()
        twins = copies.Copies()
        agent = twins.of(starting_agent, inherited)
        with agents_branch(agent.name, input), live_text.muted_except_own_requests():
            await twins.check_names(starting_agent, options.get("context"))
            checks = _checks_before_approval(config), bool(config.output_guardrails)
            token = scope.set(run := Scope(agent.name, inherited, *checks))
            try:
                result = await super().run(agent, input, **options)
                while result.interruptions:
                    options.pop("context", None)  # The state has it.
                    result = await super().run(agent, await approvals.decided(result), **options)
                if run.holds_an_answer:
                    await live_text.show_checked(run.agent, result.final_output)
                return result
            except Exception:
                # The SDK leaves a failed turn's other calls behind, and the workflow might close an
                # MCP server or a client under them.
                if run.calls:
                    await asyncio.wait(run.calls)
                raise
            finally:
                scope.reset(token)

    def run_sync(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        if not (in_workflow() or _is_in_a_tool()):
            return self.earlier.run_sync(starting_agent, input, **options)
        return super().run_sync(starting_agent, input, **options)

    def run_streamed(
        self, starting_agent: Agent[Any], input: Any, **options: Any
    ) -> RunResultStreaming:
        if in_workflow():
            raise Unsupported(
                f"{starting_agent.name!r} was streamed in a workflow, where each replay would send "
                "its events again. Use Runner.run(), and as_tool() without on_stream=. For its "
                "text as it arrives, run it in `with live():`."
            )
        starting_agent = _if_in_a_tool(starting_agent, options)
        return self.earlier.run_streamed(starting_agent, input, **options)


def _is_in_a_tool() -> bool:
    """Outside a workflow's own function. A step that a guardrail or a hook takes counts too."""
    return delegates.in_a_tools_step() or scope.get(None) is not None


def _if_in_a_tool(agent: Agent[Any], options: dict[str, Any]) -> Any:
    """In a tool's step, each request is made once and charged to it. This changes `options` too."""
    if not _is_in_a_tool():
        return agent
    inherited = outer.options if (outer := scope.get(None)) else Options()
    copies.refuse_sends(agent, inherited)
    options["run_config"] = _with_our_models(options.get("run_config"))
    return copies.CopiesInATool().of(agent, inherited)


def _with_our_models(given: RunConfig | dict[str, Any] | None) -> RunConfig:
    config = given if isinstance(given, RunConfig) else RunConfig(**given or {})
    provider = config.model_provider
    if not isinstance(provider, models.StepProvider):
        provider = models.StepProvider(provider)
    settings = config.model_settings or ModelSettings()
    return replace(
        config,
        model=models.as_steps(config.model),
        model_provider=provider,
        model_settings=replace(settings, retry=ModelRetrySettings(max_retries=0)),
    )


def _without_races(config: RunConfig) -> RunConfig:
    return replace(
        config,
        model_settings=models.with_timeout_in_step(config.model_settings or ModelSettings()),
        input_guardrails=copies.not_in_parallel(config.input_guardrails),
    )


def _checks_before_approval(config: RunConfig) -> bool:
    return bool(config.tool_execution and config.tool_execution.pre_approval_tool_input_guardrails)


def _refuse_outside_state(input: object, config: RunConfig) -> None:
    if isinstance(input, RunState):
        raise Unsupported(
            "A RunState cannot be resumed in a workflow, which keeps the agent's state itself. "
            "Give the input as text or items. A tool with needs_approval waits in the admin."
        )
    if config.input_queue is not None:
        raise Unsupported(
            "input_queue= cannot be used in a workflow: a replay would not get the same input. "
            "Use notify() and wait_for() between runs of the agent."
        )
    if config.sandbox is not None:
        raise Unsupported(
            "sandbox= cannot be used in a workflow: a replay could not rebuild its workspace. "
            "Run the agent in the body of one PaidTask."
        )
