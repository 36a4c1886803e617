"""Schedules: a tick that two beats send, or that one sends again after a restart, is one run."""

import json
import time
from typing import Any

from celery import signals
from django.db import close_old_connections

from durable_agent.runs import starting

# Headers that tracing puts on an entry. They differ between two beats that send the same tick.
_OF_ONE_SEND = ("sentry-", "baggage", "traceparent", "tracestate", "headers")


@signals.beat_init.connect
def _on_beat_init(sender: Any, **_: Any) -> None:
    key_by_tick(sender.scheduler)


def key_by_tick(scheduler: Any) -> None:
    """Give the runs that this scheduler starts a key made of the entry and the time it was due."""
    send = scheduler.apply_async

    def send_once(entry: Any, *args: Any, **kwargs: Any) -> Any:
        close_old_connections()  # Beat may have slept for longer than the database waits.
        key = f"beat:{entry.name}:{_tick_of(entry.schedule)}"
        with starting.at_tick(starting.Tick(key, _audience_of(entry))):
            return send(entry, *args, **kwargs)

    scheduler.apply_async = send_once


def _audience_of(entry: Any) -> str:
    """The entry's own headers, which tell apart the sends of one tick to several tenants."""
    headers = entry.options.get("headers") or {}
    named = {name: one for name, one in headers.items() if not name.startswith(_OF_ONE_SEND)}
    return json.dumps(named, sort_keys=True, default=str) if named else ""


def _tick_of(schedule: Any) -> int:
    """The start of the period that now is in. For a crontab, and any other schedule, the minute."""
    every = getattr(schedule, "run_every", None)
    period = every.total_seconds() if every else 60
    return int(time.time() // period * period * 1000)
