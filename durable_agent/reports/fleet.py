"""What the workers' signs of life say: who is there to move a run, and whether they may send.

A page or a command runs in another process than the workers, perhaps with other settings. So all
that it says about them comes from what they have reported.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from celery import current_app
from django.utils.functional import cached_property

from durable_agent import db
from durable_agent.models import Run, Worker
from durable_agent.rules import causes, gate
from durable_agent.rules.plan import Route
from durable_agent.rules.states import Reason, RunState
from durable_agent.store import holders

#: What `Fleet.obstacle` reads of a run.
COLUMNS = ("state", "reason", "due_at", "route_json", "holder", "lease_until")

_WAITS_FOR_AN_ANSWER = (Reason.APPROVAL, Reason.EVENT)


@dataclass(frozen=True)
class Flag:
    """What `SEND_ENABLED` is on the workers, whose setting is the one that counts."""

    state: Literal["open", "closed", "mixed", "unknown"]
    sentence: str
    #: What the workers have or, if the state is unknown, what the sentence goes by.
    values: frozenset[str]

    @property
    def lets_sends_go(self) -> bool:
        return gate.OPEN in self.values

    @property
    def warning(self) -> str | None:
        return None if self.values == {gate.OPEN} else self.sentence


class Fleet:
    """The workers. It reads them once, when first asked, so make one for each page or answer."""

    def __init__(self) -> None:
        # Runs then execute in the process that starts them, and need no worker.
        self.is_eager = bool(current_app.conf.task_always_eager)

    @cached_property
    def _reported(self) -> list[Worker]:
        """Every worker's row. Those of dead workers stay until a live one reports."""
        rows: Any = Worker.objects.order_by("hostname")
        return list(rows.annotate(now=db.Now()))

    @cached_property
    def _now(self) -> datetime:
        """The database's clock, by which leases run out."""
        clock = Run.objects.values_list(db.Now(), flat=True)
        return self._reported[0].now if self._reported else clock[0]

    @cached_property
    def workers(self) -> list[Worker]:
        return [worker for worker in self._reported if worker.alive_until > worker.now]

    @property
    def consumers(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.queues]

    @property
    def sweepers(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.is_sweeping]

    @property
    def worker_problem(self) -> str | None:
        if self.is_eager or self.consumers:
            return None
        if self.workers:
            return "No worker is connected to the broker, so no run moves: check the broker."
        return "No worker is alive, so no run moves: start `celery worker`."

    @property
    def sweeper_problem(self) -> str | None:
        if self.is_eager or self.sweepers:
            return None
        fix = "see `Sweeper:` in the workers' logs" if self.workers else "each worker starts one"
        return f"No sweeper is alive, so no timer fires and no crashed run is recovered: {fix}."

    @property
    def why_no_wait_ends(self) -> str | None:
        """A wait that ends by itself needs a sweeper to notice that, and a worker to go on."""
        if self.is_eager and not self.sweepers:
            return "Eager mode has no sweeper, so no timer fires: run `manage.py durable sweep`."
        return self.worker_problem or self.sweeper_problem

    def is_unread(self, route: Route) -> bool:
        """Whether no live worker consumes the queue. False if the broker may route it elsewhere."""
        is_consumed = any(route.queue in worker.queues for worker in self.workers)
        return not (is_consumed or route.exchange or route.routing_key)

    def obstacle(self, run: Run) -> str | None:
        """Why a run that should go on by itself does not. None if it does, or is not meant to."""
        if run.state == RunState.RUNNING:
            return self._why_unattended(run)
        if run.state == RunState.QUEUED:
            return self.worker_problem or self._why_unread(run)
        is_waiting = run.state == RunState.WAITING and run.reason not in _WAITS_FOR_AN_ANSWER
        if is_waiting or (run.reason == Reason.UNKNOWN_OUTCOME and run.due_at):  # For its lookup.
            return self.why_no_wait_ends or self._why_unread(run)
        return None

    def _why_unread(self, run: Run) -> str | None:
        if self.is_eager or not self.is_unread(route := Route.loads(run.route_json)):
            return None
        return f"No live worker consumes its queue {route.queue!r}: start one with it in --queues."

    def _why_unattended(self, run: Run) -> str | None:
        """Why nobody is working on a run that is `running`, or None if somebody is.

        The death of a process on this host is seen at once, and any other's when its lease runs
        out.
        """
        is_here = bool(holders.here()) and run.holder.startswith(holders.here())
        if is_here and holders.is_dead(run.holder):
            finding = "Its worker died."
        elif run.lease_until and run.lease_until < self._now:
            finding = "Its worker died or hangs, and its lease has run out."
        else:  # One that is shutting down consumes no queue, and is still at work.
            return None if is_here or self.workers else self.worker_problem
        return f"{finding} {self.why_no_wait_ends or 'It waits for a sweeper to take it back.'}"

    @cached_property
    def flag(self) -> Flag:
        if self.is_eager:
            return _agreed(gate.flag_here())
        reported = [worker.send_enabled for worker in self.consumers or self.workers]
        values = frozenset(filter(None, reported))
        if not reported or None in reported:
            return self._unknown_flag()
        if gate.OPEN not in values or values == {gate.OPEN}:
            return _agreed(*values)
        return Flag(
            "mixed",
            f"The workers disagree: {_setting_is(gate.OPEN)} on {reported.count(gate.OPEN)} of "
            f"{len(reported)}, and {' or '.join(sorted(values - {gate.OPEN}))} on the rest. "
            "Sends still leave through those that have True.",
            values,
        )

    def _unknown_flag(self) -> Flag:
        why = "A worker is too old" if self.workers else "No worker is alive"
        last = max(self._reported, key=lambda worker: worker.alive_until, default=None)
        if last and last.send_enabled and not self.workers:
            where, value = "In the last one's settings", last.send_enabled
        else:
            where, value = "In this process", gate.flag_here()
        advice = "" if value == gate.OPEN else ", and only True opens it"
        sentence = f"{why} to say whether sending is open. {where}, {_setting_is(value)}{advice}."
        return Flag("unknown", sentence, frozenset([value]))


def _agreed(*values: str) -> Flag:
    if gate.OPEN in values:
        return Flag("open", "Sending is open.", frozenset(values))
    closed = causes.SENDING_CLOSED(found=" or ".join(sorted(values)))
    return Flag("closed", closed.detail, frozenset(values))


def _setting_is(value: str) -> str:
    return f"DURABLE_AGENT['SEND_ENABLED'] is {value}"
