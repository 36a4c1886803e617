"""What the tests of the inbox share."""

from django.urls import reverse

from durable_agent.models import Decision
from tests.site.tasks import Reply, deliver
from tests.support.provider import provider
from tests.support.world import pending, started


def asked(body="Hello", confidence=0.9, **options):
    reply = Reply(to="ada@example.com", body=body, confidence=confidence)
    return pending(started(deliver.s(reply), **options))


def send(text: str) -> int:
    """A body for a task with options of the test's own."""
    return provider.call("send", text)


def decided():
    return [f"{one.username} {one.action}" for one in Decision.objects.all()]


def inbox_url(view):
    return reverse(f"admin:durable_agent_approval_{view}")
