"""What mypy and pyright know of `@StepTask.task`: its options, and the task that it gives.

Nothing here runs. `shared_task(base=...)` cannot keep a function's types, because Python cannot
apply parameters to a class that is itself a type variable. So each base class declares its own
decorator. The declarations hold with and without the package celery-types.
"""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Mapping, Sequence
from datetime import datetime
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    Self,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from celery.canvas import Signature

from durable_agent.handles import RunResult
from durable_agent.rules.policies import Backoff, Duration, Limit, ProviderKey, Review

if TYPE_CHECKING:
    from celery.contrib.django.task import DjangoTask as _CeleryTask
else:
    _CeleryTask = object

P = ParamSpec("P")
T = TypeVar("T")
R_co = TypeVar("R_co", covariant=True)
Base_co = TypeVar("Base_co", covariant=True)

Async: TypeAlias = Coroutine[Any, Any, T]
Option: TypeAlias = Callable[..., Any]


class Calls(Generic[P, R_co]):
    """The ways to call a step. `R_co` is what its function returns, which may be a coroutine."""

    call: _Call[P, R_co]
    acall: _AsyncCall[P, R_co]

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co: ...


class TypedTask(Calls[P, R_co], _CeleryTask):
    """A durable task with its function's parameters and result, as in `TypedTask[[int], str]`.

    It is for annotations only. At run time a task is an instance of its base class.
    """

    name: str
    delay: _Delay[P, R_co]
    apply_async: _Delay[..., R_co]
    apply: _Delay[..., R_co]
    si: _Sign[P, R_co]
    s: _Sign[..., R_co]  # A chain may supply the first arguments, so they cannot be checked.
    signature: _Sign[..., R_co]

    if TYPE_CHECKING:

        def named(self, name: str) -> Calls[P, R_co]: ...
        def run(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
        def delay_on_commit(self, /, *args: P.args, **kwargs: P.kwargs) -> None: ...


if TYPE_CHECKING:
    # The methods that need a task's result, whether or not its function is `async def`. They are
    # classes of their own because, to mypy without celery-types, a task derives from `Any` and so
    # matches every first overload. The second ones annotate `self` too, or mypy would give up
    # wherever a signature holds `Any`.

    class _Call(Generic[P, R_co]):
        @overload
        def __call__(self: _Call[P, Async[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
        @overload
        def __call__(self: _Call[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
        def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    class _AsyncCall(Generic[P, R_co]):
        @overload
        def __call__(
            self: _AsyncCall[P, Async[T]], /, *args: P.args, **kwargs: P.kwargs
        ) -> Async[T]: ...
        @overload
        def __call__(self: _AsyncCall[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Async[T]: ...
        def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    class _Delay(Generic[P, R_co]):
        @overload
        def __call__(
            self: _Delay[P, Async[T]], /, *args: P.args, **kwargs: P.kwargs
        ) -> RunResult[T]: ...
        @overload
        def __call__(self: _Delay[P, T], /, *args: P.args, **kwargs: P.kwargs) -> RunResult[T]: ...
        def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    class _Sign(Generic[P, R_co]):
        @overload
        def __call__(
            self: _Sign[P, Async[T]], /, *args: P.args, **kwargs: P.kwargs
        ) -> Chainable[T]: ...
        @overload
        def __call__(self: _Sign[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Chainable[T]: ...
        def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    class Chainable(Signature[R_co], Generic[R_co]):
        """A signature. With celery-types, mypy takes `a | b` of two of Celery's for a dict."""

        def __or__(self, other: Signature[Any]) -> Chainable[Any]: ...
        def __ror__(self, other: Signature[Any]) -> Chainable[R_co]: ...


class Decorator(Protocol):
    def __call__(self, body: Callable[P, T], /) -> TypedTask[P, T]: ...


class BindingDecorator(Protocol[Base_co]):
    """With `bind=True` the function takes the task first, and its callers do not give that."""

    def __call__(self, body: Callable[Concatenate[Base_co, P], T], /) -> TypedTask[P, T]: ...


# The options. `tests/typed/test_decorator.py` holds them to those that a task accepts at run time.


class CeleryOptions(TypedDict, total=False):
    """Those of Celery's that every kind of durable task takes."""

    name: str
    shared: bool
    lazy: bool
    abstract: bool
    typing: bool
    pydantic: bool
    queue: Any
    exchange: Any
    exchange_type: str
    routing_key: str
    priority: int | None
    expires: float | datetime | None
    rate_limit: str | float | None
    throws: tuple[type[BaseException], ...]
    ignore_result: bool
    store_errors_even_if_ignored: bool
    store_eager_result: bool
    backend: Any
    acks_late: bool
    acks_on_failure: bool
    acks_on_timeout: bool
    acks_on_failure_or_timeout: bool
    reject_on_worker_lost: bool
    retry_on_worker_lost: bool
    Strategy: Any
    Request: Any
    serializer: str
    compression: str | None
    delivery_mode: int | str
    mandatory: bool
    immediate: bool
    shadow_name: Option
    send_events: bool
    resultrepr_maxsize: int
    before_start: Option
    on_success: Option
    on_retry: Option
    on_failure: Option
    after_return: Option


class _EveryStepsOptions(CeleryOptions, total=False):
    retries: Backoff
    limit: Limit | None
    time_limit: float | None
    soft_time_limit: float | None
    max_retries: int | None
    default_retry_delay: float
    autoretry_for: Sequence[type[BaseException]]
    dont_autoretry_for: Sequence[type[BaseException]]
    retry_kwargs: Mapping[str, Any]
    retry_backoff: bool | float
    retry_backoff_max: float
    retry_jitter: bool


class StepOptions(_EveryStepsOptions, total=False):
    atomic: bool


class _LedgerOptions(_EveryStepsOptions, total=False):
    timeout: Duration
    settle: Duration
    errors: Callable[[Any], Any] | None
    ref: Callable[[Any], Any] | None
    channel: str | Option | None
    key: Option | None
    about: Option | None
    volatile: list[str] | tuple[str, ...] | set[str] | frozenset[str]
    provider_key: ProviderKey | Option | None
    lookup: Option | None
    look_for: Option | None
    outcome: Callable[[Any], Any] | None


class PaidOptions(_LedgerOptions, total=False):
    repeat_unknown: int
    as_messages: Option | None


class SendOptions(_LedgerOptions, total=False):
    review: Review | Option | None
    score: Option | None
    preview: Option | None
    precondition: Option | None
    verify: Option | None
    compensate: _CeleryTask | str | None


class WorkflowOptions(CeleryOptions, total=False):
    version: str | int | None
    deadline: Duration | None


# `task` of each base class. They differ only in their options, which `Unpack` cannot take as a
# type variable.


class DeclaresSteps:
    if TYPE_CHECKING:

        @overload
        @classmethod
        def task(
            cls, body: Callable[P, T], /, **options: Unpack[StepOptions]
        ) -> TypedTask[P, T]: ...
        @overload
        @classmethod
        def task(
            cls, *, bind: Literal[False] = False, **options: Unpack[StepOptions]
        ) -> Decorator: ...
        @overload
        @classmethod
        def task(
            cls, *, bind: Literal[True], **options: Unpack[StepOptions]
        ) -> BindingDecorator[Self]: ...
        @classmethod
        def task(cls, *args: Any, **options: Any) -> Any: ...


class DeclaresPaidCalls:
    if TYPE_CHECKING:

        @overload
        @classmethod
        def task(
            cls, body: Callable[P, T], /, **options: Unpack[PaidOptions]
        ) -> TypedTask[P, T]: ...
        @overload
        @classmethod
        def task(
            cls, *, bind: Literal[False] = False, **options: Unpack[PaidOptions]
        ) -> Decorator: ...
        @overload
        @classmethod
        def task(
            cls, *, bind: Literal[True], **options: Unpack[PaidOptions]
        ) -> BindingDecorator[Self]: ...
        @classmethod
        def task(cls, *args: Any, **options: Any) -> Any: ...


class DeclaresSends:
    if TYPE_CHECKING:

        @overload
        @classmethod
        def task(
            cls, body: Callable[P, T], /, **options: Unpack[SendOptions]
        ) -> TypedTask[P, T]: ...
        @overload
        @classmethod
        def task(
            cls, *, bind: Literal[False] = False, **options: Unpack[SendOptions]
        ) -> Decorator: ...
        @overload
        @classmethod
        def task(
            cls, *, bind: Literal[True], **options: Unpack[SendOptions]
        ) -> BindingDecorator[Self]: ...
        @classmethod
        def task(cls, *args: Any, **options: Any) -> Any: ...


class DeclaresWorkflows:
    if TYPE_CHECKING:

        @overload
        @classmethod
        def task(
            cls, body: Callable[P, T], /, **options: Unpack[WorkflowOptions]
        ) -> TypedTask[P, T]: ...
        @overload
        @classmethod
        def task(
            cls, *, bind: Literal[False] = False, **options: Unpack[WorkflowOptions]
        ) -> Decorator: ...
        @overload
        @classmethod
        def task(
            cls, *, bind: Literal[True], **options: Unpack[WorkflowOptions]
        ) -> BindingDecorator[Self]: ...
        @classmethod
        def task(cls, *args: Any, **options: Any) -> Any: ...
