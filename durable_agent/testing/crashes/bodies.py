"""What really became of one execution, whatever the engine got to store of it."""

from dataclasses import dataclass
from typing import Any, Self
from uuid import UUID

from durable_agent.celery.execution import Execution
from durable_agent.models import Attempt, Step
from durable_agent.rules.states import StepState
from durable_agent.steps.spec import StepSpec, find_spec


@dataclass
class Body:
    task: str
    run_id: UUID
    step: str
    operation_id: UUID | None
    attempt: int
    failures: int  # How often its step had failed before this execution.
    has_run: bool = False
    value: Any = None
    error: Exception | None = None

    @classmethod
    def of(cls, execution: Execution) -> Self:
        at, failures = execution.current, execution.request.retries
        return cls(execution.task.name, at.run_id, at.step, at.operation_id, at.attempt, failures)

    @classmethod
    def announced_in(cls, run_id: UUID) -> list[Self]:
        """Return the run's executions that have a stored intent, but no stored outcome."""
        rows = Step.objects.filter(run=run_id, state=StepState.RUNNING)
        return [cls(r.task, run_id, r.name, r.operation_id, r.attempts, r.failures) for r in rows]

    @property
    def spec(self) -> StepSpec:
        spec = find_spec(self.task)
        assert spec is not None
        return spec

    @property
    def has_returned(self) -> bool:
        return self.has_run and self.error is None

    @property
    def is_stored(self) -> bool:
        if self.operation_id:
            attempts = Attempt.objects.filter(operation=self.operation_id, number=self.attempt)
            return attempts.exclude(reported="").exists()
        row = Step.objects.filter(run=self.run_id, name=self.step).last()
        if row is None:
            return False
        return row.state == StepState.COMPLETED or row.failures > self.failures
