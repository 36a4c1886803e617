"""Time passes by moving every stored time back, so the engine goes on reading its real clock."""

from contextlib import suppress
from datetime import datetime
from typing import Any

from django.apps import apps
from django.db.models import DateTimeField, F, Min, Model, Q, QuerySet

from durable_agent import codec, db
from durable_agent.errors import Unreadable
from durable_agent.models import Attempt, Bucket, Run, Slot
from durable_agent.rules.plan import Plan
from durable_agent.rules.states import PARKED, OperationState, Reason

# SQLite's clock counts milliseconds, so a moment has surely come only this long after it.
TICK = 0.002

# Runs that wait for these reasons poll, since nothing wakes them when the wait is over.
_POLLS = (Reason.HELD, Reason.UNKNOWN_TASK, Reason.UNKNOWN_OUTCOME)
_NOT_BY_THE_CLOCK = (Reason.SENDING_CLOSED, Reason.UNTRUSTED_KEY)
_MOMENTS_IN_PLANS = ("eta", "expires")


def shift(seconds: float) -> None:
    """Let this much time pass for every run. Nothing is woken."""
    for model in apps.get_app_config("durable_agent").get_models():
        if db.column(_keys, model, limit=1):
            age(model._default_manager.all(), seconds)
    timed = Q(plan_json__contains='"eta"') | Q(plan_json__contains='"expires"')
    timed |= Q(plan_json__startswith=codec.NOT_JSON)
    for run in Run.objects.filter(timed, finished_at=None):
        with suppress(Unreadable):
            _age_plan(plan := run.plan, seconds)
            if plan != run.plan:
                Run.objects.filter(pk=run.pk).update(plan_json=plan.dumps(run.pk))


def _keys(model: type[Model]) -> QuerySet[Any, Any]:
    return model._default_manager.order_by().values_list("pk")


def age(rows: QuerySet[Any], seconds: float) -> None:
    times = [field.name for field in rows.model._meta.fields if isinstance(field, DateTimeField)]
    if times:
        rows.update(**{name: db.Later(F(name), -seconds) for name in times})


def until_next_timer() -> float:
    """Seconds until a wait ends, a deadline passes, an attempt settles or a rate has room."""
    timers = Run.objects.filter(state__in=PARKED).exclude(reason__in=_POLLS + _NOT_BY_THE_CLOCK)
    unsettled = Attempt.objects.filter(
        operation__state=OperationState.UNKNOWN, settles_at__gt=db.Now()
    )
    return min(
        until(timers, "due_at"),
        until(Run.objects.filter(finished_at=None), "deadline_at"),
        until(unsettled, "settles_at"),
        until(buckets_in_demand().exclude(per_second=None), "due_at"),
    )


def until_next_poll() -> float:
    return until(Run.objects.filter(state__in=PARKED, reason__in=_POLLS), "due_at")


def until(rows: QuerySet[Any], field: str) -> float:
    """Seconds until the earliest of these times: 0 if it has come, infinity if there is none."""
    found: dict[str, datetime] = rows.aggregate(first=Min(field), now=Min(db.Now()))
    if found["first"] is None:
        return float("inf")
    return max((found["first"] - found["now"]).total_seconds(), 0)


def buckets_in_demand() -> QuerySet[Bucket]:
    return Bucket.objects.filter(pk__in=Slot.objects.filter(lease_token=None).values("bucket_id"))


def _age_plan(plan: Plan, seconds: float) -> None:
    for node in plan.nodes:
        for name in _MOMENTS_IN_PLANS:
            if node.options.get(name):
                node.options[name] -= seconds
        for inner in (*node.branches, *node.callbacks, *node.errbacks):
            _age_plan(inner, seconds)
