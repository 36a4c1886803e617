"""One assistant with a reviewed tool, on each of the ready-made calls and in pydantic-ai."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic_ai import Agent, Tool

from durable_agent import SendTask, WorkflowTask
from durable_agent.integrations import anthropic, openai
from durable_agent.integrations.pydantic_ai import durable
from provider_tests.variables import optional

# Later models of OpenAI reason by default, and Chat Completions then refuses their tools.
MODELS = {
    "OPENAI": optional("OPENAI_MODEL", "gpt-5.4-mini"),
    "ANTHROPIC": optional("ANTHROPIC_MODEL", "claude-haiku-4-5"),
}
ORDER = "A-1042"
# The model can know this only from the tool's result.
CONFIRMATION = "ZX-7391"
QUESTION = (
    f"Refund the order {ORDER} by calling the refund tool exactly once, with no question back. "
    "Then answer in one sentence that quotes the tool's result. Never call the tool a second time."
)
MAX_TOKENS = 4000  # A model's reasoning counts too.
MAX_TURNS = 3

#: The orders that the tool has refunded.
refunded = []


def pay_back(order: str) -> str:
    """Refund an order."""
    refunded.append(order)
    return f"Refunded. The confirmation code is {CONFIRMATION}."


refund = SendTask.task(name="provider_tests.refund")(pay_back)

_TOOL = {"name": "refund", "description": "Refund an order."}
_SCHEMA = {
    "type": "object",
    "properties": {"order": {"type": "string"}},
    "required": ["order"],
    "additionalProperties": False,
}


@dataclass
class Api:
    maker: str
    call: Any
    tool: dict
    token_limit: str


APIS = {
    "chat": Api(
        "OPENAI",
        openai.chat,
        {"type": "function", "function": {**_TOOL, "parameters": _SCHEMA}},
        "max_completion_tokens",
    ),
    "respond": Api(
        "OPENAI",
        openai.respond,
        {"type": "function", **_TOOL, "parameters": _SCHEMA},
        "max_output_tokens",
    ),
    "message": Api(
        "ANTHROPIC", anthropic.message, {**_TOOL, "input_schema": _SCHEMA}, "max_tokens"
    ),
}


@WorkflowTask.task(name="provider_tests.tool_loop")
def tool_loop(name: str, stream: bool = False) -> str:
    api, history = APIS[name], [{"role": "user", "content": QUESTION}]
    options = {"stream": stream, "tools": [api.tool], api.token_limit: MAX_TOKENS}
    for _ in range(MAX_TURNS):
        if not (answer := api.call(history, model=MODELS[api.maker], **options)).tool_calls:
            break
        history += answer.with_results(
            [refund(**json.loads(call.arguments)) for call in answer.tool_calls]
        )
    return answer.text


def _agent_on(model):
    plain = Agent(
        model,
        name="assistant",
        tools=[Tool(pay_back, name="refund")],
        model_settings={"max_tokens": MAX_TOKENS},
        defer_model_check=True,  # The key is set later, by the test.
    )
    return durable(plain, tools={"refund": SendTask})


_AGENTS = {maker: _agent_on(f"{maker.lower()}:{model}") for maker, model in MODELS.items()}


@WorkflowTask.task(name="provider_tests.agent")
async def agent(maker: str) -> str:
    return (await _AGENTS[maker].run(QUESTION)).output
