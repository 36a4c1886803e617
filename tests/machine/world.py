"""Two runs that refund one order, with their provider, their workers and their people.

The contract names what the refund declares. Unless it says "unreviewed", the refund is reviewed and
verified. An unreviewed one follows a paid call in a chain, so that the engine is free to merge the
commits on either side of it. Unless it says "no business key", the two runs share one.
"""

from dataclasses import replace

from django.apps import apps

import durable_agent
from durable_agent import (
    Absent,
    Backoff,
    Budget,
    Found,
    PaidTask,
    ProviderKey,
    Review,
    SendTask,
    current,
    db,
)
from durable_agent.models import Approval, Operation, Run
from durable_agent.store import claims, transitions
from durable_agent.sweeper import sweeps
from tests.machine.bank import RETENTION, SETTLE, TIMEOUT, Bank, Request
from tests.machine.people import People, quorum
from tests.machine.pricing import Pricing, Purchase
from tests.machine.workers import Mishap, Worker, at_work


class World:
    def __init__(self, site, contract, clock):
        self.site, self.contract, self.clock = site, contract, clock
        self.is_reviewed = "unreviewed" not in contract
        self.shares_a_key = "no business key" not in contract
        self.reached = set()
        self.pricing = Pricing()
        self.bank = Bank(clock, self.reached, honours_keys="provider_key" in contract)
        self.people = People(site.users, self.bank, self.reached, must_review=self.is_reviewed)
        self.amounts = {}  # What each run was started with.
        self.frozen = []

    def start(self, amounts, *, names_effects):
        empty_the_tables()
        self.set_flag(True)
        refund = self._define_task(names_effects)
        price = self._define_paid_task()
        for amount in amounts:
            if self.is_reviewed:
                run = durable_agent.start(refund.s(amount))
            else:
                run = durable_agent.start(price.s(amount) | refund.s(), budget=Budget(calls=1))
            self.amounts[run.pk] = amount

    def look(self):
        self.runs = list(Run.objects.order_by("created_at"))
        with_evidence = Operation.objects.prefetch_related("attempts", "observations")
        self.operations = list(with_evidence.order_by("created_at"))
        self.sends = [one for one in self.operations if one.kind == "send"]
        self.approvals = list(Approval.objects.order_by("id"))
        self.unresolved = [
            one for one in self.operations if one.state == "unknown" or self.keeps_the_key(one)
        ]

    def keeps_the_key(self, operation):
        """Though it is not done, and no run will try it again."""
        has_ended = any(run.pk == operation.run_id and run.has_ended for run in self.runs)
        is_given_up = has_ended or operation.state in ("refused", "abandoned")
        return operation.held_key and is_given_up and operation.state != "done"

    def refunds_for(self, run):
        """The effects that count as this run's: under a shared key, the other run's too."""
        refunds = self.bank.refunds
        return [one for one in refunds if self.shares_a_key or one.request.run_id == run.pk]

    def wait(self, seconds):
        self.clock.now += seconds
        self.bank.catch_up()

    def set_flag(self, is_open):
        """It is a setting, so changing it restarts the workers."""
        self.kill_the_frozen()
        self.site.configure(SEND_ENABLED=is_open)
        self.people.flag_is_open = is_open

    def kill_the_frozen(self):
        while self.frozen:
            self.frozen.pop().kill()

    def work(self, mishap=None):
        """Sweep and work until nothing is left to do. At most one worker dies or freezes."""
        mishap = mishap or Mishap()
        sweeps.sweep()
        for _ in range(20):
            if not (lease := claims.claim() or (transitions.wake_awaiting() and claims.claim())):
                return
            worker = Worker(lease, mishap, self.clock)
            worker.start()
            if worker.is_frozen:
                self.frozen.append(worker)
            if point := worker.stopped_at:
                where = "between transactions" if isinstance(point, int) else point
                self.reached.add(f"{'froze' if worker.is_frozen else 'died'} {where}")
                mishap = replace(mishap, point=None, freezes=False)
        raise AssertionError("A run is queued again and again.")

    def _define_paid_task(self):
        def price(amount: int) -> int:
            worker, run_id = at_work.get(), current().run_id
            objections = self.people.objections_to_paying(run_id, bought=self.pricing.count(run_id))
            if any(request.run_id == run_id for request in self.bank.requests):
                objections += ("its answer was stored",)
            worker.passes("before the paid call")
            try:
                self.pricing.call(Purchase(run_id, objections), worker.mishap.paid_fate)
            finally:
                worker.passes("after the paid call")
            return amount

        return self.site.task(
            PaidTask,
            price,
            repeat_unknown=1,
            retries=Backoff(attempts=3),
            timeout=TIMEOUT,
            settle=SETTLE,
            ignore_result=True,
        )

    def _define_task(self, names_effects):
        def refund(amount: int) -> str:
            worker, step = at_work.get(), current()
            objections = self.people.objections(step.run_id, amount)
            whose = step.operation_id, step.run_id
            request = Request(step.idempotency_key, *whose, amount, self.clock.now, objections)
            self.bank.requests.append(request)
            worker.passes("before the call")
            try:
                return self.bank.call(request, worker.mishap.fate)
            finally:
                worker.passes("after the call")

        def lookup(amount):
            worker, refunds = at_work.get(), self.bank.refunds_under(current().idempotency_key)
            answer = [Found(one.id, one.id) for one in refunds] or Absent()
            worker.passes("after the lookup")
            return answer if worker.mishap.lookup_can_tell else None

        def review(amount):
            return Review(quorum=quorum(amount), editable=["amount"], expires=1500)

        def verify(amount):
            at_work.get().passes("at the gate")

        return self.site.task(
            SendTask,
            refund,
            key=(lambda amount: "refund:1") if self.shares_a_key else None,
            review=review if self.is_reviewed else None,
            verify=verify if self.is_reviewed else None,
            provider_key=ProviderKey("bank", RETENTION) if self.bank.honours_keys else None,
            lookup=lookup if "lookup" in self.contract else None,
            ref=str if names_effects else None,
            retries=Backoff(attempts=3),
            timeout=TIMEOUT,
            settle=SETTLE,
            ignore_result=True,
        )


def empty_the_tables():
    with db.transaction(), db.connection().cursor() as cursor:
        for model in apps.get_app_config("durable_agent").get_models():
            cursor.execute(f"DELETE FROM {model._meta.db_table}")
