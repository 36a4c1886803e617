"""One sweep: it takes back what dead workers held, and repeats what the broker lost.

Each function handles one bounded batch and returns its runs. Rows that someone else has locked are
skipped, so any number of sweepers can work at once.
"""

from collections.abc import Callable
from uuid import UUID

from django.db.models import Exists, OuterRef, Q, QuerySet

from durable_agent import db
from durable_agent.celery import wakeups
from durable_agent.evidence import keys
from durable_agent.models import Operation, Run, Step
from durable_agent.rules import causes
from durable_agent.rules.gate import flag_hold
from durable_agent.rules.states import OperationState, Reason, RunState, StepState
from durable_agent.runs import endings, logs
from durable_agent.sends import ledger, limits, outages
from durable_agent.store import holders, transitions
from durable_agent.store.loaded import LoadedRun
from durable_agent.store.transitions import BATCH
from durable_agent.sweeper import notices, reminders

MAX_CRASHES = 3


def sweep(
    tell: Callable[[], None] = notices.tell, could_workers_write: Callable[[], bool] = lambda: True
) -> dict[str, int]:
    """One batch of each kind. Returns how many runs each touched.

    A worker's silence is held against it only if it could have written to the database.
    """
    counts = dict.fromkeys(_KINDS, 0)
    for name, kinds in _KINDS.items():
        if name not in ("expired_leases", "overdue_attempts") or could_workers_write():
            counts[name] = sum(wakeups.announce_each(find()) for find in kinds)
    tell()
    return counts


def has_more(counts: dict[str, int]) -> bool:
    return max(counts.values()) >= BATCH


def take_from_the_dead() -> list[Run]:
    """Take back the runs of processes on this host that have died."""
    if not (here := holders.here()):
        return []
    dead = list(filter(holders.is_dead, set(db.column(_holders, here))))
    return _take_back(Q(state=RunState.RUNNING, holder__in=dead[:BATCH]), "its worker died")


def _holders(here: str) -> QuerySet[Run, str]:
    running = Run.objects.filter(state=RunState.RUNNING, holder__startswith=here)
    return running.values_list("holder", flat=True)


def expire_leases() -> list[Run]:
    expired = Q(state=RunState.RUNNING, lease_until__lt=db.Now())
    return _take_back(expired, "its worker's lease ran out")


def expire_attempts() -> list[Run]:
    """An attempt past its deadline is unknown, even while its worker lives and its body hangs.

    That takes the run from its worker, so the calls of its other branches get their time first.
    """
    return _take_back(
        Q(pk__in=db.column(_runs_with_overdue_calls, limit=BATCH)),
        "its deadline passed",
        is_crash=False,
        only_if=lambda run: _overdue_calls().filter(run=run.id).exists(),
    )


def _overdue_calls() -> QuerySet[Operation]:
    in_flight = Operation.objects.filter(state=OperationState.IN_FLIGHT)
    in_time = in_flight.filter(run=OuterRef("run"), deadline__gte=db.Now())
    return in_flight.filter(~Exists(in_time), deadline__lt=db.Now())


def _runs_with_overdue_calls() -> QuerySet[Operation, UUID]:
    return _overdue_calls().values_list("run_id", flat=True)


def expire_runs() -> list[Run]:
    """Cancel the runs past their deadline, each in its own transaction: it locks children too."""
    overdue, cancelled = Q(deadline_at__lte=db.Now(), finished_at=None), []
    for pk in db.column(transitions.ids_of, overdue, limit=BATCH):
        with transitions.batch(overdue & Q(pk=pk)) as runs:
            for run in runs:
                endings.cancel(run, causes.DEADLINE_PASSED())
                cancelled.append(run.row)
    return cancelled


def wake_due() -> list[Run]:
    """Queue parked runs whose time has come, unless this site would only park them again."""
    reasons = [one for one in Reason if one != Reason.SENDING_CLOSED or not flag_hold()]
    trusted = ~Q(reason=Reason.UNTRUSTED_KEY) | Q(signing_key_id__in=list(keys.trusted()))
    return transitions.queue_batch(Q(reason__in=reasons, due_at__lte=db.Now()) & trusted)


def _take_back(
    which: Q,
    why: str,
    *,
    is_crash: bool = True,
    only_if: Callable[[LoadedRun], bool] = lambda run: True,
) -> list[Run]:
    """Take runs from their workers, and make each call in flight unknown.

    A run is queued again, unless its call needs a person or it keeps crashing.
    """
    with transitions.batch(which) as found:
        runs = list(filter(only_if, found))
        for run in runs:
            lost = [operation.row for operation in ledger.in_flight(run)]
            for call in lost:
                ledger.lose_attempt(run, run.operation(call.id), why)
                running = Step.objects.filter(run=run.id, operation=call, state=StepState.RUNNING)
                running.update(state=StepState.PENDING)
            unknown = [call for call in lost if call.state == OperationState.UNKNOWN]
            if run.row.state != RunState.RUNNING:
                continue
            counts = {"crashes": run.row.crashes + is_crash, "restarts": run.row.restarts + 1}
            stuck = next((call for call in unknown if not call.recoverable), None)
            if stuck and not _has_another_branch(run, stuck):
                transitions.park(run, causes.UNKNOWN_OUTCOME(step=stuck.step_name), **counts)
            elif counts["crashes"] >= MAX_CRASHES and not lost:
                transitions.park(run, causes.CRASH_LOOP(crashes=MAX_CRASHES), **counts)
            else:
                transitions.queue(run, **counts)
    for run in runs:
        if run.row.state == RunState.BLOCKED and (stop := run.row.stop):
            step = run.row.steps.filter(name=stop.params.get("step")).last()
            logs.parked(run.row, stop, logs.Reached(step.name, step.task, step) if step else None)
    return [run.row for run in runs]


def _has_another_branch(run: LoadedRun, call: Operation) -> bool:
    """Whether another step is unfinished. Only a replay can tell if that one may go on."""
    unfinished = Step.objects.filter(run=run.id, state__in=[StepState.PENDING, StepState.RUNNING])
    return unfinished.exclude(operation=call).exists()


_KINDS: dict[str, list[Callable[[], list[Run]]]] = {
    "dead_workers": [take_from_the_dead],
    "expired_leases": [expire_leases],
    "overdue_attempts": [expire_attempts],
    "overdue_runs": [expire_runs],
    "woken": [wake_due, outages.release_held, transitions.wake_awaiting, limits.admit_waiting],
    "reminded": [reminders.remind_queued],
    "unreported": [reminders.remind_unreported],
}
