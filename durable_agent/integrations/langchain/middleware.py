"""What users call: the middleware, and its two helpers for a graph that is built by hand."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ToolCallRequest
from langchain_core.language_models import BaseChatModel
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode

from durable_agent.integrations.agents import steps
from durable_agent.integrations.agents.steps import ToolKind
from durable_agent.integrations.agents.tools import check_kinds
from durable_agent.integrations.langchain import branches, live_text, models, tools
from durable_agent.rules.model_apis import LOST_ANSWERS_BOUGHT_AGAIN
from durable_agent.rules.policies import Backoff, Duration, Limit
from durable_agent.runs.workflow_calls import check_name
from durable_agent.tasks import PaidTask

Model = TypeVar("Model", bound=BaseChatModel)


class Durable(AgentMiddleware[Any, Any, Any]):
    """Makes an agent durable. Put it last in `middleware=`, and run the agent in a `WorkflowTask`.

    `tools` states the kinds of the agent's tools by name, such as `{"refund": SendTask}`, and
    `name` begins the names of its steps. The other options are those of a `PaidTask`, for its model
    requests. `repeat_unknown` is 1 by default.

    LangChain is handed a model and tools whose every call is a step. So whatever retries or catches
    errors does that outside the step, where the ledger sees it.
    """

    def __init__(
        self,
        *,
        tools: Mapping[str, ToolKind] | None = None,
        name: str | None = None,
        timeout: Duration = PaidTask.timeout,
        retries: Backoff = PaidTask.retries,
        limit: Limit | None = None,
        repeat_unknown: int = LOST_ANSWERS_BOUGHT_AGAIN,
    ) -> None:
        self._kinds = check_kinds(tools)
        self._steps_name = None if name is None else check_name(name, "Durable")
        self._options = steps.model_options(timeout, retries, limit, repeat_unknown)

    def model(self, model: Model) -> Model:
        """A copy of this chat model, each of whose calls is a paid step."""
        durable: Model = models.as_steps(model, models.Options(self._steps_name, self._options))
        return durable

    def tool_node(self, tools: Sequence[BaseTool | Callable[..., Any]], **options: Any) -> ToolNode:
        """A `ToolNode` whose calls are steps. `options` are its own."""
        hooks = {"wrap_tool_call": self.wrap_tool_call, "awrap_tool_call": self.awrap_tool_call}
        return ToolNode(tools, **hooks, **options)  # type: ignore[arg-type]

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        with branches.of_state(request.state), live_text.of_request(request, handler):
            return handler(request.override(model=self.model(request.model)))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[..., Awaitable[Any]]
    ) -> Any:
        with branches.of_state(request.state), live_text.of_request(request, handler):
            return await handler(request.override(model=self.model(request.model)))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        call = tools.Call(request, self._steps_name, self._kinds)
        with call.in_its_branch(), branches.letting_siblings_begin(request):
            result = handler(call.with_durable_tool())
            return result if request.tool else call.keep(result)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[..., Awaitable[Any]]
    ) -> Any:
        call = tools.Call(request, self._steps_name, self._kinds)
        with call.in_its_branch():
            result = await handler(call.with_durable_tool())
            return result if request.tool else await call.akeep(result)
