"""Many sends whose answers never came, and the provider's record of those that arrived."""

from collections import Counter
from unittest.mock import patch

import durable_agent
from durable_agent import SendTask
from durable_agent.models import Operation
from durable_agent.sends import outages
from tests.support.provider import provider
from tests.support.world import advance, drain


class Outage:
    """Each send whose number is a multiple of three took effect before its answer was lost."""

    def __init__(self, task):
        self.is_on, self.arrived = True, []

        def mail(number: int) -> str:
            if not self.is_on or number % 3 == 0:
                provider.call("mail", number)
                self.arrived.append(f"{durable_agent.current().idempotency_key},m-{number}")
            if self.is_on:
                raise TimeoutError
            return f"m-{number}"

        self.mail = task(SendTask, mail, review=None, ref=str, channel="mail")

    def hit(self, numbers, **options):
        """As if all were in flight at once, so the channel pauses only after the last."""
        with patch.object(outages, "note"):
            runs = [durable_agent.start(self.mail.s(number), **options) for number in numbers]
            drain()
        outages.note("mail", "unknown", is_probe=False)
        advance(200)
        return list(Operation.objects.filter(run__in=runs).order_by("pk"))

    def end(self):
        """The provider's export, which knows nothing of attempts."""
        self.is_on = False
        return "\n".join(["Idempotency Key,Reference", *self.arrived])

    @property
    def effects(self):
        return Counter(provider.received["mail"])
