"""An agent that a tool's body runs: each of its requests is made once, and charged to the tool.

Such an agent is not wrapped, and pydantic-ai has no setting that reaches every agent. So
`Agent.iter`, which every run goes through, is replaced. Anywhere else it does what it always did.
"""

from functools import cache, wraps
from typing import Any

from pydantic_ai import Agent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models import Model

from durable_agent.integrations.pydantic_ai.backend import in_a_tools_step
from durable_agent.integrations.pydantic_ai.models import OneRequest


class _Charged(AbstractCapability[Any]):
    def get_wrapper_model(self, model: Model) -> Model:
        return OneRequest(model)


@cache
def install() -> None:
    plain = Agent.iter

    @wraps(plain)
    def iter(*args: Any, **given: Any) -> Any:
        if in_a_tools_step():
            given["capabilities"] = [*(given.get("capabilities") or ()), _Charged()]
        return plain(*args, **given)

    Agent.iter = iter  # type: ignore[method-assign]
