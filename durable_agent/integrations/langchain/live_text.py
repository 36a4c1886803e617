"""Which of a graph's model calls viewers may watch.

In a graph that is built by hand, those are the calls that its nodes make. In `create_agent`'s, the
other nodes are middleware, which may summarise, select tools or judge with any model. LangChain has
no hook around these, so importing this replaces the class of which `create_agent` makes its nodes.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from langchain.agents import factory
from langchain.agents.middleware import ModelRequest
from langchain_core.runnables import RunnableConfig
from langgraph._internal._runnable import RunnableCallable
from langgraph.constants import TAG_NOSTREAM

from durable_agent.errors import Unsupported
from durable_agent.integrations.agents.live_text import muted_except_own_requests, own_request
from durable_agent.integrations.clients import packages_of
from durable_agent.steps import live

# The options with which LangChain, and each provider's model, is asked for structured output.
_FORMATS = (
    "format",
    "ls_structured_output_format",
    "output_format",
    "response_format",
    "response_json_schema",
    "response_schema",
)
# The handlers that `create_agent` gives to the last middleware.
_CALLS_THE_MODEL = ("_execute_model_sync", "_execute_model_async")


class _AgentsNode(RunnableCallable):
    def invoke(self, *args: Any, **kwargs: Any) -> Any:
        with muted_except_own_requests():
            return super().invoke(*args, **kwargs)

    async def ainvoke(self, *args: Any, **kwargs: Any) -> Any:
        with muted_except_own_requests():
            return await super().ainvoke(*args, **kwargs)


vars(factory)["RunnableCallable"] = _AgentsNode


@contextmanager
def of_request(request: ModelRequest[Any], handler: Callable[..., Any]) -> Iterator[None]:
    """Around the agent's own call of its model. Nothing else may be left for `handler` to do."""
    with own_request(may_be_shown=request.response_format is None):
        if live.is_on() and handler.__name__ not in _CALLS_THE_MODEL:
            raise Unsupported(
                "This agent is live, and another middleware wraps its model calls after Durable, "
                "so viewers would get the text of any model that it asks. Put Durable last."
            )
        yield


def may_be_shown(model: Any, config: RunnableConfig, kwargs: Mapping[str, Any]) -> bool:
    """Not structured output, nor a call that LangGraph would keep out of its own stream."""
    inherited = getattr(config.get("callbacks"), "inheritable_tags", ())
    if TAG_NOSTREAM in (*config.get("tags", ()), *(model.tags or ()), *inherited):
        return False
    options = vars(model) | (getattr(model, "model_kwargs", None) or {}) | dict(kwargs)
    nested = [options.get(name) for name in ("extra_body", "output_config", "text")]
    places = [options, *(one for one in nested if isinstance(one, Mapping))]
    return all(one.get(name) in (None, "", {"type": "text"}) for one in places for name in _FORMATS)


def can_stream(model: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether `stream_answers` may be given this model's client.

    Not if the user has turned streaming off, or has code of their own that may change the answer.
    """
    if not packages_of(model) & {"langchain_openai", "langchain_anthropic"}:
        return False
    if model._streaming_disabled(**kwargs) or getattr(model, "stream_usage", None) is False:
        return False
    methods = type(model)._generate, type(model)._agenerate
    return all(method.__module__.startswith("langchain_") for method in methods)
