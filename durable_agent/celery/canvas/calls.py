"""One task's signature and calling options, as a node of a plan.

An option that is neither kept nor refused here describes a message, and a step has none.
"""

import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any, TypeAlias
from uuid import uuid4

from celery import Task, current_app
from celery.app import app_or_default
from celery.canvas import Signature
from celery.utils.functional import maybe_list
from celery.utils.time import maybe_make_aware

from durable_agent import codec, registry
from durable_agent.celery.routing import ROUTE_OPTIONS
from durable_agent.errors import InvalidValue, Unsupported
from durable_agent.rules.plan import PlanNode
from durable_agent.rules.states import Kind

Options: TypeAlias = Mapping[str, Any]

_KEPT = (*ROUTE_OPTIONS, "route_name", "countdown", "root_id", "parent_id")
_OF_THE_RESULT = ("ignore_result", "reply_to", "group_id", "group_index")
_OF_THE_REQUEST = ("shadow", "logfile", "loglevel", "stamped_headers")
_REFUSED = {
    "connection": "a run is woken through the app's own broker. Set broker_url instead",
    "router": "each step is routed when it is due. Set task_routes or queue= instead",
    "result_cls": "a run has its own class of result. Wrap the one that you get instead",
    "add_to_parent": "a run is not listed among a result's children. Return its id instead",
}

# Celery passes over a calling option that it does not know. These would be missed.
_NOT_OF_A_CALL = {
    *("review", "score", "preview", "precondition", "verify", "key", "provider_key", "lookup"),
    *("outcome", "limit", "atomic", "budget", "deadline", "labels", "title", "about", "look_for"),
}


def node_of(signature: Signature, given: Options, *, leads: bool) -> PlanNode:
    """`given` holds the calling options. `leads` says that no other step comes before this one."""
    name = signature["task"]
    _refuse_other_apps(signature)
    for option, why in _REFUSED.items():
        if given.get(option):
            raise Unsupported(f"{name} was given {option}=, but {why}.")
    task = registry.find_task(name)
    stamps = maybe_list(given.get("stamped_headers")) or ()
    if misplaced := _NOT_OF_A_CALL.intersection(given).difference(stamps):
        raise Unsupported(
            f"{name} was given {min(misplaced)}=, which is not an option of a call. Give it to "
            "the task's decorator or to start(), whichever takes it."
        )
    options = _times(name, task, given, leads=leads)
    if any(value not in (None, []) for value in given.values()):
        options |= _some(given, _KEPT) | audience(name, given) | _for_the_body(name, given)
    kind = getattr(task, "step_kind", None)
    if leads and given.get("retries") and kind == Kind.SEND:
        options["in_doubt"] = True
    if kind == Kind.WORKFLOW and task:
        options |= task.options_of_a_run(given)
    return PlanNode(
        name,
        str(given.get("task_id") or uuid4()),
        *encoded(name, signature["args"], signature["kwargs"]),
        immutable=bool(signature.get("immutable")),
        options=options,
    )


def audience(name: str, given: Options) -> dict[str, Any]:
    """Who waits for the result: a backend, a reply queue, Celery's chord."""
    options = _some(given, _OF_THE_RESULT)
    if given.get("chord"):
        options["chord"] = codec.encode(_spelled_out(given["chord"]), f"The chord of {name}")
    return options


def encoded(task: str, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    what = f"An argument of {task}"
    return (
        [codec.encode(value, what) for value in args],
        {key: codec.encode(value, what) for key, value in kwargs.items()},
    )


def _some(given: Options, names: tuple[str, ...]) -> dict[str, Any]:
    # A queue may be an object.
    return {
        name: getattr(v, "name", v) for name, v in given.items() if name in names and v is not None
    }


def _spelled_out(value: Any) -> Any:
    """A canvas as plain data. Celery holds the members of a group in a lazy list."""
    if isinstance(value, Mapping):
        return {key: _spelled_out(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spelled_out(item) for item in value]
    return value


def _for_the_body(name: str, given: Options) -> dict[str, Any]:
    """What the body finds on `self.request`."""
    request = _some(given, _OF_THE_REQUEST)
    if stamped := maybe_list(given.get("stamped_headers")):
        request["stamps"] = {header: given.get(header) for header in stamped}
    parts = {"headers": given.get("headers"), "request": request}
    return {key: codec.encode(part, f"The {key} of {name}") for key, part in parts.items() if part}


def _times(name: str, task: Task | None, given: Options, *, leads: bool) -> dict[str, Any]:
    times = {"eta": _timestamp(given["eta"])} if given.get("eta") else {}
    expires = given.get("expires")
    expires = getattr(task, "expires", None) if expires is None else expires
    if isinstance(expires, datetime | str):
        times["expires"] = _timestamp(expires)
    elif expires is not None and not leads:
        raise Unsupported(
            f"{name} has expires={expires!r}, which counts from its message, but a later step of "
            "a run has none. Give expires= a datetime, or give the run a deadline."
        )
    elif isinstance(expires, int | float):
        times["expires"] = time.time() + expires
    elif expires is not None:
        raise InvalidValue(f"expires= of {name} is {expires!r}. Give seconds or a datetime.")
    return times


def _timestamp(moment: datetime | str) -> float:
    if isinstance(moment, str):
        moment = datetime.fromisoformat(moment)
    return float(maybe_make_aware(moment, tz=current_app.timezone).timestamp())


def _refuse_other_apps(signature: Signature) -> None:
    """Runs are routed, woken and swept through one app's broker."""
    if signature.app.tasks is not app_or_default().tasks:
        raise Unsupported(
            f"{signature['task']} belongs to the Celery app {signature.app.main!r}, but runs use "
            f"the current one, {current_app.main!r}. Define it with @shared_task, or call "
            "set_default() and set_current() on its app."
        )
