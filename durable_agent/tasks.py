"""The base classes of durable tasks. Each call of such a task goes through a run.

`.delay()` stores a run instead of publishing the task's own message, and a worker then executes the
function as a step of that run. `runs` is imported inside methods, because these classes must be
importable before Django has loaded its models.
"""

import inspect
from collections.abc import Awaitable, Coroutine, Mapping, Sequence
from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, cast

from asgiref.sync import async_to_sync, sync_to_async
from celery import Celery, Task, current_app, shared_task
from celery.backends.base import DisabledBackend
from celery.contrib.django.task import DjangoTask
from celery.exceptions import Ignore, Retry
from celery.result import AsyncResult
from django.core.exceptions import ImproperlyConfigured
from django.utils.functional import cached_property

from durable_agent import eager, handles, typed
from durable_agent.celery import canvas, event_loops, headers, options, private, requests
from durable_agent.celery.routing import ROUTE_OPTIONS
from durable_agent.errors import InvalidValue, Unsupported
from durable_agent.rules.http import http_errors
from durable_agent.rules.policies import (
    DEFAULT_RETRIES,
    DEFAULT_SETTLE,
    Backoff,
    Duration,
    Limit,
    ProviderKey,
    Review,
    seconds,
)
from durable_agent.rules.states import Kind
from durable_agent.steps import context
from durable_agent.steps.spec import StepSpec
from durable_agent.typed import Option


class TaskClassFallback:
    """Falls back on the methods of the app's `task_cls`, which `base=` replaces.

    A library that brings its own task class calls that class's methods from its signal receivers.
    Without this, the receiver of tenant-schemas-celery would fail on our tasks, and Celery would go
    on to run them in the public schema.
    """

    if not TYPE_CHECKING:  # Or a type checker would accept any attribute.

        def __getattr__(self, name: str) -> Any:
            usual = app.Task if (app := private.bound_app(self)) else Task
            found = next((vars(one)[name] for one in usual.__mro__ if name in vars(one)), None)
            if isinstance(found, FunctionType | classmethod | staticmethod):
                return found.__get__(self, usual)
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


class DurableTask(TaskClassFallback, DjangoTask):
    """What the four public base classes share. A task is never based on it directly."""

    step_kind: ClassVar[Kind]

    # A plain message only inserts a run, which is safe to repeat, so it is acknowledged after.
    acks_late = True
    reject_on_worker_lost = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Wrap each subclass's `__call__`, so that no call reaches the function around its run.

        The engine's own call goes through. One from a workflow becomes a step, and any other is
        checked by `_check_call`. The outermost class does this, since a mixin's `__call__` may
        never call `super()`.
        """
        super().__init_subclass__(**kwargs)
        own = vars(cls).get("__call__")

        def guarded(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if type(self) is cls:
                execution = self.request.get("durable")
                if execution and not execution.has_begun:
                    execution.has_begun = True
                elif context.flow():
                    return self._call_from_workflow(args, kwargs, None)
                else:
                    self._check_call(args, kwargs)
            return own(self, *args, **kwargs) if own else super(cls, self).__call__(*args, **kwargs)

        # Tells `Execution` that it may skip this wrapper. A flag would be copied by `wraps`.
        vars(guarded)["only_guards"] = None if own else guarded
        vars(guarded)["guarded_call"] = own  # Its signature says what callers may give.
        cls.__call__ = guarded

    if not TYPE_CHECKING:  # Each base class declares it with its own options, in `typed`.

        @classmethod
        def task(cls, body: Any = None, /, **options: Any) -> Any:
            """Decorate a function as a task of this class, with or without options.

            It is Celery's `shared_task(base=cls)`, but a type checker keeps the function's types
            and checks the options.
            """
            if "base" in options:
                raise ImproperlyConfigured(
                    f"{cls.__name__}.task was given base=, but {cls.__name__} is the base. "
                    "Remove it, or call task() on the other class."
                )
            if body is not None and not callable(body):
                raise ImproperlyConfigured(
                    f"{cls.__name__}.task was given {body!r}. Give options as keywords."
                )
            decorate = shared_task(base=cls, **options)
            return decorate if body is None else decorate(body)

    @classmethod
    def on_bound(cls, app: Celery) -> None:
        """Celery calls this when the task is defined, so a wrong option fails at import."""
        if cls.name or cls.run is not Task.run:  # A task, and not a base class.
            options.read(cls, cls.step_kind)
        cls.track_started = False  # Or a redelivered message could overwrite the run's result.

    @cached_property
    def step_spec(self) -> StepSpec:
        """The task as the engine sees it. Built on first use, when annotations can be resolved."""
        return options.describe(self, self.step_kind)

    @property
    def request(self) -> Any:
        return requests.of(self) or super().request

    def apply_async(
        self, args: Any = None, kwargs: Any = None, *positional: Any, **settings: Any
    ) -> AsyncResult:
        """Start a run of this task, and of the chain that Celery passes along with it."""
        from durable_agent.runs import starting

        settings.update(
            zip(("task_id", "producer", "link", "link_error"), positional, strict=False)
        )
        publish = super().apply_async
        if headers.is_a_probe(settings.get("task_id")):
            return publish(args, kwargs, **settings)
        if self.app.conf.task_always_eager:
            return self.apply(args, kwargs, **settings)
        if _continues_a_plain_chain(settings):
            plan, key, error = canvas.from_handover(self, args, kwargs, settings)
            starting.adopt(plan, key, error, publish=publish)
            return self.AsyncResult(settings["task_id"])
        run = starting.start(canvas.from_call(self, args, kwargs, settings), publish=publish)
        return self.AsyncResult(run.result_id)

    def apply(self, args: Any = None, kwargs: Any = None, **settings: Any) -> AsyncResult:
        """Start a run in this process: on commit, and up to its first wait."""
        if headers.is_a_probe(settings.get("task_id")):
            return self.AsyncResult(settings["task_id"])
        plan = canvas.from_call(self, args, kwargs, settings)
        return eager.start_here(plan, self.app, throw=settings.get("throw"))

    def delay_on_commit(self, *args: Any, **kwargs: Any) -> None:
        event_loops.blocking(partial(super().delay_on_commit, *args, **kwargs))

    def apply_async_on_commit(self, *args: Any, **kwargs: Any) -> None:
        event_loops.blocking(partial(super().apply_async_on_commit, *args, **kwargs))

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call this step from plain code, even if its function is `async def`."""
        return _Caller(self).call(*args, **kwargs)

    def acall(self, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        """Call this step from async code, even if its function is a plain `def`."""
        return _Caller(self).acall(*args, **kwargs)

    def named(self, name: str) -> "_Caller":
        """In a workflow, call this step under a name that survives its renaming or moving."""
        from durable_agent.runs import workflow_calls

        if "#" in workflow_calls.check_name(name, "A step"):
            raise InvalidValue(f"The step name {name!r} holds a #, which counts repeats. Drop it.")
        return _Caller(self, name)

    def _call_from_workflow(self, args: Any, kwargs: Any, name: str | None) -> Any:
        from durable_agent.runs import workflow_calls

        return workflow_calls.step(self.step_spec, args, kwargs, name)

    def _check_call(self, args: Any, kwargs: Any) -> None:
        """Deal with a call that came from neither the engine nor a workflow.

        A plain Celery message becomes a run, and Celery is told to ignore it. A paid call or a send
        that is called like a function is refused. This returns only for a `StepTask`.
        """
        from durable_agent.runs import starting

        request = self.request
        if not request.called_directly and not request.get("durable"):
            # A plain message. The run takes over its chain, and reports the result.
            if not headers.is_a_probe(request.id):
                starting.adopt_message(*canvas.from_message(self, args, kwargs))
            raise Ignore
        if self.step_kind != Kind.STEP:
            raise Unsupported(
                f"{self.name} was called directly, which would go around the ledger. "
                "Start it with .delay(), or make it a step of a chain or a workflow."
            )

    def retry(self, *args: Any, **kwargs: Any) -> Retry:
        """As Celery's, but the run waits in the database, and the ledger has the last word."""
        request = self.request
        if (execution := request.get("durable")) is None:
            return super().retry(*args, **kwargs)
        if moved := [name for name in ROUTE_OPTIONS if kwargs.get(name) is not None]:
            raise Unsupported(
                f"{self.name} called retry() with {moved[0]}=, but a step keeps its route. "
                "Leave it out, or catch the error in a workflow and call another step."
            )
        was_eager, request.is_eager = request.is_eager, True  # An eager retry publishes nothing.
        try:
            return super().retry(*args, **kwargs)
        except Exception as error:
            execution.is_out_of_retries = not isinstance(error, Retry)
            raise
        finally:
            request.is_eager = was_eager

    def replace(self, sig: Any) -> NoReturn:
        raise Unsupported(
            f"{self.name} called replace(), but a run's plan is fixed when it starts. "
            "Start the other task with .delay(), or make it a step of the chain."
        )

    def AsyncResult(self, task_id: str, **kwargs: Any) -> AsyncResult:
        backend = self.backend
        if isinstance(backend, DisabledBackend):
            backend = handles.backend_of_runs(self.app)
        return handles.RunResult(task_id, backend=backend, app=self.app, **kwargs)


class _Caller:
    """Calls a task as a step, under a name of its own if it has one.

    In a workflow, what `step(...)` gives depends on the caller: a result in plain code, and a
    coroutine in async code. A type checker can only go by the step's function. `call` and `acall`
    say which of the two the caller wants, so their types are right for any step.
    """

    def __init__(self, task: DurableTask, name: str | None = None) -> None:
        self._task, self._name = task, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if context.flow():
            return self._task._call_from_workflow(args, kwargs, self._name)
        return self._task(*args, **kwargs)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if event_loops.is_running():
            raise Unsupported(
                f"call() of {self._task.name} was used in async code, which it would block. "
                "Await acall() instead."
            )
        result = self(*args, **kwargs)
        return async_to_sync(_awaited)(result) if inspect.iscoroutine(result) else result

    def acall(self, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        if context.flow() and event_loops.is_running():
            # At once, and not when it is awaited: steps begin in the order of their calls.
            return cast(Coroutine[Any, Any, Any], self(*args, **kwargs))
        return self._call_when_awaited(args, kwargs)

    async def _call_when_awaited(self, args: Any, kwargs: Any) -> Any:
        if context.flow():
            return await self(*args, **kwargs)
        result = await sync_to_async(self.__call__)(*args, **kwargs)
        return await result if inspect.iscoroutine(result) else result


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _continues_a_plain_chain(settings: dict[str, Any]) -> bool:
    """Whether Celery is passing a plain task's result on to this task.

    It does that again if the plain task is redelivered, so the run needs a key against doubles.
    """
    request = getattr(current_app.current_worker_task, "request", None)
    if request is None or request.get("durable") or not settings.get("task_id"):
        return False
    return bool(settings.get("parent_id") == request.id)


class _Step(DurableTask):
    retries: Backoff = DEFAULT_RETRIES
    """How often to try the step, and how long to wait between tries.

    The default is `Backoff(patience=timedelta(days=1))`: five tries, and a day in an outage.
    """

    limit: Limit | None = None
    """How many of this step may run at once, or start in a second, across all workers."""


class StepTask(_Step, typed.DeclaresSteps):
    """A step that is free to repeat. Its result is stored once, and it runs again after a crash.

    Called outside a workflow, it is a plain function.
    """

    step_kind = Kind.STEP
    atomic: bool = False
    """Whether the body's writes to the runs' database commit together with its checkpoint.

    They then happen once, unless a revision runs the step again.
    """


class _LedgerTask(_Step):
    """The options of a task whose every call is recorded in the ledger before it is made."""

    timeout: Duration
    settle: Duration = DEFAULT_SETTLE
    """How long after its `timeout` a call may still take effect. The default is 60 seconds.

    Until then, a lookup's `Absent()` does not count and a resend is refused.
    """

    errors: Option | None = None
    """A function from an exception of the body to what it proves, such as `http_errors`.

    It returns `NotSent`, `Refused`, or `None` for an unknown outcome. Without it, only a body that
    raises one of those two itself proves that the call had no effect. An `ExceptionGroup` of them
    proves nothing.
    """

    ref: Option | None = None
    """A function from the result to the provider's id for the effect.

    Without it, or if it raises, each success counts as an effect of its own until a real id is
    found. Under one `provider_key`, they all count as the same effect.
    """

    channel: str | Option | None = None
    """The name under which calls are paused together, or a function that gives it.

    The default is the task's name.
    """

    key: Option | None = None
    """A function that gives the call's business key, such as `"refund:42"`.

    All the runs and tasks of a tenant share one operation for each key.
    """

    about: Option | None = None
    """A function that gives whom the call concerns, such as its recipients, or `None`.

    They are added to the run's `about`, so that search and erasure find it.
    """

    volatile: Sequence[str] = ()
    """The names of arguments that may differ on a replay, or between two runs with one `key`.

    An approval still covers them, and every attempt sends the values that were stored first.
    """

    provider_key: ProviderKey | Option | None = None
    """Declares that the provider de-duplicates, so that an unknown call may be repeated.

    It is a `ProviderKey`, or a function that gives one or `None`. The body must pass
    `current().idempotency_key` to the provider.
    """

    lookup: Option | None = None
    """A function that asks the provider what happened, when an outcome is unknown.

    It returns a `Found` or a list of them, `Absent()`, or `None` if it cannot tell.
    """

    look_for: Option | None = None
    """A function that says what a person should search for, when an outcome is unknown.

    It returns labels and values, such as `{"Charge": charge_id}`. The process that shows the page
    calls it, and `current().idempotency_key` is then the last attempt's.
    """

    outcome: Option | None = None
    """A function from the result to whether this is the effect that was meant.

    If it returns something false or raises, the run blocks as `wrong_outcome`.
    """


class PaidTask(_LedgerTask, typed.DeclaresPaidCalls):
    """One call that costs money to repeat. It is recorded in the ledger before it is made.

    After a crash in its body the outcome is unknown, and the call is repeated only if its options
    or a person allow that. Called directly outside a workflow, it raises `Unsupported`.
    """

    step_kind = Kind.PAID
    timeout: Duration = 600
    """After this long the attempt counts as unknown. The body is not interrupted."""

    errors: Option | None = staticmethod(http_errors)
    """A paid call classifies its errors with `http_errors`, unless you give another function."""

    repeat_unknown: int = 0
    """How many unknown outcomes may be paid for again without asking a person."""

    as_messages: Option | None = None
    """A function that gives the call's chat messages, for the admin's Conversation tab.

    The page calls it, so it must read nothing but its arguments.
    """


class SendTask(_LedgerTask, typed.DeclaresSends):
    """One call that changes the world. It needs `SEND_ENABLED` and an approval of its content.

    After a crash in its body the outcome is unknown, and the call is repeated only if its options
    or a person allow that. Called directly outside a workflow, it raises `Unsupported`.
    """

    step_kind = Kind.SEND
    timeout: Duration = 60
    """After this long the attempt counts as unknown. The body is not interrupted."""

    review: Review | Option | None = Review()
    """Who must approve: a `Review`, `None` to waive review, or a function that gives either.

    The function is asked again after an edit and before each attempt, so it can read a running
    total.
    """

    score: Option | None = None
    """A function that gives a confidence from 0 to 1, or `UNSCORED`. No score approves anything.

    A low or failed score makes the review careful, even where review is waived: the approval comes
    first in the queue, and needs a note.
    """

    preview: Option | None = None
    """A function that gives what else the reviewer should see, such as the current balance.

    The approval covers it. If it gives something else at the moment of sending, review opens again.
    """

    precondition: Option | None = None
    """A function that says whether the send is still wanted.

    It is asked before review opens, when the run is notified, and before each attempt. If it
    returns something false, the approval is void and the send raises `Stale`. To tell reviewers
    why, raise `Stale` with the reason.
    """

    verify: Option | None = None
    """A function that checks the sender's identity or set-up, before each attempt.

    If it raises or returns `False`, the run waits as `held` and asks again every 15 seconds. What
    it returns goes into the receipt, so keep addresses and secrets out of that.
    """

    compensate: "Task | str | None" = None
    """A `SendTask`, or its name, that takes the id of an effect of this one and undoes it."""


class WorkflowTask(DurableTask, typed.DeclaresWorkflows):
    """A function that calls steps. It is replayed after each wait, and stored steps are skipped.

    So it must read the clock, chance and anything that may change only through steps. Called by
    another workflow, it is a child run. Called directly, it raises `Unsupported`.
    """

    step_kind = Kind.WORKFLOW
    version: str | int | None = None
    """The version of this code. Each run keeps the one that it started under.

    A worker leaves the runs of a later version to a worker that has the new code. Numbers, such as
    `2` or `"1.10.0"`, and dates have an order. Other text has none, so the worker guesses: a
    version is later if the run started after the worker did, and none of the task's last 100 runs
    before that had it. A guess holds a run for ten minutes at most.
    """

    deadline: Duration | None = None
    """A run is cancelled if it has not ended this long after its start."""

    def options_of_a_run(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """What a run keeps of this workflow as it is when the run starts."""
        for name in ("time_limit", "soft_time_limit"):
            if (given.get(name) or getattr(self, name)) not in (
                None,
                self.app.conf[f"task_{name}"],
            ):
                raise Unsupported(
                    f"{self.name} has a {name}, but a workflow spans many messages. "
                    "Give it deadline=, or put the limit on its steps."
                )
        deadline = None if self.deadline is None else seconds(self.deadline)
        kept = {"version": self.version, "deadline": deadline}
        return {name: value for name, value in kept.items() if value is not None}

    def retry(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported(
            f"{self.name} called retry(), but a workflow would only replay the same steps. "
            "Call sleep() and the step again, in a loop."
        )

    def _call_from_workflow(self, args: Any, kwargs: Any, name: str | None) -> Any:
        from durable_agent.runs import workflow_calls

        return workflow_calls.child(canvas.from_signature(self.s(*args, **kwargs)), name)
