"""Celery's retry options, such as `max_retries`, applied to the retries that a run makes itself.

Celery reads them only in `self.retry()` and `autoretry_for`. A step is also retried without being
asked to, so `max_retries=0` would otherwise still give it five tries.
"""

import inspect
import math
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from celery import Task
from celery.utils.time import get_exponential_backoff_interval

from durable_agent.errors import InvalidValue
from durable_agent.rules.policies import Backoff, count, seconds
from durable_agent.rules.states import IN_LEDGER, Kind

OPTIONS = (
    *("max_retries", "default_retry_delay", "retry_kwargs", "dont_autoretry_for"),
    *("retry_backoff", "retry_backoff_max", "retry_jitter"),
)
_HAVE_DEFAULTS = ("celery.app.task", "durable_agent.tasks")


@dataclass(frozen=True)
class _CelerysBackoff(Backoff):
    """Waits as Celery would. `countdown` takes the number of retries made so far."""

    countdown: Callable[[int], float] = float

    def wait(
        self, failures: int, *, elapsed: float, at_least: float, exactly: float | None = None
    ) -> float | None:
        exactly = self.countdown(max(failures - 1, 0)) if exactly is None else exactly
        return super().wait(failures, elapsed=elapsed, at_least=at_least, exactly=exactly)


def backoff_of(task: type[Task], kind: Kind) -> Backoff:
    """The task's `retries`, changed by the Celery options that override it.

    As with any attribute, a subclass or a keyword overrides what a base class says. Where one class
    sets both, `retries` gives the waits and the lower of the two limits holds. A task that
    sets Celery's limit or waits gets exactly those, in an outage too.
    """
    backoff: Backoff = task.retries
    allowed = _tries(task.max_retries, f"max_retries= of {task.name}")
    if _overrides(task, "max_retries"):
        backoff = replace(backoff, attempts=allowed, patience=0)
    elif _depth(task, "max_retries") == _depth(task, "retries") < math.inf:
        backoff = replace(backoff, attempts=min(backoff.attempts, allowed), patience=0)
    if kind in IN_LEDGER and _overrides(task, "retry_kwargs") and _has_autoretry(task):
        # The ledger counts every try against `attempts`, even one that `autoretry_for` asks for.
        asked = task.retry_kwargs.get("max_retries") or 0
        tries = _tries(asked, f"max_retries in retry_kwargs= of {task.name}")
        backoff = replace(backoff, attempts=max(backoff.attempts, tries))
    if countdown := _countdown(task):
        return _CelerysBackoff(backoff.attempts, deadline=backoff.deadline, countdown=countdown)
    return backoff


def refuse_unused(task: type[Task], kind: Kind, own: Collection[str]) -> None:
    """Refuse an option of the task's `own` that nothing would read.

    One that comes from a base class is a default for many tasks, which need not all use it.
    """
    for name in OPTIONS:
        if name in own and (finding := _why_unused(task, kind, name)):
            raise InvalidValue(f"{task.name} sets {name}=, which does nothing {finding}")


def _why_unused(task: type[Task], kind: Kind, name: str) -> str | None:
    if getattr(task, name) in (0, (), [], {}) and name != "default_retry_delay":
        return None  # It turns something off, and that is off.
    if kind == Kind.WORKFLOW:
        return "on a workflow, which is never retried. Give it to the step that fails."
    has_backoff = getattr(task, "retry_backoff", False)
    if name in ("retry_backoff_max", "retry_jitter") and not has_backoff:
        return "without retry_backoff=. Add that, or remove it."
    if name == "max_retries" or _has_autoretry(task):
        return None
    if name in ("retry_kwargs", "dont_autoretry_for"):
        return "without autoretry_for=. Add that, or use max_retries= or retries=Backoff(...)."
    is_bound = not isinstance(inspect.getattr_static(task, "run"), staticmethod)
    if name == "default_retry_delay" and is_bound:
        return None  # It is the delay of `self.retry()`.
    if "retries" in vars(task):
        return "beside retries=, which sets the waits. Keep one of the two."
    if name == "default_retry_delay" and has_backoff:
        return "beside retry_backoff=, which sets the waits. Keep one of the two."
    return None


def _countdown(task: type[Task]) -> Callable[[int], float] | None:
    tuning = ("retry_backoff", "retry_backoff_max", "retry_jitter")
    if getattr(task, "retry_backoff", False) and any(_overrides(task, one) for one in tuning):
        factor = int(max(1.0, float(task.retry_backoff)))
        longest = int(getattr(task, "retry_backoff_max", 600))
        jitter = getattr(task, "retry_jitter", True)
        return lambda retries: get_exponential_backoff_interval(factor, retries, longest, jitter)
    if _overrides(task, "default_retry_delay"):
        delay = seconds(task.default_retry_delay, f"default_retry_delay= of {task.name}")
        return lambda retries: delay
    return None


def _tries(max_retries: int | None, what: str) -> int:
    if max_retries is None or max_retries == math.inf:
        return sys.maxsize
    return count(max_retries, what, least=0) + 1


def _has_autoretry(task: type[Task]) -> bool:
    return bool(getattr(task, "autoretry_for", None))


def _overrides(task: type[Task], name: str) -> bool:
    return _depth(task, name) < _depth(task, "retries")


def _depth(task: type[Task], name: str) -> float:
    """How far up the task's classes the option is set. Defaults are infinitely far."""
    for depth, owner in enumerate(task.__mro__):
        if name in vars(owner):
            return math.inf if owner.__module__ in _HAVE_DEFAULTS else depth
    return math.inf
