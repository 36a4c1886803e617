"""What the `durable` fixture is."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, Literal
from unittest.mock import patch

import pytest
from celery import Task
from celery.app import app_or_default
from celery.canvas import Signature
from celery.result import AsyncResult
from django.core import mail

from durable_agent import api, conf, hooks, registry
from durable_agent.models import Approval, Run
from durable_agent.rules.policies import Duration, seconds
from durable_agent.sends import outages
from durable_agent.testing import clock, commits, draining, side_effects
from durable_agent.testing.broker import Broker
from durable_agent.testing.calls import Arguments, Calls
from durable_agent.testing.crashes.check import Check, Report
from durable_agent.testing.crashes.points import Round
from durable_agent.testing.crashes.rescue import Rescue
from durable_agent.testing.draining import StepLimit
from durable_agent.testing.stubs import Results, Stubs
from durable_agent.testing.worker import AFTER, BEFORE, Worker


class Durable:
    """Runs the real engine in the test's thread, with no broker or worker.

    Wherever a method takes a task, it also takes the task's name.
    """

    # How many steps one `drain` or `advance` may take before it counts as an endless loop.
    max_steps = 5_000
    """A `drain` or `advance` that takes more steps than this fails the test as an endless loop."""

    def __init__(self, settings: Any) -> None:
        self._settings = settings
        self._calls, self._stubs = Calls(), Stubs()
        self._worker = Worker(self._calls)
        self._broker = Broker(app_or_default(), self._calls)
        self._rescue: Rescue | None = None  # During a crash check.

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            commits.running_hooks(),
            self._broker.installed(),
            hooks.installed(self._worker),
            self._stubs.restored(),
            side_effects.failing_the_test(),
        ):
            yield

    def drain(self) -> None:
        """Work until nothing can move without time passing or a person acting.

        Afterwards, call `run.refresh_from_db()`.
        """
        self._drain(StepLimit(self.max_steps))

    def advance(self, delta: Duration) -> None:
        """Let time pass, and drain at each timer on the way. `timezone.now()` is not affected."""
        total, passed = seconds(delta, "The time to advance by"), 0.0
        self._drain(limit := StepLimit(self.max_steps))
        while passed < total:
            # The clock stops for polls at growing intervals, or a month would check a held send
            # 170,000 times.
            poll = max(clock.until_next_poll(), passed)
            # It does the same for an outage's probes, after the first 40 minutes.
            probe = max(outages.seconds_until_release(), passed / 100)
            stop = min(clock.until_next_timer(), self._broker.until_next(), poll, probe)
            leap = min(stop, total - passed)
            clock.shift(leap + clock.TICK)
            self._broker.now += leap + clock.TICK
            passed = total if leap < stop else passed + leap
            before = limit.used
            self._drain(limit)
            if limit.used == before:
                limit.count("a timer that wakes nothing")

    def stub(self, task: Task | str, results: Results) -> None:
        """Replace the task's body. Its types, options, review and ledger stay real.

        `results` is a list with one item for each execution, or a function of the task's arguments,
        without `self`. An item that is an exception, or its class, is raised. A list that runs out
        fails the test.
        """
        self._stubs.add(_task(task), results)

    def calls(self, task: Task | str) -> list[Arguments]:
        """Return the arguments of each execution of the body so far, real or stubbed.

        Read one as `call.reply`, `call["reply"]` or `call[0]`. Each equals any tuple or dict that
        would make the same call, so defaults may be left out. Replays are not listed.
        """
        return self._calls.of(_task(task))

    def crash(
        self, task: Task | str, at: Literal["before_call", "after_call"] = "after_call"
    ) -> None:
        """Kill the worker at the task's next execution. The same drain recovers the run."""
        if at not in (BEFORE, AFTER):
            raise ValueError(f"crash() was given at={at!r}. Give {BEFORE!r} or {AFTER!r}.")
        self._worker.crashes.append((_task(task).name, at))

    def enable_sending(self) -> None:
        """Set `SEND_ENABLED` for this test. Held sends go on at the next drain."""
        self._settings.DURABLE_AGENT = {**conf.configured(), conf.SEND_ENABLED.name: True}

    def approve(
        self,
        run: Run | AsyncResult | Approval,
        user: Any,
        *,
        note: str = "",
        edits: Mapping[str, Any] | None = None,
    ) -> Run:
        """Drain, approve, drain again, and return the run refreshed.

        It takes the oldest pending approval of the run or its descendants. `run` may also be what
        `.delay()` returned or, to choose among several, an `Approval`. The review's rules apply to
        `user`.
        """
        run, approval = self._pending(run, user)
        api.approve(approval, user=user, digest=approval.digest, edits=edits, note=note)
        return self._drained(run)

    def reject(
        self, run: Run | AsyncResult | Approval, user: Any, *, note: str = "Rejected."
    ) -> Run:
        """Reject in the way that `approve` approves. The send raises `Rejected` with this note."""
        run, approval = self._pending(run, user)
        api.reject(approval, user=user, note=note)
        return self._drained(run)

    def check_crashes(
        self,
        scenario: Signature | Callable[[], Any],
        *,
        effects: Callable[[], Any] | None = None,
        reset: Callable[[], Any] | None = None,
        only: int | None = None,
    ) -> Report:
        """Play `scenario` twice with no crash, and then once for each crash point.

        The test fails at the first crash after which:

        - a paid call or a send took effect twice, and neither `provider_key` nor `repeat_unknown`
          allows that;
        - the number of operations that took effect differs, or what `effects` gives;
        - a run's state differs, or what the scenario returns;
        - your tables differ, apart from times and from columns that differ without a crash;
        - or the scenario raises.

        Args:
            scenario: A signature, or a function that starts runs and acts as people and time would.
            effects: A function that reads what reached your fakes.
            reset: A function that clears them before each round. The databases, stubs, calls,
                `DURABLE_AGENT` and `mail.outbox` are restored for you.
            only: The number of the one crash point to play, for debugging.
        """

        def play() -> Any:
            if reset:
                reset()
            is_signature = isinstance(scenario, Signature)
            returned = api.start(deepcopy(scenario)) if is_signature else scenario()
            self.drain()
            return returned

        return Check(self._stage, play, effects).run(only)

    @contextmanager
    def _stage(self, fatal: int | None) -> Iterator[Rescue]:
        """One round of a crash check. Afterwards the test's world is as it was before."""
        worker, configured = self._worker, conf.configured()
        rescue = Rescue(Round(worker, self._stubs, fatal))
        calls, crashes = list(self._calls.made), list(worker.crashes)
        worker.watcher, self._rescue = rescue.round, rescue
        try:
            with (
                commits.rolled_back(),
                self._stubs.restored(),
                self._broker.restored(),
                patch.object(mail, "outbox", list(getattr(mail, "outbox", [])), create=True),
            ):
                yield rescue
        finally:
            worker.watcher = self._rescue = None
            self._calls.made, worker.crashes = calls, crashes
            if conf.configured() != configured:
                self._settings.DURABLE_AGENT = configured

    def _drain(self, limit: StepLimit) -> None:
        draining.look_at_gates()
        draining.sweep()
        outer, self._worker.limit = self._worker.limit, limit  # A stub may drain too.
        try:
            while True:
                draining.work_off_queue(limit)
                if message := self._broker.take():
                    limit.count(message.request["task"])
                    self._broker.deliver(message)
                elif not (draining.sweep() or (self._rescue and self._rescue())):
                    return
        finally:
            self._worker.limit = outer

    def _drained(self, run: Run) -> Run:
        self.drain()
        run.refresh_from_db()
        return run

    def _pending(self, handle: Run | AsyncResult | Approval, user: Any) -> tuple[Run, Approval]:
        """The oldest pending approval, preferring one on which the user has not voted."""
        self.drain()
        if isinstance(handle, Approval):
            return handle.run, handle
        run = handle if isinstance(handle, Run) else _run_of(handle)
        run.refresh_from_db()
        family = Run.objects.family([run.pk])
        pending = Approval.objects.pending().filter(run__in=family).order_by("id")
        approval = pending.not_decided_by(user).first() or pending.first()
        if approval is None:
            pytest.fail(
                f"Nothing in {run} waits for approval: it is {run.state}. {run.detail}".strip()
            )
        return run, approval


def _task(task: Task | str) -> Task:
    """The task itself, and not the proxy that `shared_task` gives."""
    name = getattr(task, "name", task)
    if not isinstance(name, str) or (found := registry.find_task(name)) is None:
        raise TypeError(f"{task!r} is not a task of this project. Give a task, or its name.")
    return found


def _run_of(result: AsyncResult) -> Run:
    if (run := Run.objects.filter(result_id=result.id).order_by("created_at").last()) is None:
        pytest.fail(f"No run has the result {result.id}. Give what start() or .delay() returned.")
    return run
