"""Everything that this app uses of Celery and kombu that they do not promise to keep.

No other module touches their private names. `tests/canvas/test_private.py` pins what each entry
assumes, so a release of Celery that changes one fails there first.
"""

import inspect
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from celery import Celery, Task
from celery._state import _tls, task_join_will_block
from celery.app.routes import Router
from celery.backends.base import Backend, BaseBackend
from celery.canvas import _chain
from celery.utils.dispatch import Signal

# The class of every chain. `a | b` gives one that is not an instance of the public `chain`.
Chain = _chain


def is_in_a_blocking_pool() -> bool:
    """Whether Celery forbids waiting for a result here. If so, it declares no reply queue."""
    return bool(task_join_will_block())


def receivers_of(signal: Signal, sender: Any) -> list[Callable[..., Any]]:
    """Who would hear this signal. `has_listeners()` cannot tell Celery's own from a project's."""
    return list(signal._live_receivers(sender))


@contextmanager
def as_current_app(app: Celery) -> Iterator[None]:
    """For this thread and this block. Nothing public undoes `set_current()`."""
    before, _tls.current_app = _tls.current_app, app
    try:
        yield
    finally:
        _tls.current_app = before


# Tasks


def bound_app(task: Task) -> Celery | None:
    """The task's app, if it has one yet. Reading `task.app` would bind it to the current one."""
    return task._app


def registered_task(app: Celery, name: str) -> Task | None:
    """Like `app.tasks.get`, which would finalize the app while a task is still being defined."""
    return app._tasks.get(name)


def is_from_decorator(task: type[Task]) -> bool:
    """Whether `@app.task` made this class, so that its attributes are the decorator's keywords."""
    return "_decorated" in vars(task)


def body_attribute(task: Task) -> str:
    """The attribute that holds the user's function. `autoretry_for` puts a wrapper in `run`."""
    return "_orig_run" if hasattr(task, "_orig_run") else "run"


def argument_checker(task: Task | None) -> Callable[..., Any] | None:
    """A function with the task's parameters, by which Celery decides how to call an errback.

    For a task with `bind=True` it is a `partial`.
    """
    return getattr(task, "__header__", None)


def changed_pydantic_option(run: Callable[..., Any]) -> str | None:
    """A `pydantic_*` option that is not at its default. Only a wrapper's closure keeps them."""
    if getattr(run, "__globals__", {}).get("__name__") != "celery.app.base":
        return None
    given = dict(inspect.getclosurevars(run).nonlocals)
    if validate := given.get("validate_argument"):
        given |= inspect.getclosurevars(validate).nonlocals
    defaults = {"strict": False, "context": {}, "dump_kwargs": {"mode": "json"}}
    return next((name for name, usual in defaults.items() if given.get(name, usual) != usual), None)


# Settings and routes


def spellings_of(app: Celery, setting: str) -> tuple[str, ...]:
    """Each key under which Celery looks for a setting, such as `CELERY_TASK_ALWAYS_EAGER`."""
    return tuple(app.conf._to_keys(setting))


def unrouted_task(error: Exception) -> str | None:
    """The task that could not be routed, if this error came out of Celery's router.

    A project's router may raise anything, so only the traceback tells.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is Router.route.__code__:
            return str(frame.f_locals["name"])
    return None


# Result backends


def ignores_repeated_chord_parts(backend: Backend) -> bool:
    """Redis keeps the results of a chord's members as a set. Other backends count the reports."""
    return bool(getattr(backend, "_chord_zset", False))


class ReadOnlyBackend(BaseBackend):
    """A result backend with one method to write. Celery's hooks for backends are all private."""

    def read(self, task_id: str) -> dict[str, Any]:
        """The `task_id`, `status`, `result` and `traceback` of a task."""
        raise NotImplementedError

    def _get_task_meta_for(self, task_id: str) -> dict[str, Any]:
        return self.read(task_id)

    def _ensure_not_eager(self) -> None:
        """Celery would warn that eager results are not stored, which is not so here."""

    def _forget(self, task_id: str) -> None:
        """Celery would raise. Nothing is stored here, so there is nothing to forget."""


# The worker


def wrap_redis_reader(channel: Any, wrap: Callable[[Any], Any]) -> None:
    """Wrap the function with which kombu reads and parses an entry of a Redis queue, if any.

    No signal or hook sees an entry that it cannot parse.
    """
    readers = getattr(channel, "handlers", {})
    if "BRPOP" in readers:
        readers["BRPOP"] = wrap(readers["BRPOP"])


def before_closing_a_redis_socket(channel: Any, notice: Callable[[Any], None]) -> None:
    """Call `notice` with each socket that the channel listens on, while that is still open.

    Not in a forked process, which shares the event loop's epoll with the worker.
    """
    connection_class, worker = channel.async_pool.connection_class, os.getpid()  # Its very own.
    disconnect = connection_class.disconnect

    def disconnect_with_notice(connection: Any, *args: Any, **kwargs: Any) -> None:
        if connection._sock and os.getpid() == worker:
            notice(connection._sock)
        disconnect(connection, *args, **kwargs)

    connection_class.disconnect = disconnect_with_notice


def before_terminating_a_child(pool: Any, notice: Callable[[int], None]) -> None:
    """Call `notice` with a process's id before a started pool signals it to end its task.

    A revoke and a cold shutdown both go through `terminate_job`, and send no signal before that.
    """
    terminate_job = pool.terminate_job

    def terminate_with_notice(pid: int, *args: Any, **kwargs: Any) -> Any:
        notice(pid)
        return terminate_job(pid, *args, **kwargs)

    pool.terminate_job = terminate_with_notice


def before_soft_shutdown(worker: Any, notice: Callable[[], None]) -> None:
    """Call `notice` as a cold shutdown begins. `worker_shutting_down` is sent only at its end."""
    wait = worker.wait_for_soft_shutdown

    def wait_with_notice() -> None:
        notice()
        wait()

    worker.wait_for_soft_shutdown = wait_with_notice


def wrap_revoke_command(wrap: Callable[[Any], Any]) -> None:
    """Wrap the worker's handler of `revoke`. No signal is sent for an id that has no message."""
    from celery.worker.control import Panel  # Only a worker needs this package.

    Panel.data["revoke"] = wrap(Panel.data["revoke"])
