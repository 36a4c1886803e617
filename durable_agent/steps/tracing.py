"""OpenTelemetry spans. A run stores its trace, so every worker that takes it continues that one.

Spans hold names, ids and the types of errors, and never a value or a message.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from durable_agent.rules.plan import Plan

_OFF = nullcontext()


def is_on() -> bool:
    """Whether the project has set up a tracer provider. This never imports the library itself."""
    trace = sys.modules.get("opentelemetry.trace")
    return trace is not None and not isinstance(
        trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider
    )


def begin(plan: Plan, traceparent: str | None) -> str:
    """Mark the start of a run, and return the traceparent for it to store.

    It joins the current trace or, outside any, that of the `traceparent` in the run's headers.
    """
    if not is_on():
        return ""
    from opentelemetry import trace

    under = None if trace.get_current_span().get_span_context().is_valid else traceparent
    carrier: dict[str, str] = {}
    with _span(f"start {plan.title}", "PRODUCER", under, {}):
        _propagator().inject(carrier)
    return carrier.get("traceparent", "")


def span(name: str, *, under: str | None = None, **facts: object) -> AbstractContextManager[None]:
    """A child of the current span or, for work on a run, of the traceparent that it is `under`."""
    if not is_on():
        return _OFF
    return _span(name, "INTERNAL" if under is None else "CONSUMER", under, facts)


def note(*, error: str | None = None, **facts: object) -> None:
    """Add to the current span. `error` is the name of an error's type."""
    if not is_on():
        return
    from opentelemetry import trace

    current = trace.get_current_span()
    current.set_attributes(_attributes(facts))
    if error:
        current.set_attribute("error.type", error)
        current.set_status(trace.StatusCode.ERROR)


@contextmanager
def _span(name: str, kind: str, under: str | None, facts: dict[str, object]) -> Iterator[None]:
    from opentelemetry import trace

    with trace.get_tracer("durable_agent").start_as_current_span(
        name,
        None if under is None else _propagator().extract({"traceparent": under}),
        trace.SpanKind[kind],
        _attributes(facts),
        record_exception=False,
        set_status_on_exception=False,
    ):
        yield


def _attributes(facts: dict[str, object]) -> dict[str, int | str]:
    return {
        f"durable.{name}": value if isinstance(value, int) else str(value)
        for name, value in facts.items()
        if value not in (None, "")
    }


def _propagator() -> Any:
    """Always W3C's, whatever the project uses between services, since `Run.trace` has that form."""
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator()
