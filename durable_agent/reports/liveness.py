"""Whether runs are moving. `fleet.py` says who is alive, and this how long runs wait."""

from dataclasses import dataclass
from datetime import timedelta

from django.db.models import QuerySet

from durable_agent import conf, db
from durable_agent.models import Run
from durable_agent.reports.fleet import Fleet
from durable_agent.reports.viewers import Viewer
from durable_agent.rules.plan import Route
from durable_agent.rules.states import PARKED, Reason, RunState

MAX_LANES = 100  # Each costs a query.
# A run that could move has stalled after this long. A lost wake-up is repeated well before that.
STALL_SECONDS = 60

_WAITS_WITH_A_TIMER = (Reason.TIMER, Reason.RETRY, Reason.EVENT, Reason.APPROVAL)
_OVERDUE = (
    "A timer, a deadline or a lease ran out over a minute ago, and no sweep has moved its run: "
    "look for a transaction that keeps that run locked, and for `Sweeper:` in the workers' logs."
)


@dataclass(frozen=True)
class Queue:
    """A Celery queue for which runs are queued."""

    name: str
    waited: float  # How many seconds its next run has waited.
    is_unread: bool
    is_stalled: bool  # Its workers have nothing else to do, and still do not take its runs.

    @property
    def problem(self) -> str | None:
        if self.is_unread:
            return (
                f"Runs are queued for {self.name!r}, which no live worker consumes: start one "
                "with that queue in --queues, or mend the route."
            )
        waited = timedelta(seconds=int(self.waited))
        finding = f"The next run in the queue {self.name!r} has waited {waited}"
        if self.is_stalled:
            return (
                f"{finding}, though its workers are idle: they are stuck, or hear nothing from "
                "the broker. See their logs, and restart them."
            )
        if self.waited > conf.BACKLOG_SECONDS():
            return f"{finding}: its workers are too few, or their tasks hang."
        return None


@dataclass(frozen=True)
class Liveness:
    fleet: Fleet
    queues: list[Queue]
    has_overdue_runs: bool  # A sweep should have moved them long ago.

    @property
    def worker_problem(self) -> str | None:
        return self.fleet.worker_problem

    @property
    def sweeper_problem(self) -> str | None:
        if self.fleet.is_eager or not (sweepers := self.fleet.sweepers):
            return self.fleet.sweeper_problem
        is_busy = any(sweeper.is_catching_up for sweeper in sweepers)
        return _OVERDUE if self.has_overdue_runs and not is_busy else None

    @property
    def has_stalled_runs(self) -> bool:
        return self.sweeper_problem == _OVERDUE or any(queue.is_stalled for queue in self.queues)

    @property
    def backlog_problems(self) -> list[str]:
        return [queue.problem for queue in self.queues if queue.problem]

    @property
    def problems(self) -> list[str]:
        """Sentences, the worst first. With no worker at all, each queue's would add nothing."""
        found = [self.worker_problem, self.sweeper_problem]
        return [*filter(None, found), *([] if self.worker_problem else self.backlog_problems)]

    def problems_for(self, viewer: Viewer) -> list[str]:
        """The problems. A limited viewer gets no queue names, which may be other tenants'."""
        general = [one for one in (self.worker_problem, self.sweeper_problem) if one]
        if not viewer.is_limited:
            return self.problems
        is_behind = self.backlog_problems and not self.worker_problem
        if is_behind and viewer.limit(Run.objects.filter(state=RunState.QUEUED)).exists():
            general.append("The workers are behind with a queue, so your queued runs may wait.")
        return general


def liveness(fleet: Fleet | None = None) -> Liveness:
    """Three queries, and one for each lane with queued runs, however many runs there are."""
    fleet = fleet or Fleet()
    alive = fleet.workers
    consumed = {name for worker in alive for name in worker.queues}
    idle = consumed - {name for worker in alive if not worker.is_idle for name in worker.queues}
    queues: dict[str, Queue] = {}
    stalled: set[str] = set()
    for waited, route in sorted(_heads(), key=lambda head: head[0]):
        name = route.queue or ""
        # Celery's rate limit keeps a wake-up waiting in a worker that is idle.
        if name in idle and waited > STALL_SECONDS and not route.rate_limited_task:
            stalled.add(name)
        queues[name] = Queue(name, waited, fleet.is_unread(route), name in stalled)
    in_order = [queues[name] for name in sorted(queues)]
    return Liveness(fleet, in_order, _overdue().exists())


def _overdue() -> QuerySet[Run]:
    """A union, so that each part uses its own index."""
    long_ago, runs = db.after(-STALL_SECONDS), Run.objects.only("pk").order_by()
    timers = runs.filter(state__in=PARKED, reason__in=_WAITS_WITH_A_TIMER, due_at__lt=long_ago)
    leases = runs.filter(state=RunState.RUNNING, lease_until__lt=long_ago)
    return timers.union(leases, runs.filter(deadline_at__lt=long_ago, finished_at=None), all=True)


def _heads() -> list[tuple[float, Route]]:
    queued = Run.objects.filter(state=RunState.QUEUED).order_by("lane", "rank", "created_at")
    rows = queued.values_list("lane", "route_json", "queued_at", db.Now())
    heads: list[tuple[float, Route]] = []
    lane = ""
    while len(heads) < MAX_LANES and (row := rows.filter(lane__gt=lane).first()):
        lane, route, since, now = row
        heads.append((max((now - (since or now)).total_seconds(), 0), Route.loads(route)))
    return heads
