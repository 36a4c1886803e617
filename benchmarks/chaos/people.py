"""The site's users: they start runs, review sends, and do what the admin asks of an operator.

They keep their own record of what was accepted and approved.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from uuid import UUID

from django.contrib.auth.models import User

from benchmarks.chaos.provider import Provider
from benchmarks.chaos.work import Deed, Order
from durable_agent import Conflict, approve, reject, resolve, resume, start
from durable_agent.models import Approval, Operation, Run

IN_PROGRESS = 16  # Enough to keep every worker busy, and some messages waiting.

NO_CONTRACT = "A send or a custom paid call with no contract"
TWO_ANSWERS_LOST = "A model call that lost two answers"
CRASH_LOOP = "A step whose worker was killed three times in a row"


class People:
    def __init__(self, orders: Iterator[Order], provider: Provider) -> None:
        self.orders, self.next, self.provider = orders, next(orders), provider
        self.user = User.objects.create_superuser("operator")
        self.deeds: dict[str, Deed] = {}
        self.accepted: list[Order] = []
        self.approved: dict[str, tuple[str, float]] = {}  # The text, and since when.
        self.needed: defaultdict[str, set[UUID]] = defaultdict(set)  # Runs, by what for.
        self.resent: Counter[str] = Counter()
        provider.is_hardy = lambda name: self.deeds[name].is_hardy

    def start_more(self) -> None:
        for _ in range(IN_PROGRESS - Run.objects.filter(state__in=["queued", "running"]).count()):
            self.start_next()

    def start_next(self) -> None:
        """If the database goes away meanwhile, the same order is next, under the same key."""
        self.deeds |= {deed.name: deed for deed in self.next.deeds}
        start(self.next.signature, key=self.next.key)
        self.accepted.append(self.next)
        self.next = next(self.orders)

    def review(self) -> None:
        for approval in Approval.objects.filter(state="pending"):
            deed, text = self.deeds[approval.content["name"]], approval.content["text"]
            if deed.review == "reject":
                reject(approval, user=self.user, note="No.")
                continue
            edits = {"text": f"{deed.text}, edited"} if deed.review == "edit" else {}
            self.approved.setdefault(deed.name, (edits.get("text", text), time.time()))
            approve(approval, user=self.user, digest=approval.digest, edits=edits, note="Yes.")

    def resume_crash_loops(self) -> None:
        for run in Run.objects.filter(state="blocked", reason="crash_loop"):
            resume(run, user=self.user)
            self.needed[CRASH_LOOP].add(run.pk)

    def resolve_unknowns(self) -> None:
        """From the provider's record. A call with a key or a lookup must end without this."""
        unknown = Operation.objects.filter(state="unknown", run__state="blocked")
        for operation in unknown.filter(task__endswith=".bare"):
            numbers = self.provider.numbers(str(operation.payload.arguments["name"]))
            self._resolve(operation, NO_CONTRACT, numbers[0] if numbers else None)
        for operation in unknown.filter(task="model"):
            self._resolve(operation, TWO_ANSWERS_LOST, None)

    def _resolve(self, operation: Operation, why: str, number: int | None) -> None:
        with suppress(Conflict):  # It has yet to settle, or its worker has just reported.
            resolve(
                operation,
                attempt=operation.attempt_count,
                user=self.user,
                note="From the provider's record.",
                happened=str(number) if number else None,
                result=number,
                resend=not number,
            )
            self.needed[why].add(operation.run_id)
            self.resent[str(operation.payload.arguments["name"])] += not number
