"""Starting a run where Celery would execute tasks in place. It has no hook there, so we patch it.

Celery applies an eager chain or chord one task at a time, so each task would become a run of its
own, and a wait would lose the rest. It calls the task of a map like a function, around the ledger.
And `replace()` would apply the replacement inside a step, whose request is eager. A canvas with no
durable task is left to Celery.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from celery import Celery, Task, states
from celery.canvas import Signature, chord, xmap, xstarmap
from celery.result import AsyncResult

from durable_agent import handles
from durable_agent.celery import canvas, private
from durable_agent.errors import Unsupported
from durable_agent.rules.plan import Plan

Method = Callable[..., Any]


def start_here(plan: Plan, app: Celery, *, throw: bool | None) -> AsyncResult:
    """Start a run that this process works on itself, as `apply()` and eager mode ask."""
    from durable_agent.runs import starting

    run = starting.start(plan, here=True)
    result = handles.LocalResult(run.result_id, backend=handles.backend_of_runs(app), app=app)
    if (app.conf.task_eager_propagates if throw is None else throw) and (
        result.state == states.FAILURE
    ):
        result.maybe_throw()
    return result


def _as_one_run(original: Method) -> Method:
    """Make the `apply` of a canvas start one run for all of it."""

    @wraps(original)
    def apply(self: Signature, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        whole = self
        if (body := options.get("body")) is not None:  # As in chord(header)(body).
            whole = chord(self.tasks, body, app=self.app)
        if not canvas.has_durable_task(whole):
            return original(self, args, kwargs, **options)
        plan = canvas.from_signature(whole, args, kwargs, options)
        return start_here(plan, self.app, throw=options.get("throw"))

    return apply


def _as_child_runs(original: Method) -> Method:
    """Make the `apply_async` of a map start a run with a child for each item."""

    @wraps(original)
    def apply_async(self: Signature, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        from durable_agent.runs import starting

        if not canvas.has_durable_task(self):
            return original(self, args, kwargs, **options)
        if self.app.conf.task_always_eager:
            return self.apply(**options)
        # After a plain task, Celery calls this again if that task is redelivered.
        parent = options.get("parent_id")
        key = f"message:{self.id}:{parent}" if self.id and parent else None
        run = starting.start(canvas.from_signature(self, options=options), key=key)
        return self.app.tasks[self.kwargs["task"]["task"]].AsyncResult(run.result_id)

    return apply_async


def _refused_in_a_run(original: Method) -> Method:
    """Make a method that changes the canvas raise when a step of a run calls it."""

    @wraps(original)
    def change_the_canvas(self: Task, *args: Any, **kwargs: Any) -> Any:
        if self.request.get("durable"):
            raise Unsupported(
                f"{self.name} called {original.__name__}(), but a run's plan is fixed when it "
                "starts. Make that choice in a WorkflowTask."
            )
        return original(self, *args, **kwargs)

    return change_the_canvas


@cache
def install() -> None:
    for kind in (private.Chain, chord, xmap, xstarmap):
        kind.apply = _as_one_run(kind.apply)
    for kind in (xmap, xstarmap):
        kind.apply_async = _as_child_runs(kind.apply_async)
    Task.replace = _refused_in_a_run(Task.replace)
    Task.add_to_chord = _refused_in_a_run(Task.add_to_chord)
