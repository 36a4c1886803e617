"""`WorkflowTask`: a function that calls steps."""

from collections.abc import Mapping
from typing import Any, NoReturn

from durable_agent.celery import canvas
from durable_agent.errors import Unsupported
from durable_agent.rules.policies import Duration, seconds
from durable_agent.rules.states import Kind
from durable_agent.tasks.base import DurableTask


class WorkflowTask(DurableTask):
    """It is replayed from the top on each resume, and each step that it calls is stored.

    So it reads the ORM, the clock and chance only through steps. Called by another workflow, it is
    a child run. `version` is stored with each run, and `deadline` cancels one that takes longer.
    """

    step_kind = Kind.WORKFLOW
    version: str | int | None = None
    deadline: Duration | None = None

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
