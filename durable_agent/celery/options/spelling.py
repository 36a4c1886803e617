"""Refusing an option that nothing would read, such as `reviews=` for `review=`.

Celery makes an attribute of any keyword, so a misspelt option would leave its default in force.
"""

import inspect
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import cache
from typing import Any

from celery import Task
from celery.app.task import extract_exec_options

from durable_agent.celery import private
from durable_agent.celery.options import retries
from durable_agent.errors import InvalidValue
from durable_agent.rules.policies import Backoff, Limit, ProviderKey, Review

Checks = Mapping[str, Callable[[Any, str], Any]]

# Celery reads these with getattr(), or takes them in its decorators, and declares none on `Task`.
_UNDECLARED = {
    *extract_exec_options(None),
    *dict(Task.from_config),
    *retries.OPTIONS,
    *("autoretry_for", "exchange_type", "base", "bind", "lazy", "shared"),
    *("pydantic", "pydantic_strict", "pydantic_context", "pydantic_dump_kwargs"),
}
_CELERYS_SETTINGS = _UNDECLARED | {
    name for name, value in vars(Task).items() if name[0] != "_" and not hasattr(value, "__get__")
}
_POLICIES = {Backoff: "retries", Limit: "limit", ProviderKey: "provider_key", Review: "review"}


def own_options(task: type[Task]) -> set[str]:
    """The names that are set for this task alone, and not by a base class or for every task."""
    names = {name for name in vars(task) if not name.startswith("_")}
    for annotation in task.app.annotations:
        names -= set(getattr(annotation, "annotate_any", dict)() or ())
    return names


def refuse_unknown(task: type[Task], checks: Checks) -> None:
    """`checks` holds each durable option of this kind of task, with the check of its value."""
    if private.is_from_decorator(task):
        _refuse_keywords(task, checks)
    _refuse_attributes(task, checks)
    _refuse_options_of_the_instance(task, checks)


def _refuse_keywords(task: type[Task], checks: Checks) -> None:
    """A keyword of the decorator, or of `task_annotations`, must have been declared."""
    declared = set(_UNDECLARED)
    for base in task.__mro__[1:]:
        declared |= {*vars(base), *inspect.get_annotations(base)}
    for name in sorted(own_options(task) - declared):
        public = tuple(one for one in declared if not one.startswith("_"))
        nearest = _option_for(name, vars(task)[name], checks) or _nearest(name, public, 0.6)
        advice = f"Did you mean {nearest}=?" if nearest else "Remove it."
        raise InvalidValue(
            f"{task.name} sets {name}=, which neither Celery nor {task.__mro__[1].__name__} "
            f"declares. {advice} To add an option of your own, declare it on a base class."
        )


def _refuse_attributes(task: type[Task], checks: Checks) -> None:
    """A class may have attributes of its own, so only one that looks like an option is refused."""
    overridden: set[str] = set()
    for owner in task.__mro__:
        # Celery copies its settings to the task's class, so those say nothing about intent.
        overridden |= vars(owner).keys() - dict(Task.from_config).keys()
        if owner.__module__.startswith("celery."):
            continue
        for name in vars(owner).keys() - checks.keys() - _CELERYS_SETTINGS:
            if name.startswith("_") or name.isupper():
                continue
            meant = _option_for(name, vars(owner)[name], checks)
            if meant and meant not in overridden:
                raise InvalidValue(
                    f"{owner.__name__}, a class of {task.name}, sets {name}, which is no option. "
                    f"Did you mean {meant}? If it is an attribute of your own, call it _{name}."
                )


def _refuse_options_of_the_instance(task: type[Task], checks: Checks) -> None:
    instance = private.registered_task(task.app, task.name)
    for name, value in vars(instance).items() if type(instance) is task else ():
        if name in checks and _fits(value, checks[name]) and value != getattr(task, name):
            raise InvalidValue(
                f"{task.name} sets self.{name}, but options are read from the class. "
                f"Set it there or, if it is an attribute of your own, call it _{name}."
            )


def _option_for(name: str, value: Any, checks: Checks) -> str | None:
    """The option that this attribute was most likely meant to be, if any."""
    if (option := _POLICIES.get(type(value))) in checks:
        return option
    # Short names resemble ordinary words, as `key` does `keys`, so there the value must fit too.
    long_names = tuple(one for one in (*checks, *_CELERYS_SETTINGS) if len(one) >= 10)
    if option := _nearest(name, long_names, 0.9):
        return option
    option = _nearest(name, tuple(checks), 0.83)
    return option if option and _fits(value, checks[option]) else None


@cache
def _nearest(name: str, options: tuple[str, ...], cutoff: float) -> str | None:
    """Every task asks this about each attribute of its base classes."""
    return next(iter(get_close_matches(name, options, n=1, cutoff=cutoff)), None)


def _fits(value: Any, check: Callable[[Any, str], Any]) -> bool:
    value = value.__func__ if type(value) in (staticmethod, classmethod) else value
    try:
        check(value, "")
    except InvalidValue:
        return False
    return value is not None and not inspect.isclass(value)
