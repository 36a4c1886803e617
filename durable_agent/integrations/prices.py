"""What a model call cost. The prices are your own, or those that genai-prices comes with."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

from durable_agent.rules.money import Dollars, dollars, nanos
from durable_agent.steps import context

log = logging.getLogger(__name__)

# For each model, the dollars for a million tokens of each kind.
_own: dict[str, dict[str, Decimal]] = {}


def set_price(
    model: str,
    *,
    input: Dollars,
    output: Dollars,
    cache_read: Dollars | None = None,
    cache_write: Dollars | None = None,
) -> None:
    """State what a model costs, in dollars for a million tokens.

    `model` is the name that you ask for, or the one that answers. Cached tokens cost as much as
    `input` by default. This price comes first. Then come the cost that OpenRouter or pydantic-ai's
    gateway states, the price that genai-prices has for the provider at the base URL, and its price
    for the model's maker.
    """
    rates = {
        "input": input,
        "output": output,
        "cache_read": input if cache_read is None else cache_read,
        "cache_write": input if cache_write is None else cache_write,
    }
    _own[model] = {
        kind: dollars(nanos(rate, f"The {kind} price of {model}")) for kind, rate in rates.items()
    }


def record(
    *models: str | None,
    url: object = None,
    service_tier: str | None = None,
    **usage: int | None,
) -> None:
    """Add a call to what this step has spent, by its counts of tokens. It never raises.

    `models` are the model's names, as it answered and as it was asked for. `usage` has the keys of
    genai-prices: `input_tokens`, which includes `cache_read_tokens` and `cache_write_tokens`,
    `output_tokens`, and so on.
    """
    record_usage(usage, models, url=url, terms={"service_tier": service_tier})


def record_reply(reply: Any, model: str | None = None, *, url: object = None) -> None:
    """Add a call to what this step has spent, by its reply. It never raises.

    The reply is one of Chat Completions, Responses or Messages, as the SDK's object or as JSON.
    """
    with _or_unpriced():
        data = reply.model_dump(warnings=False) if isinstance(reply, BaseModel) else reply
        names = [name for name in (_at(data, "model"), model) if isinstance(name, str)]
        terms = {"service_tier": _at(data, "service_tier"), "speed": _at(data, "usage", "speed")}
        record_usage(_usage_of(data, names, url), names, url=url, terms=terms)
        # Anthropic bills these passes too, and leaves them out of the totals.
        for aside in _at(data, "usage", "iterations") or []:
            if _at(aside, "type") in ("compaction", "advisor_message"):
                own = [advisor] if (advisor := _at(aside, "model")) else names
                usage = _usage_of({"model": next(iter(own), ""), "usage": aside}, own, url)
                record_usage(usage, own, url=url, terms={} if advisor else terms)


def record_usage(
    usage: Mapping[str, Any],
    models: Sequence[str | None],
    *,
    url: object,
    terms: Mapping[str, Any],
    provider: str | None = None,
    billed: Decimal | None = None,
) -> None:
    """`record`, with all that may decide the price.

    `terms` choose among a model's prices, as a service tier does. `provider` is an id of
    genai-prices, and `billed` is the cost if the provider stated it.
    """
    if (step := context.active()) is None:
        return
    with _or_unpriced():
        counts = _consistent({kind: count for kind, count in usage.items() if count})
        tokens = counts.get("input_tokens", 0) + counts.get("output_tokens", 0)
        names = [name for name in models if isinstance(name, str)]
        rates = next((_own[name] for name in names if name in _own), None)
        # With no usage, only a model that is stated to be free has a known cost.
        if not tokens and (not rates or any(rates.values())):
            raise ValueError("The reply does not say how many tokens it took.")
        usd = _at_own_rates(rates, counts) if rates else billed
        if usd is None:
            usd = _estimate(counts, names, url, provider, terms)
        step.spend(usd=usd, tokens=tokens)


@contextmanager
def _or_unpriced() -> Iterator[None]:
    """The answer is worth more than its price, so an error only marks the cost as unknown."""
    try:
        yield
    except Exception as error:
        if step := context.active():
            log.warning("The cost of %s is not known. %s", step.step, error)
            with suppress(Exception):
                step.spend()
                assert step.cost
                step.cost.is_unpriced = True


def _usage_of(reply: Any, names: list[str], url: object) -> dict[str, Any]:
    """What a reply says that it used, in the keys of genai-prices."""
    usage = _at(reply, "usage")
    is_chat = _at(usage, "prompt_tokens") is not None
    is_messages = not is_chat and _at(usage, "input_tokens_details") is None
    read, written = ("prompt", "completion") if is_chat else ("input", "output")
    details = _at(usage, f"{read}_tokens_details")
    # These four are all that a stated price needs, so they are read without the extra too.
    cache_read = _count(usage, "cache_read_input_tokens")
    cache_write = _count(usage, "cache_creation_input_tokens")
    beside = cache_read + cache_write if is_messages else 0  # OpenAI counts them within the input.
    counts = {
        "input_tokens": _count(usage, f"{read}_tokens") + beside,
        "output_tokens": _count(usage, f"{written}_tokens"),
        "cache_read_tokens": cache_read or _count(details, "cached_tokens"),
        "cache_write_tokens": cache_write or _count(details, "cache_write_tokens"),
    }
    flavor = "chat" if is_chat else "default" if is_messages else "responses"
    counts |= _extracted(reply, flavor, names, url)
    return _beyond_extractors(reply, details) | with_all_reasoning(counts, usage)


def with_all_reasoning(counts: dict[str, Any], usage: Any) -> dict[str, Any]:
    """`counts`, corrected by the total in `usage`, which is as the provider sent it.

    Some providers leave reasoning out of the output, and a gateway may put it back. Whichever was
    done, it is in the total once.
    """
    rest = _count(usage, "total_tokens") - counts.get("input_tokens", 0)
    written = _count(usage, "completion_tokens") or _count(usage, "output_tokens")
    return counts | {"output_tokens": rest} if rest >= written > 0 else counts


def _extracted(reply: Any, flavor: str, names: list[str], url: object) -> dict[str, Any]:
    """As genai-prices reads the usage: for the provider, or else for the API's inventor."""
    inventor = "anthropic" if flavor == "default" else "openai"
    candidates = [(None, None, str(url)), *((name, None, None) for name in names)]
    # "default" means another API at each provider.
    for candidate in [*(candidates if flavor != "default" else ()), (None, inventor, None)]:
        with suppress(ImportError, LookupError, ValueError):
            from genai_prices.data_snapshot import get_snapshot

            provider = get_snapshot().find_provider(*candidate)
            return vars(provider.extract_usage(reply, api_flavor=flavor)[1])
    return {}


def _beyond_extractors(reply: Any, details: Any) -> dict[str, int]:
    """What genai-prices has prices for, but does not read from a reply itself."""
    items = _at(reply, "output") or []
    calls = [(_at(item, "type"), _at(item, "action", "type")) for item in items]
    searches = _count(reply, "tool_usage", "web_search", "num_requests")
    return {
        "web_searches": searches or calls.count(("web_search_call", "search")),
        "storage_searches": calls.count(("file_search_call", None)),
        "input_audio_tokens": _count(details, "audio_tokens"),
        "cache_audio_read_tokens": _count(details, "cached_tokens_details", "audio_tokens"),
    }


def _consistent(counts: dict[str, Any]) -> dict[str, Any]:
    """Counts that genai-prices accepts. It gives no price for parts that do not fit their whole."""
    if counts.get("output_reasoning_tokens", 0) > (output := counts.get("output_tokens", 0)):
        counts["output_tokens"] = output + counts["output_reasoning_tokens"]
    if (audio := counts.get("input_audio_tokens")) and (cached := counts.get("cache_read_tokens")):
        # If the reply does not say how much audio was cached, the least possible costs the most.
        least = max(audio + cached - counts.get("input_tokens", 0), 0)
        counts.setdefault("cache_audio_read_tokens", least)
    return counts


def _at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else getattr(value, key, None)
    return value


def _count(value: Any, *path: str) -> int:
    return found if isinstance(found := _at(value, *path), int) else 0


def _at_own_rates(rates: dict[str, Decimal], counts: dict[str, Any]) -> Decimal:
    billed: dict[str, int] = {kind: counts.get(f"{kind}_tokens", 0) for kind in rates}
    billed["input"] = max(billed["input"] - billed["cache_read"] - billed["cache_write"], 0)
    return sum((rates[kind] * count for kind, count in billed.items()), Decimal()) / 10**6


def _estimate(
    counts: dict[str, Any],
    names: list[str],
    url: object,
    provider: str | None,
    terms: Mapping[str, Any],
) -> Decimal | None:
    chosen = {name: value for name, value in terms.items() if isinstance(value, str)}
    # Behind a gateway, whose address says nothing, a model is taken at its maker's price.
    sellers: list[Any] = [{"provider_api_url": str(url)}, {"provider_id": provider}, {}]
    for seller in sellers:
        for name in names:
            # The extra is missing, or knows no such model or usage.
            with suppress(ImportError, LookupError, ValueError):
                from genai_prices import Usage, calc_price

                return calc_price(Usage(**counts), name, price_context=chosen, **seller).total_price
    return None
