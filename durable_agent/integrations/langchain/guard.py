"""What would go around the ledger, and is refused.

Middleware and nodes may call a model or a tool that `Durable` never sees. So importing this adds a
callback handler to every LangChain call in the process. It does nothing outside a run.
"""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.outputs import LLMResult
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook
from langgraph.callbacks import GraphCallbackHandler, GraphInterruptEvent
from langgraph.constants import CONFIG_KEY_CHECKPOINTER
from langgraph.errors import GraphInterrupt

from durable_agent import conf, hooks
from durable_agent.errors import Unsupported
from durable_agent.integrations.agents import delegates, steps
from durable_agent.integrations.langchain import branches, costs
from durable_agent.runs.side_effects import guarded

#: The tag of a request that a durable model makes, and records the cost of.
CHARGED = "durable_agent:charged"

INSTEAD_OF_INTERRUPT = (
    "The graph was interrupted, by interrupt(), interrupt_before=, interrupt_after= or "
    "HumanInTheLoopMiddleware, and nothing would resume it. To have a tool's calls approved, state "
    "it as a SendTask in Durable(tools=...). In a node, call approval() or wait_for()."
)


def require_workflow(config: RunnableConfig) -> None:
    if not steps.in_workflow():
        raise Unsupported(
            "A durable agent or model was run outside a workflow's own function, where nothing "
            "would be stored or reviewed. Run it in a WorkflowTask. A tool that runs an agent "
            'needs metadata={"durable": False}.'
        )
    if config.get("configurable", {}).get(CONFIG_KEY_CHECKPOINTER):
        raise Unsupported(
            "This graph has a checkpointer, to whose history each replay would add the same "
            "messages again. Leave it out: the run stores every step. For a conversation, keep "
            "its messages in the workflow, and wait_for() the next one."
        )
    delegates.install()


def require_no_event_loop() -> None:
    """A step that is called in an event loop must be awaited, which `invoke` cannot do."""
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        raise Unsupported("invoke() or stream() was called in async code. Await ainvoke() instead.")


def is_a_step(metadata: Mapping[str, Any] | None) -> bool:
    """Whether a tool with this metadata runs in a step. If not, it may take steps itself."""
    return (metadata or {}).get("durable") is not False


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _model_call(*_: Any, metadata: Any = None, **__: Any) -> str:
    model = (metadata or {}).get("ls_model_name") or "a model"
    return f"ask {model} (put Durable last in middleware=, and wrap other models with its model())"


def _tool_call(_: Any, tool: Any, *__: Any, metadata: Any = None, **___: Any) -> str | None:
    advice = "put Durable last in middleware=, or use its tool_node()"
    return f"run the tool {tool['name']} ({advice})" if is_a_step(metadata) else None


class _Guard(BaseCallbackHandler):
    raise_error = run_inline = True

    on_chat_model_start = on_llm_start = guarded(_nothing, _model_call)
    on_tool_start = guarded(_nothing, _tool_call)

    def on_chain_start(self, *_: Any, metadata: Any = None, **__: Any) -> None:
        if metadata and steps.in_workflow():
            branches.note_node(metadata)

    def on_chain_error(self, error: BaseException, **_: Any) -> None:
        if isinstance(error, GraphInterrupt) and steps.in_workflow():
            raise Unsupported(INSTEAD_OF_INTERRUPT) from None

    def on_llm_end(self, response: LLMResult, *, tags: Any = None, **_: Any) -> None:
        """Charge a tool's step with what a plain model in its body has cost."""
        if delegates.in_a_tools_step() and CHARGED not in (tags or ()):
            for first, *_others in filter(None, response.generations):
                costs.record(getattr(first, "message", None))


class _Breakpoints(GraphCallbackHandler):
    """At `interrupt_before=` a graph raises nothing, and returns its state as if it had ended."""

    raise_error = run_inline = True

    def on_interrupt(self, event: GraphInterruptEvent) -> None:
        if steps.in_workflow():
            raise Unsupported(INSTEAD_OF_INTERRUPT)


@contextmanager
def _with_our_config() -> Iterator[None]:
    """What a graph reads from its config before any middleware runs.

    Otherwise `invoke` sizes its pool by the machine's cores. And a global handler is not told of
    breakpoints.
    """
    ours: RunnableConfig = {
        "max_concurrency": conf.MAX_STEPS_AT_ONCE(),
        "callbacks": [_Breakpoints()],
    }
    token = var_child_runnable_config.set(ours | (var_child_runnable_config.get() or {}))
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)


hooks.around_workflows.append(_with_our_config)

_GUARD = _Guard()
register_configure_hook(ContextVar("durable_agent.langchain", default=_GUARD), inheritable=True)
