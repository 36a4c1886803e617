"""A send whose reviewers are told by mail and in Slack, and the URLs that their links need."""

from django.urls import include, path

from durable_agent import Review, SendTask
from tests.support.slack import CHANNEL
from tests.workers.tasks import call

urlpatterns = [path("durable/", include("durable_agent.urls"))]


@SendTask.task(review=Review(slack=lambda run: CHANNEL, mail=True))
def refund(order: str) -> None:
    call("send", order)
