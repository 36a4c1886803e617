"""A worker's hold on a run, and the one way in which that worker writes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from functools import partial
from itertools import count
from typing import Any, NamedTuple, TypeVar, cast
from uuid import UUID

from django.db import IntegrityError
from django.utils.functional import cached_property

from durable_agent import conf, db
from durable_agent.codec.deltas import Fragment
from durable_agent.errors import LeaseLost
from durable_agent.models import Channel, Run
from durable_agent.rules.plan import Plan
from durable_agent.rules.states import RunState
from durable_agent.store import clock, commit, feed, loaded, pauses
from durable_agent.store.changes import Changes, FenceFailed, Verb
from durable_agent.store.clock import Clock
from durable_agent.store.connections import CALLERS, OUTAGES, Database
from durable_agent.store.leaks import Connections
from durable_agent.store.loaded import LoadedRun

T = TypeVar("T")


class StartOver(BaseException):
    """The run has moved in a way that this pass did not allow for, so it is replayed afresh."""


class _Decided(NamedTuple):
    decide: Callable[[LoadedRun], Any]
    result: Any
    is_evidence: bool


class _Sent(NamedTuple):
    """A commit whose answer may be lost."""

    results: list[Any]
    lets_go: bool  # It parks the run or ends it, so the lease is over if it has committed.


class Lease:
    """A worker's claim on a run. It keeps the run in memory, and commits decisions about it.

    A decision is a function of the `LoadedRun`. It may be called more than once, so it changes
    nothing but that run, and calls none of the user's code.

    The decision is first made on the run in memory, and committed under fences in one round trip.
    If a fence fails or the answer is lost, the run is locked and loaded again, and the decision is
    repeated.
    """

    def __init__(self, run: LoadedRun, token: UUID, database: Database, reading: Clock) -> None:
        row = run.row
        self.run_id, self.token, self.database, self.clock = run.id, token, database, reading
        # The run as it was claimed.
        self.plan_json, self.route_json, self.trace = row.plan_json, row.route_json, row.trace
        self.routed_step, self.revision = row.routed_step, row.revision
        self.parent_id, self.fan_out = row.parent_id, (row.parent_id, row.parent_position)
        self.crashes, self.change_count = row.crashes, row.change_count
        self.has_steps = True
        self.has_followers = False  # Other runs were queued in its lane.
        # It committed evidence after losing the run, which may need a wake-up.
        self.has_left_evidence = False
        # From when the claim was sent. This process may have been frozen since, and `confirm` would
        # then take a lease that has run out for a fresh one.
        self.renewed_at = time.monotonic() - (clock.monotonic() - reading.asked_at)
        self.fragments: list[Fragment[str]] | None = None  # See `sends.history`.
        self.first_in_line: dict[str, int] = {}  # See `sends.limits`.
        #: Django's connections in the thread that works on the run, once one does.
        self.callers = Connections([])
        self._uncommitted: list[_Decided] = []
        self._stamps = count(token.int % 2**62)  # The token's last 62 bits are random.
        self._is_in_callers_transaction = self._is_deciding = False
        # Whether the run in memory is the committed one plus the uncommitted decisions. If not, the
        # next commit must load it again under its lock.
        self._is_sound = True
        self._keep(run)

    @cached_property
    def plan(self) -> Plan:
        return Plan.loads(self.plan_json)

    @cached_property
    def feed_counts(self) -> dict[str, int]:
        """What earlier passes have added to the feed, by key. Any thread may read this."""
        return self.database.run(partial(feed.counts, self.run_id))

    @cached_property
    def unrevised_events(self) -> dict[str, str | None]:
        """The data of events from earlier revisions, by key. Any thread may read this."""
        query = partial(feed.events_from_before, self.run_id, self.revision)
        return self.database.run(query) if self.revision else {}

    @property
    def run(self) -> LoadedRun:
        """The run as this worker knows it. If others have changed it, the next commit finds out."""
        # During a decision the clock stands still, so that rows and their receipts state one
        # moment.
        if not self._is_deciding:
            self._run.now = self.clock.now()
        return self._run

    def holds(self, run: LoadedRun) -> bool:
        return run.row.lease_token == self.token

    def read(self, query: Callable[[], T]) -> T:
        """Make a query, or a transaction on other runs, on the engine's connection."""
        if self._is_in_callers_transaction:
            return query()
        self.callers.roll_back_leaks()
        return self.database.run(query)

    def commit(self, decide: Callable[[LoadedRun], T], *, is_evidence: bool = False) -> T:
        """Commit the decision exactly once and return its result, or raise `LeaseLost`.

        What a worker saw of its own call `is_evidence`, which nobody else knows. That is committed
        even if the lease is lost, and however long the database is away.
        """
        self._decide(decide, is_evidence)
        return cast(T, self._commit(is_last_awaited=True))

    def commit_later(self, decide: Callable[[LoadedRun], T], *, is_evidence: bool = False) -> T:
        """Decide now, and save a round trip by committing with the next commit or `flush`.

        If the decision then has to be made again and gives another result, it is committed
        without those that came after it, and `StartOver` is raised.
        """
        self._decide(decide, is_evidence)
        if self._is_sound:
            return cast(T, self._uncommitted[-1].result)
        return cast(T, self._commit(is_last_awaited=True))

    def flush(self) -> None:
        """Commit what `commit_later` has put off.

        Call it before a body, a workflow, an option or a handler, which may take long or crash.
        Only a router and the validators of the next step's arguments run without it. That code may
        use Django's connections, so they are also checked in case they have gone stale.
        """
        self.callers.check_before_use()
        if self._uncommitted:
            self._commit(is_last_awaited=False)

    def reload(self) -> None:
        """Load the run afresh, under its lock. Raises `LeaseLost` if it is no longer ours."""
        self.commit(LoadedRun.require_lock)

    def confirm(self) -> None:
        """Flush, and raise `LeaseLost` if the run was taken over while this process was frozen.

        Otherwise it would go on to a step that another worker may have run and stored meanwhile.
        """
        self.flush()
        if time.monotonic() - self.renewed_at > conf.LEASE_SECONDS():
            self.reload()

    def close(self) -> None:
        """After a pass, free what was loaded. Its cycles would wait for the garbage collector."""
        self._run.reader, self._run.operations = None, {}

    @contextmanager
    def in_callers_transaction(self, *, for_a_body: bool = False) -> Iterator[None]:
        """What is committed in here commits together with the writes on Django's connection."""
        self.flush()
        self.callers.roll_back_leaks()
        self._is_in_callers_transaction = True
        try:
            with db.transaction(for_a_body=for_a_body):
                yield
        finally:  # If it was rolled back, the next commit fails its fence and loads the run again.
            self._is_in_callers_transaction = False

    def _decide(self, decide: Callable[[LoadedRun], Any], is_evidence: bool) -> None:
        """Make the decision on what is loaded if it can be. Otherwise it waits for the lock."""
        run, result = self.run, None
        assert run.changes is not None
        # Without `holds`, the fence would be on the token of the worker that has taken over.
        can_decide = self._is_sound and self.holds(run) and not self._is_in_callers_transaction
        self._is_sound = False  # A decision that raises leaves half of its changes behind.
        if can_decide:
            run.changes.fence(run.row, ("lease_token", "change_count", "last_commit"))
            run.changes.not_before = run.now - clock.MAX_LEAD
            run.changes.expire_at(run.now + clock.MAX_LAG)
            self._is_deciding = True
            try:
                with suppress(FenceFailed):
                    result = decide(run)
                    self._is_sound = True
            finally:
                self._is_deciding = False
        self._uncommitted.append(_Decided(decide, result, is_evidence))

    def _commit(self, *, is_last_awaited: bool) -> Any:
        """Commit all that is decided, and return the last result.

        The engine has already acted on each result but the last, and on that too unless it
        `is_last_awaited`.
        """
        decisions, self._uncommitted = self._uncommitted, []
        results = [one.result for one in decisions]
        if not self._is_in_callers_transaction:
            self.callers.roll_back_leaks()
        sent: dict[int | None, _Sent] = {}  # By their stamps.
        acted_on = results[:-1] if is_last_awaited else results
        attempt = partial(self._commit_under_lock, decisions, acted_on, sent)
        database = CALLERS if self._is_in_callers_transaction else self.database
        try:
            if self._is_sound and self._commit_under_fences(results, sent):
                return results[-1]
            forever = any(one.is_evidence for one in decisions)
            run, done = database.run(partial(_despite_conflicts, attempt), forever=forever)
        except Exception as error:
            if not isinstance(error, OUTAGES):  # Such as a time limit, or an error of the last one.
                self._uncommitted = [
                    one
                    for one in decisions
                    if one.is_evidence or (is_last_awaited and one is not decisions[-1])
                ]
            raise
        self._keep(run)
        if not (done and (done.lets_go or self.holds(run))):
            self.has_left_evidence = run.is_changed
            raise LeaseLost
        if done.results[: len(acted_on)] != acted_on:
            raise StartOver
        return done.results[-1]

    def _commit_under_fences(self, results: list[Any], sent: dict[int | None, _Sent]) -> bool:
        """The usual way, in one round trip. False if it was refused, or its answer was lost."""
        run, changes = self._run, self._run.changes
        assert changes is not None
        self._is_sound = False
        try:
            if changes.writes:
                if self._needs_stamp(changes):
                    sent[self._stamp(run)] = _Sent(results, not self.holds(run))
                self.clock = commit.commit(changes, self.database)
        except (FenceFailed, IntegrityError, *OUTAGES):
            return False
        self._keep(run)
        return True

    def _commit_under_lock(
        self, decisions: list[_Decided], acted_on: list[Any], sent: dict[int | None, _Sent]
    ) -> tuple[LoadedRun, _Sent | None]:
        """Load again and ask the same rules. The lock means that this time nothing goes stale.

        Returns the run, and the commit that stands. That is None if the lease is lost.
        """
        assert self._run.changes is not None
        with db.transaction():
            if any(fence.model is Channel for fence in self._run.changes.fences):
                pauses.lock_shared()  # The pauses come before the run in the lock order.
            asked_at = clock.monotonic()
            run = LoadedRun(Run.objects.locked().get(pk=self.run_id))
            self.clock = Clock(run.now, asked_at, clock.monotonic())
            run.shared_operation_ids = self._run.shared_operation_ids
            # An earlier try did commit, and only its answer was lost.
            if earlier := sent.get(run.row.last_commit):
                return run, earlier
            is_ours, was_running = self.holds(run), run.row.state == RunState.RUNNING
            results: list[Any] = []
            for place, (decide, _, is_evidence) in enumerate(decisions):
                if (is_ours or is_evidence) and results == acted_on[:place]:
                    results.append(decide(run))
            if not is_ours:
                loaded.count_change(run, was_running=was_running)
                return run, None
            sent[self._stamp(run)] = done = _Sent(results, not self.holds(run))
            return run, done

    def _needs_stamp(self, changes: Changes) -> bool:
        """Whether this commit must renew the lease and leave its mark on the run's row.

        A plain checkpoint under a fresh lease need not. It is safe to repeat, and quicker without
        that write.
        """
        is_fresh = time.monotonic() - self.renewed_at < conf.LEASE_SECONDS() / 10
        return not is_fresh or any(one.verb is not Verb.UPSERT for one in changes.writes.values())

    def _stamp(self, run: LoadedRun) -> int:
        """Renew the lease, and leave a mark by which to tell if this commit's answer is lost."""
        stamp, until = next(self._stamps), lease_until(run.now) if run.row.lease_token else None
        run.change(run.row, last_commit=stamp, lease_until=until)
        self.renewed_at = time.monotonic()
        return stamp

    def _keep(self, run: LoadedRun) -> None:
        self._run, run.reader = run, self.read
        run.after_commit()
        self._is_sound = True


def lease_until(now: datetime) -> datetime:
    return now + timedelta(seconds=conf.LEASE_SECONDS())


def _despite_conflicts(attempt: Callable[[], T]) -> T:
    """Retry a commit that conflicts with another run, such as one that takes a business key."""
    for _ in range(5):
        try:
            return attempt()
        except (IntegrityError, FenceFailed):
            continue
    return attempt()
