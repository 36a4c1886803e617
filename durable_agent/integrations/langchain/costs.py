"""What a LangChain model's answer cost."""

from typing import Any

from durable_agent.integrations import prices
from durable_agent.steps import context

# Where ChatOpenAI and ChatAnthropic keep the provider's own report of an answer that came whole.
_REPORTS = {"openai": "token_usage", "anthropic": "usage"}


def record(message: Any, model: str | None = None, url: object = None) -> None:
    """Add this answer to what the current step has spent. `model` is the one that was asked for."""
    facts = getattr(message, "response_metadata", {})
    usage = getattr(message, "usage_metadata", None) or {}
    if usage.get("total_cost") == 0 and (step := context.active()):  # It is from LangChain's cache.
        step.spend(usd=0)
        return
    report = facts.get(_REPORTS.get(facts.get("model_provider", ""), ""))
    reply = {
        "model": facts.get("model_name") or facts.get("model"),
        "service_tier": facts.get("service_tier"),
        "usage": report if isinstance(report, dict) and report else _as_reported(usage),
        # The Responses API's searches are blocks of the content, and have prices of their own.
        "output": [one for one in getattr(message, "content", ()) if isinstance(one, dict)],
    }
    prices.record_reply(reply, model, url=url)


def _as_reported(usage: dict[str, Any]) -> dict[str, Any]:
    """LangChain's own counts, which every provider has, in a form that `prices` reads."""
    if not usage.get("input_tokens"):  # A server may give it only where LangChain does not look.
        return {}
    details = usage.get("input_token_details", {})

    def count(kind: str) -> int:  # OpenAI's have the service tier before their names.
        return sum(tokens or 0 for name, tokens in details.items() if name.endswith(kind))

    counts = {name: usage.get(name, 0) for name in ("input_tokens", "output_tokens")}
    read, written = count("cache_read"), count("cache_creation")
    if lasting := {name: n for name, n in details.items() if name.startswith("ephemeral_") and n}:
        # Anthropic's price for writing to its cache depends on how long the entry lasts.
        written = sum(lasting.values())
        return counts | {
            "input_tokens": counts["input_tokens"] - read - written,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
            "cache_creation": lasting,
        }
    cached = {"cached_tokens": read, "cache_write_tokens": written}
    return counts | {"input_tokens_details": cached, "total_tokens": usage.get("total_tokens")}
