"""Importing this makes the requests of an agent that a tool's body runs go through `OneRequest`.

Such an agent is not wrapped, and pydantic-ai has no setting that reaches every agent. So
`Agent.iter`, which every run goes through, is replaced. Anywhere else it does what it always did.
"""

from functools import wraps
from typing import Any

from pydantic_ai import Agent
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models import Model

from durable_agent.integrations.agents.delegates import in_a_tools_step
from durable_agent.integrations.pydantic_ai.models import OneRequest


class _Charged(AbstractCapability[Any]):
    def get_wrapper_model(self, model: Model) -> Model:
        return OneRequest(model)


_plain_iter = Agent.iter


@wraps(_plain_iter)
def _iter(*args: Any, **given: Any) -> Any:
    if in_a_tools_step():
        given["capabilities"] = [*(given.get("capabilities") or ()), _Charged()]
    return _plain_iter(*args, **given)


Agent.iter = _iter  # type: ignore[method-assign]
