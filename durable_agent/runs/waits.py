"""Steps that wait: for a time, for an event, or for a person. And the step that notifies."""

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any, NoReturn

from durable_agent import codec
from durable_agent.codec import Tree, Types
from durable_agent.errors import Conflict
from durable_agent.evidence.hashes import sha256
from durable_agent.models import Event, Step
from durable_agent.rules import causes
from durable_agent.rules.policies import Review
from durable_agent.rules.states import Kind, StepState
from durable_agent.steps import context
from durable_agent.steps.call import Call, Suspend
from durable_agent.steps.spec import StepSpec
from durable_agent.store.connections import CALLERS
from durable_agent.store.loaded import LoadedRun

SLEEP = StepSpec(None, Kind.TIMER, Types("sleep"))
WAIT_FOR = StepSpec(None, Kind.EVENT, Types("wait_for"))
NOTIFY = StepSpec(None, Kind.NOTIFY, Types("notify"))


def sleep(seconds: float, call: Call) -> None:
    if (left := _time_left(call, seconds)) > 0:
        raise Suspend(causes.ASLEEP(duration=seconds).for_seconds(left))
    call.mark_completed("null")
    call.save()


def wait_for(name: str, timeout: float | None, call: Call) -> Tree:
    left = None if timeout is None else _time_left(call, timeout)
    if (
        data_json := call.lease.commit(partial(_take_event, call.step.snapshot(), name))
    ) is not None:
        return codec.loads(data_json)
    if left is not None and left <= 0:
        call.fail(TimeoutError(f"No event named {name!r} came within {timeout:g} s."))
    call.save()
    raise Suspend(causes.EVENT(name=name).for_seconds(left))


def give_up(call: Call) -> NoReturn:
    """Store a wait that nobody awaits any more, so that later steps keep their names."""
    call.save()
    raise Suspend(None)


def notify(deliver: Callable[[], bool], call: Call) -> bool:
    """Deliver an event. It is keyed by this step, so a crash before the checkpoint is harmless."""
    call.lease.flush()
    try:
        with context.inside(call.current(1)):
            is_delivered = CALLERS.run(deliver)
    except Conflict as error:
        call.fail(error)
    call.mark_completed(codec.dumps(is_delivered))
    call.save()
    return is_delivered


def _take_event(step: Step, name: str, run: LoadedRun) -> str | None:
    """Complete the step with the oldest event that came before its timeout."""
    waiting = Event.objects.filter(run=run.id, name_hash=sha256(name), is_taken=False)
    event: Event | None = run.read(waiting.order_by("id").first)
    if event is None or (step.wake_at and event.created_at > step.wake_at):
        return None
    run.change(event, is_taken=True)
    run.save_step(step, state=StepState.COMPLETED, result_json=event.data_json)
    return event.data_json


def approval_spec(kind: Any, title: str, review: Review) -> StepSpec:
    return replace(_approval_of(kind), title=title, review=review)


@lru_cache(maxsize=256)
def _approval_of(kind: Any) -> StepSpec:
    def approve(content: Any) -> Any: ...

    approve.__annotations__ = {"content": kind, "return": kind}
    return StepSpec(None, Kind.APPROVAL, Types("approval", approve))


def _time_left(call: Call, seconds: float) -> float:
    """The seconds left of a wait. Its end is stored at first, so a replay does not move it."""
    step, now = call.step, call.lease.run.now
    if step.wake_at is None:
        step.wake_at = now + timedelta(seconds=min(seconds, 100 * 365 * 86_400))
        call.save()
    return (step.wake_at - now).total_seconds()
