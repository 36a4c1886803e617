"""One step of a claimed run, and the ways in which it can stop that run."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

from durable_agent.models import Step
from durable_agent.rules import causes
from durable_agent.rules.causes import Stop
from durable_agent.rules.failures import Failure
from durable_agent.rules.plan import Plan, PlanNode, Route
from durable_agent.rules.states import StepState
from durable_agent.steps import context, option_errors
from durable_agent.steps.context import Current
from durable_agent.steps.spec import StepSpec
from durable_agent.steps.turns import Turn
from durable_agent.store.leases import Lease
from durable_agent.store.loaded import LoadedRun
from durable_agent.store.loaded_operation import LoadedOperation


class Suspend(BaseException):
    """The run stops here for now. Not an `Exception`, so that no body swallows it.

    With no `stop` it is queued again. `destination` is its next step and that step's route, if it
    must go on somewhere else.
    """

    def __init__(self, stop: Stop | None, destination: tuple[str, Route] | None = None) -> None:
        self.stop, self.destination = stop, destination


class StepFailed(Exception):
    """A step's final error, whether it was raised just now or found stored."""

    def __init__(self, step: str, failure: Failure, stop: Stop | None = None) -> None:
        """`stop` says why the run ends, where the error alone would not tell."""
        self.step, self.failure, self.stop = step, failure, stop
        #: Steps of other branches that failed with it. A resume tries those again too.
        self.others: list[str] = []


@dataclass
class Call:
    """What the code that performs one step needs: the lease, the task, its arguments and row."""

    lease: Lease
    spec: StepSpec
    node: PlanNode
    step: Step
    route: Route
    root_id: str
    parent_id: str | None
    version: Any = None
    is_new: bool = False  # Its step has no row yet.
    is_local: bool = False  # It runs in its starter's process, as in eager mode.
    is_live: bool = False  # It is a model call in a workflow's `with live():`.
    is_first_since_claim: bool = False
    may_close_connections: bool = False
    replacing: Step | None = None  # The fan-out whose place it takes, after a revision.
    predecessors: int = 0  # How many steps of its name revisions have set aside.
    # Called before the body starts a run. It raises if the replay has skipped an earlier call.
    guard_start: Callable[[Plan], None] | None = None
    retries: int = 0
    turn: Turn | None = None  # Its share of the engine in a workflow. None in a chain.

    @property
    def operation(self) -> LoadedOperation:
        assert self.step.operation_id is not None
        return self.lease.run.operation(self.step.operation_id)

    def current(self, attempt: int) -> Current:
        """What `durable_agent.current()` gives the user's code."""
        step, run = self.step, self.lease.run.row
        current = Current(run.id, step.name, attempt, run.signing_key_id, step.operation_id)
        current.version, current.position = self.version, step.position
        current.predecessors, current.guard_start = self.predecessors, self.guard_start
        current.lease = self.lease
        return current

    def asking(
        self, option: str, attempt: int = 1, *, only_if: bool = True
    ) -> AbstractContextManager[None]:
        """A context for calling a task's option, such as `preview`. An error holds the run."""
        return self._asking(option, attempt) if only_if else nullcontext()

    @contextmanager
    def _asking(self, option: str, attempt: int) -> Iterator[None]:
        self.lease.flush()
        try:
            with context.inside(self.current(attempt)):
                yield
        except Exception as error:
            self.lease.callers.close_broken()
            option_errors.report(self.lease.run_id, f"{option}= of {self.step.task}", error)
            finding = f"{type(error).__name__}: {error}"
            stop = causes.OPTION_FAILED(step=self.step.name, option=option, finding=finding)
            raise Suspend(stop) from None

    def tidy_connections(self, *, keep_for: float = 0.0) -> None:
        """Before a body, close the connections that earlier steps opened, as Celery would.

        One that is due for closing stays open for `keep_for` seconds more, so that quick steps in a
        row do not each reconnect.
        """
        if self.may_close_connections:
            self.lease.callers.tidy(keep_for=keep_for)

    def save(self, also: Callable[[LoadedRun], None] | None = None) -> None:
        """Checkpoint the step as it is now. It is committed before the user's code next runs."""
        step = self.step.snapshot()

        def decide(run: LoadedRun) -> None:
            run.save_step(step)
            if also:
                also(run)

        self.lease.commit_later(decide)

    def mark_completed(self, result_json: str) -> None:
        """The error of an earlier attempt stays in the row, as the step's `earlier_error`."""
        self.step.state, self.step.result_json = StepState.COMPLETED, result_json

    def store_failure(
        self, failure: Failure, also: Callable[[LoadedRun], None] | None = None
    ) -> StepFailed:
        self.step.state, self.step.error_json = StepState.FAILED, failure.dumps()
        self.save(also)
        return StepFailed(self.step.name, failure)

    def fail(self, error: Exception) -> NoReturn:
        raise self.store_failure(Failure.of(error))

    def retry_after(self, delay: float, failure: Failure | None) -> Suspend:
        error = failure.name if failure else "an error"
        stop = causes.RETRY(step=self.step.name, error=error, delay=delay)
        return Suspend(stop.for_seconds(delay))
