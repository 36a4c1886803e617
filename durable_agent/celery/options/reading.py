"""The table of durable options, and reading a task's class against it."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from types import MethodType
from typing import Any

from celery import Task
from django.core.exceptions import ImproperlyConfigured

from durable_agent.celery import private
from durable_agent.celery.options import retries, spelling
from durable_agent.codec import Types
from durable_agent.errors import InvalidValue
from durable_agent.rules.policies import Backoff, Limit, ProviderKey, Review, count, seconds
from durable_agent.rules.states import IN_LEDGER, Kind
from durable_agent.steps.spec import StepSpec

_BASES = {
    Kind.STEP: "StepTask",
    Kind.PAID: "PaidTask",
    Kind.SEND: "SendTask",
    Kind.WORKFLOW: "WorkflowTask",
}
_STEPS = (Kind.STEP, *IN_LEDGER)
_ABSENT = object()


def _must_be(*kinds: Any, expected: str) -> Callable[[Any, str], Any]:
    def check(value: Any, what: str) -> Any:
        if not isinstance(value, kinds) or inspect.iscoroutinefunction(value):
            raise InvalidValue(f"{what} is {value!r}. Give {expected}.")
        if inspect.isfunction(value) and list(inspect.signature(value).parameters)[:1] == ["self"]:
            raise InvalidValue(f"{what} takes self, which it is never given. Use @staticmethod.")
        return value

    return check


def _timeout(value: Any, what: str) -> float:
    if not (timeout := seconds(value, what)):
        raise InvalidValue(f"{what} is 0, which leaves no time for the call. Give more.")
    return timeout


def _names(value: Any, what: str) -> tuple[str, ...]:
    return tuple(_must_be(list, tuple, set, frozenset, expected="a list of names")(value, what))


def _send_task(value: Any, what: str) -> Any:
    """Left unexamined: looking inside a `shared_task` here would finalize the app from within."""
    return value


_NONE = type(None)
_function = _must_be(Callable, _NONE, expected="a plain function, or None")

# Each option, the kinds of task that take it, and its check.
_OPTIONS: dict[str, tuple[tuple[Kind, ...], Callable[[Any, str], Any]]] = {
    "retries": (
        _STEPS,
        _must_be(Backoff, expected="a Backoff, such as Backoff(attempts=3)"),
    ),
    "limit": (_STEPS, _must_be(Limit, _NONE, expected="a Limit, such as Limit(concurrent=4)")),
    "atomic": ((Kind.STEP,), _must_be(bool, expected="True or False")),
    "timeout": (IN_LEDGER, _timeout),
    "settle": (IN_LEDGER, seconds),
    "errors": (IN_LEDGER, _function),
    "ref": (IN_LEDGER, _function),
    "channel": (IN_LEDGER, _must_be(str, Callable, _NONE, expected="a name, or a function")),
    "key": (IN_LEDGER, _function),
    "about": (IN_LEDGER, _function),
    "volatile": (IN_LEDGER, _names),
    "provider_key": (
        IN_LEDGER,
        _must_be(ProviderKey, Callable, _NONE, expected="a ProviderKey, or a function giving one"),
    ),
    "lookup": (IN_LEDGER, _function),
    "look_for": (IN_LEDGER, _function),
    "outcome": (IN_LEDGER, _function),
    "compensate": ((Kind.SEND,), _send_task),
    "repeat_unknown": ((Kind.PAID,), lambda value, what: count(value, what, least=0)),
    "as_messages": ((Kind.PAID,), _function),
    "review": (
        (Kind.SEND,),
        _must_be(Review, Callable, _NONE, expected="a Review, a function, or None to waive review"),
    ),
    "score": ((Kind.SEND,), _function),
    "preview": ((Kind.SEND,), _function),
    "precondition": ((Kind.SEND,), _function),
    "verify": ((Kind.SEND,), _function),
    "version": ((Kind.WORKFLOW,), _must_be(str, int, _NONE, expected="text or a whole number")),
    "deadline": ((Kind.WORKFLOW,), lambda value, what: value and seconds(value, what)),
}

# A step's class may have attributes of its own by these names.
_ONLY_READ = ("version",)


def read(task: type[Task], kind: Kind) -> dict[str, Any]:
    """The task's durable options by name. Raises `ImproperlyConfigured` for one that is wrong.

    They are read from the class, where a function given to the decorator has no `self` bound.
    """
    try:
        return _read(task, kind)
    except InvalidValue as error:
        raise ImproperlyConfigured(str(error)) from None


def _read(task: type[Task], kind: Kind) -> dict[str, Any]:
    body = inspect.unwrap(task.run)
    _check_body(task, kind)
    _refuse_celerys_own(task)
    found = {}
    for name, (kinds, check) in _OPTIONS.items():
        value = getattr(task, name, _ABSENT)
        if kind in kinds:
            found[name] = check(value, f"{name}= of {task.name}")
        elif value is not _ABSENT and name not in _ONLY_READ:
            raise InvalidValue(
                f"{task.name} sets {name}=, which does nothing on a {_BASES[kind]}. "
                f"Remove it, or make it a {_BASES[kinds[-1]]}."
            )
    if unknown := set(found.get("volatile", ())) - set(inspect.signature(body).parameters):
        raise InvalidValue(
            f"volatile= of {task.name} names {', '.join(sorted(unknown))}, which it does not take. "
            "List only its own parameters."
        )
    spelling.refuse_unknown(task, {name: _OPTIONS[name][1] for name in found})
    retries.refuse_unused(task, kind, spelling.own_options(task))
    if kind in _STEPS:
        found["retries"] = retries.backoff_of(task, kind)
    return found


def _check_body(task: type[Task], kind: Kind) -> None:
    if inspect.isgeneratorfunction(task.run) or inspect.isasyncgenfunction(task.run):
        raise InvalidValue(f"{task.name} is a generator, so calling it would not run it. Return.")
    if getattr(task, "autoretry_for", None) and (
        kind == Kind.WORKFLOW or inspect.iscoroutinefunction(task.run)
    ):
        raise InvalidValue(
            f"{task.name} sets autoretry_for=, which does nothing on a workflow or an async task. "
            "Give the step that fails retries=Backoff(...) instead."
        )


def _refuse_celerys_own(task: type[Task]) -> None:
    """Refuse those options of Celery's that a run cannot honour."""
    if task.track_started and not task.app.conf.task_track_started:
        raise InvalidValue(
            f"{task.name} sets track_started=, but a run reads as PENDING until it ends. "
            "Read the run's state instead, or call update_state() in the body."
        )
    if vars(task).get("trail"):
        raise InvalidValue(
            f"{task.name} sets trail=, but a run keeps no trail of the tasks that it starts. "
            "Return their ids instead."
        )
    if name := private.changed_pydantic_option(task.run):
        raise InvalidValue(
            f"{task.name} sets pydantic_{name}=, but a run validates and stores values by the "
            "annotations alone. Say it in the model's own configuration or validators."
        )


def describe(task: Task, kind: Kind) -> StepSpec:
    """All that the engine needs to know of a task: its kind, its types and its options."""
    body = getattr(task, private.body_attribute(task))
    options = read(type(task), kind)
    hooks = _hooks_of(task)
    # As in Celery, it takes `typing=False` for callers to give arguments that the body does not.
    types = Types(
        task.name, body, hooks=hooks, takes_other_arguments=bool(hooks) and not task.typing
    )
    spec = StepSpec(task, kind, types, **options if kind in _STEPS else {})
    return replace(spec, runs_at_once=inspect.iscoroutinefunction(body))


def _hooks_of(task: Task) -> list[Callable[..., Any]]:
    """The project's methods that may change the arguments of the body, outermost first."""
    hooks: list[Callable[..., Any]] = []
    if getattr(task.before_start, "__func__", None) is not Task.before_start:
        hooks.append(lambda *args, **kwargs: None)  # It may change `kwargs`, and declares nothing.
    for owner in type(task).__mro__:
        call = vars(owner).get("__call__")
        call = getattr(call, "guarded_call", call)
        if call and not call.__module__.startswith("celery."):
            hooks.append(MethodType(call, task))
    return hooks
