"""Refusing a side effect in a workflow's own function, where each replay would repeat it.

The calls that write, enqueue or send are wrapped once in each process. Outside a workflow's own
function, a wrapper only reads a context variable. Inside one, it stops the pass before the call is
made, and the run is held until a deploy has moved that call into a step.
"""

import inspect
import logging
import re
import site
import sysconfig
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, wraps
from pathlib import Path
from traceback import walk_stack, walk_tb
from types import FrameType, ModuleType
from typing import Any, NoReturn
from urllib.parse import urlsplit

from django.db import connections
from django.db.backends.signals import connection_created

from durable_agent.celery.execution import Execution
from durable_agent.rules import causes
from durable_agent.runs.imports import when_imported
from durable_agent.steps.call import Suspend

log = logging.getLogger(__name__)

# Takes a call's arguments and says what it would do, or gives None if it would only read.
Describe = Callable[..., str | None]

# Modules and functions whose work is not the workflow's, and may be repeated. So may whatever they
# call. A package that also wraps users' functions, as Sentry's does, must not be listed whole.
_NOT_THE_WORKFLOWS = (
    # Logs and traces.
    *("logging.", "structlog._base.", "loguru._handler."),
    *("sentry_sdk.client.", "sentry_sdk.transport.", "opentelemetry.sdk.", "agents.tracing."),
    *("langchain_core.tracers.", "langsmith.client."),
    # Reports of progress, which a result backend may keep in a table.
    *("celery.app.task.update_state.", "celery.app.task.send_event."),
    # Reading the database, which may have to connect, or to drop an expired entry of the cache.
    *("django.db.backends.base.base.connect.", "pymysql.", "mysql."),
    "django.core.cache.backends.db.",
    # An agent opens its MCP sessions on each pass, and they carry its steps' requests.
    *("mcp.", "fastmcp."),
    # A module is imported once in each process.
    "importlib.",
)
_LIBRARIES = (
    *(sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()),
    *(f"{Path(__file__).parents[1]}/", "<frozen "),
)


class SideEffect(BaseException):
    """Not an `Exception`, so that neither the workflow nor a client's retry loop swallows it."""

    def __init__(self, workflow: str, what: str, line: str | None) -> None:
        self.workflow, self.what, self.line = workflow, what, line

    def __str__(self) -> str:
        where = f", at {self.line}" if self.line else ""
        return (
            f"{self.workflow} tried to {self.what} outside a step{where}. It would do that again "
            "on every replay, so it was refused. Move it into a step."
        )

    def suspend(self) -> Suspend:
        """The run is held, and not failed, so a deploy is all that it needs to go on."""
        return Suspend(causes.SIDE_EFFECT(finding=str(self)))


class Watch:
    """One pass of a workflow's function. It keeps the first refusal, even if that was caught."""

    def __init__(self, execution: Execution) -> None:
        self.execution = execution
        self.body = getattr(inspect.unwrap(execution.task.run), "__code__", None)
        self.refused: SideEffect | None = None
        self.is_over = False
        self.has_queried = False  # It may hold a cursor or a lock on Django's connection.

    def run(self) -> Any:
        """Run the function. Its receivers and handlers run outside this, and are not watched."""
        install()
        for connection in connections.all(initialized_only=True):
            _watch_queries(connection)
        try:
            with watched_by(self):
                return self.execution.run()
        except BaseException as error:
            if (refused := self.refused) and not refused.line:
                # It was in a library's thread or task, so only a traceback has the user's line.
                carrier = error if isinstance(error, BaseExceptionGroup) else refused
                refused.line = self._users_line(list(walk_tb(carrier.__traceback__))[::-1])
            raise
        finally:
            self.is_over = True
            if self.refused:
                # If an error leaves `delete()` or the like, Django gives up on the transaction
                # around it, such as a test's. Nothing was written, so that can go on.
                for connection in connections.all(initialized_only=True):
                    connection.needs_rollback = False

    def own_frames(self) -> list[FrameType] | None:
        """The calls that led here, innermost first. None if this is not the function's own work."""
        # Before the function has begun, the caller is `before_start`.
        if self.is_over or not self.execution.has_begun:
            return None
        frames = []
        for frame, _ in walk_stack(inspect.currentframe()):
            code = frame.f_code
            name = f"{frame.f_globals.get('__name__')}.{code.co_name}."
            if name.startswith(_NOT_THE_WORKFLOWS):
                return None
            if code.co_name == "__call__" and frame.f_locals.get("self") is self.execution.task:
                return None  # A base class wraps each pass, as with a lock.
            frames.append(frame)
            if code in (self.body, Watch.run.__code__):
                break
        return frames

    def refuse(self, what: str, frames: list[FrameType]) -> NoReturn:
        line = self._users_line([(frame, frame.f_lineno) for frame in frames])
        refused = SideEffect(self.execution.task.name, what, line)
        self.refused = self.refused or refused
        raise refused

    def _users_line(self, lines: list[tuple[FrameType, int]]) -> str | None:
        """The innermost line in the workflow's own package, or else in anything but a library."""
        package = self.execution.task.__module__.partition(".")[0]
        own, others = [], []
        for frame, number in lines:
            file, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
            if module.partition(".")[0] == package:
                own.append(f"{file}:{number}")
            elif not file.startswith(_LIBRARIES):
                others.append(f"{file}:{number}")
        return next(iter(own + others), None)


_watch: ContextVar[Watch | None] = ContextVar("durable_agent.watch", default=None)


@cache
def report(sentence: str) -> None:
    """Logged once in each process, since every held run meets its refusal again and again."""
    log.error("%s", sentence)


@contextmanager
def watched_by(watch: Watch | None) -> Iterator[None]:
    """With None, side effects are allowed in this block, and in the tasks that it spawns."""
    token = _watch.set(watch)
    try:
        yield
    finally:
        _watch.reset(token)


def guarded(function: Callable[..., Any], describe: Describe) -> Callable[..., Any]:
    """`function`, but refused in a workflow's own function if `describe` names a side effect."""

    def check(watch: Watch, args: Any, kwargs: Any) -> Watch | None:
        if (frames := watch.own_frames()) is None:
            return None
        if what := describe(*args, **kwargs):
            watch.refuse(what, frames)
        return watch

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (watch := _watch.get()) is None:
            return function(*args, **kwargs)
        with watched_by(check(watch, args, kwargs)):
            return function(*args, **kwargs)

    @wraps(function)
    async def async_call(*args: Any, **kwargs: Any) -> Any:
        if (watch := _watch.get()) is None:
            return await function(*args, **kwargs)
        with watched_by(check(watch, args, kwargs)):
            return await function(*args, **kwargs)

    return async_call if inspect.iscoroutinefunction(function) else call


# The database

_COMMENTS_AND_TEXT = re.compile(r"/\*.*?\*/|--[^\n]*|'[^']*'", re.DOTALL)
_WRITE = re.compile(
    r"""(?:^|;)\s*(?:WITH\b.*?[()]\s*)?
    (?:INSERT|UPDATE|DELETE|REPLACE|MERGE|TRUNCATE|CREATE|ALTER|DROP)\s+
    (?:(?:OR|IGNORE|INTO|FROM|TABLE)\s+)*["`]?(\w+)""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)


def _query(execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any) -> Any:
    if watch := _watch.get():
        watch.has_queried = True
        text = sql.as_string(context["connection"].connection) if hasattr(sql, "as_string") else sql
        write = _WRITE.search(_COMMENTS_AND_TEXT.sub(" ", str(text)))
        if write and (frames := watch.own_frames()):
            watch.refuse(f"write to the table {write[1]}", frames)
    return execute(sql, params, many, context)


def _watch_queries(connection: Any, **_: Any) -> None:
    if _query not in connection.execute_wrappers:
        # At the front, because leaving an `execute_wrapper()` block removes the last one.
        connection.execute_wrappers.insert(0, _query)


# Queues, mail and HTTP


def _request(method: str, host: str | None) -> str | None:
    """Describe an HTTP request, or return None if it only reads, which a workflow may do."""
    is_read = method.upper() in ("GET", "HEAD", "OPTIONS")
    return None if is_read else f"send a {method.upper()} request to {host or 'a server'}"


def _http_client(connection: Any, method: str, *_: Any, **__: Any) -> str | None:
    return _request(method, connection.host)


def _httpx(transport: Any, request: Any) -> str | None:
    return _request(request.method, request.url.host)


def _aiohttp(session: Any, method: str, str_or_url: Any, **_: Any) -> str | None:
    return _request(method, urlsplit(str(str_or_url)).hostname)


def _celery(app: Any, name: str, *_: Any, **__: Any) -> str:
    return f"enqueue {name}"


def _django_task(task: Any, /, *_: Any, **__: Any) -> str:
    return f"enqueue {task.module_path}"


def _mail(*_: Any, **__: Any) -> str:
    return "send mail"


# Each request passes through one of these, also on a connection that was kept alive.
_GUARDED: list[tuple[str, str, str, Describe]] = [
    ("celery", "Celery", "send_task", _celery),
    ("django.tasks.base", "Task", "enqueue", _django_task),
    ("django.tasks.base", "Task", "aenqueue", _django_task),
    ("django_tasks.base", "Task", "enqueue", _django_task),
    ("django_tasks.base", "Task", "aenqueue", _django_task),
    ("django.core.mail", "EmailMessage", "send", _mail),
    ("smtplib", "SMTP", "mail", _mail),
    ("http.client", "HTTPConnection", "putrequest", _http_client),  # urllib, requests and boto3.
    ("httpx", "HTTPTransport", "handle_request", _httpx),
    ("httpx", "AsyncHTTPTransport", "handle_async_request", _httpx),
    ("httpx2", "HTTPTransport", "handle_request", _httpx),
    ("httpx2", "AsyncHTTPTransport", "handle_async_request", _httpx),
    ("aiohttp", "ClientSession", "_request", _aiohttp),
]


def _carrying_the_watch(submit: Callable[..., Any]) -> Callable[..., Any]:
    """A pool's threads do not inherit context variables, so the watch is handed to each job."""

    @wraps(submit)
    def carry(pool: Any, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (watch := _watch.get()) and watch.own_frames():
            job = watched_by(watch)(job)
        return submit(pool, job, *args, **kwargs)

    return carry


def _guard(module: ModuleType) -> None:
    for home, name, method, describe in _GUARDED:
        if home == module.__name__:
            with suppress(AttributeError):
                owner = getattr(module, name)
                setattr(owner, method, guarded(getattr(owner, method), describe))


@cache
def install() -> None:
    connection_created.connect(_watch_queries)
    pool: Any = ThreadPoolExecutor
    pool.submit = _carrying_the_watch(pool.submit)
    when_imported({module for module, *_ in _GUARDED}, _guard)
