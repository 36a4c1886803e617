"""The machine for one run whose branches each buy a quote and then refund, all at the same time.

Each branch's refund has another contract. A mishap says in which order the calls in flight end,
what becomes of each, and where the worker dies or is overtaken by another.
"""

import asyncio
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field
from types import SimpleNamespace

from django.db import connections
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import durable_agent
from durable_agent import (
    Absent,
    Backoff,
    Found,
    PaidTask,
    ProviderKey,
    Refused,
    Rejected,
    SendTask,
    WorkflowTask,
    current,
    db,
)
from durable_agent.models import Approval, Operation, Run, Step
from durable_agent.reports import verification
from durable_agent.runs import runner
from durable_agent.store import claims
from durable_agent.sweeper import sweeps
from durable_agent.testing import clock
from tests.machine.bank import FATES, RETENTION, SETTLE, TIMEOUT, Bank, Request
from tests.machine.chance import SETTLED, either, jumps
from tests.machine.people import People
from tests.machine.workers import at_work
from tests.machine.world import empty_the_tables
from tests.support.provider import Crash

AMOUNTS = {10: "nothing", 20: "provider_key", 30: "lookup"}


@dataclass
class Mishap:
    order: tuple[int, ...] = tuple(AMOUNTS)
    fates: tuple[str, ...] = ("answered",) * len(AMOUNTS)
    dies_at: int | None = None  # Before this transaction.
    is_overtaken: bool = False  # While its first call is in flight.
    has_lost: bool = False  # It has been overtaken, so what it begins may be stored by then.
    transactions: int = 0
    in_flight: dict[int, Future] = field(default_factory=dict)  # By amount: its turn to end.

    def begins_a_transaction(self):
        self.transactions += 1
        if self.dies_at and self.transactions >= self.dies_at:
            raise Crash


mishaps = st.builds(
    Mishap,
    order=st.permutations(list(AMOUNTS)),
    fates=st.tuples(*[st.sampled_from(["answered"] * 3 + FATES)] * len(AMOUNTS)),
    dies_at=st.sampled_from([None, None, *range(2, 8)]),
    is_overtaken=st.sampled_from([False, False, False, True]),
)


class _Bank(Bank):
    def honours_the_key_of(self, request):
        return AMOUNTS[request.amount] == "provider_key"


class Branches(RuleBasedStateMachine):
    def __init__(self, site, contract, opening, tally):
        super().__init__()
        self.site, self.opening, self.tally, self.reached = site, opening, tally, set()
        self.time = SimpleNamespace(now=0.0)
        self.bank = _Bank(self.time, self.reached, honours_keys=True)
        self.people = People(site.users, self.bank, self.reached, must_review=True)
        self.quotes, self.passes = [], []
        self.has_repeated_a_step = False

    @initialize(mishap=mishaps)
    def start(self, mishap):
        empty_the_tables()
        self.site.configure(SEND_ENABLED=True)
        self.run = durable_agent.start(self._define_workflow().s())
        self.work(mishap)
        self.opening(self)

    @rule(seconds=jumps, mishap=mishaps)
    def time_passes(self, seconds, mishap):
        clock.shift(seconds)
        self.time.now += seconds
        self.bank.catch_up()
        self.work(mishap)

    @rule(how_many=st.sampled_from([1, 3]), from_the_last=st.booleans(), mishap=mishaps)
    def approve(self, how_many, from_the_last, mishap):
        for approval in self.pending[:: -1 if from_the_last else 1][:how_many]:
            self.people.approve(approval)
        self.work(mishap)

    @rule(which=either, mishap=mishaps)
    def reject_or_resolve(self, which, mishap):
        if unknown := self.unknown:
            self.people.resolve(unknown[which])
        elif pending := self.pending:
            durable_agent.reject(pending[which], user=self.site.users[0], note="No.")
        self.work(mishap)

    @invariant()
    def the_promises_hold(self):
        amounts = [refund.request.amount for refund in self.bank.refunds]
        assert len(amounts) == len(set(amounts)), f"A second effect: {self.bank.refunds}"
        for request in self.bank.requests:
            assert not request.objections, f"A forbidden call: {', '.join(request.objections)}"
        assert not self.has_repeated_a_step, "A stored step ran again"
        longest = max(self.passes, key=len, default=[])
        for seen in self.passes:
            assert seen == longest[: len(seen)], "A replay took another course"

    def teardown(self):
        if self.passes and sys.exception() is None:
            self.finish()
            self.tally.update([*self.reached, "examples"])

    def finish(self):
        """With no more faults, and with people doing what is asked of them, the run completes."""
        for _ in range(8):
            self.time_passes(SETTLED, Mishap())
            self.the_promises_hold()
            self.run.refresh_from_db()
            if self.run.state == "completed":
                break
            for approval in self.pending:
                self.people.approve(approval)
            for operation in self.unknown:
                self.people.resolve(operation)
            if self.run.state == "failed" or self.run.reason == "crash_loop":
                self.people.resume(self.run)
        made = {refund.request.amount: refund.id for refund in self.bank.refunds}
        assert self.run.result == [made.get(amount) for amount in AMOUNTS], self.run.detail
        assert verification.problems(self.run) == []

    def work(self, mishap):
        sweeps.sweep()
        for _ in range(20):
            if not (lease := claims.claim()):
                break
            self._drive(lease, mishap)
            mishap = Mishap(mishap.order)
        else:
            raise AssertionError("A run is queued again and again.")
        self.run.refresh_from_db()
        if self.run.state in ("waiting", "blocked") and self.run.reason != "crash_loop":
            unsent = Operation.objects.filter(state="pending", attempt_count=0)
            assert not unsent.filter(approvals__state="approved"), "An approved send was left"
        if set(self.run.other_reasons.split()) - {self.run.reason}:
            self.reached.add("branches waited for different things")

    @property
    def pending(self):
        return list(Approval.objects.pending().order_by("id"))

    @property
    def unknown(self):
        return list(Operation.objects.filter(state="unknown").order_by("created_at"))

    def _drive(self, lease, mishap):
        token = at_work.set(mishap)
        try:
            runner.drive(lease, lambda: False)
        except Crash:
            if Operation.objects.filter(state="in_flight").count() > 1:
                self.reached.add("died with several calls in flight")
        finally:
            at_work.reset(token)

    def _overtake(self):
        Run.objects.filter(state="running").update(lease_until=db.after(-1))
        self.reached.add("overtaken with calls in flight")
        self.work(Mishap())

    async def _fly(self, amount):
        """Returns when it is this call's turn to end."""
        mishap = at_work.get()
        mishap.in_flight[amount] = turn = Future()
        if len(mishap.in_flight) > 1:
            self.reached.add("calls overlapped")
        await asyncio.wrap_future(turn)
        if mishap.is_overtaken:
            mishap.is_overtaken, mishap.has_lost = False, True
            await asyncio.to_thread(_as_another_worker, self._overtake)

    def _define_workflow(self):
        terms = {"retries": Backoff(attempts=3), "timeout": TIMEOUT, "settle": SETTLE}

        async def quote(amount: int) -> list[int]:
            stored = Step.objects.filter(name=current().step, state="completed")
            self.has_repeated_a_step |= await stored.aexists() and not at_work.get().has_lost
            self.quotes.append(amount)
            await self._fly(amount)
            return [amount, len(self.quotes)]

        async def refund(amount: int, quoted: list[int]) -> str:
            step, fate = current(), at_work.get().fates[list(AMOUNTS).index(amount)]
            objections = self.people.objections(step.run_id, amount)
            objections += ("another branch's quote",) if quoted[0] != amount else ()
            whose = step.operation_id, step.run_id
            request = Request(step.idempotency_key, *whose, amount, self.time.now, objections)
            self.bank.requests.append(request)
            try:
                return self.bank.call(request, fate)
            finally:
                await self._fly(amount)

        def lookup(amount, quoted):
            made = self.bank.refunds_under(current().idempotency_key)
            answer = [Found(one.id, one.id) for one in made] or Absent()
            return answer if AMOUNTS[amount] == "lookup" else None

        def provider_key(amount, quoted):
            return ProviderKey("bank", RETENTION) if AMOUNTS[amount] == "provider_key" else None

        quote = self.site.task(PaidTask, quote, repeat_unknown=9, **terms)
        refund = self.site.task(
            SendTask, refund, ref=str, lookup=lookup, provider_key=provider_key, **terms
        )

        async def refunds():
            self.passes.append(seen := [])

            async def branch(amount):
                seen.append(quoted := await quote(amount))
                with suppress(Rejected, Refused):
                    seen.append(made := await refund(amount, quoted))
                    return made

            return await asyncio.gather(*map(branch, AMOUNTS))

        return self.site.task(WorkflowTask, refunds, ignore_result=True)


def ending_calls_in_order(wait_or_end):
    """Wraps the dispatcher's wait. Only when all else is at rest does the mishap's next call end.

    With sleeps, the order would depend on the load, and a seed would not repeat its example.
    """

    async def wrapper(branches):
        while branches._running and not branches._news.is_set():
            mishap = next(iter(branches._running)).context[at_work]
            if len(mishap.in_flight) == len(branches._running) and not branches._holding_up:
                first = min(mishap.in_flight, key=mishap.order.index)
                mishap.in_flight.pop(first).set_result(None)
                await branches._news.wait()
                return
            await asyncio.sleep(0.001)
        await wait_or_end(branches)

    return wrapper


def _as_another_worker(work):
    """On a thread that has neither this worker's context nor its connections."""

    def run():
        try:
            work()
        finally:
            connections.close_all()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(Context().run, run).result()
