"""`send_http`, `send_webhook`, and the base classes that give other tasks the same options."""

from durable_agent.api import current
from durable_agent.rules.policies import UNSCORED, Clues, Review
from durable_agent.senders.http import checks, urls
from durable_agent.senders.http.delivery import deliver_http, deliver_webhook
from durable_agent.senders.http.messages import HttpReply, HttpRequest, Message, Webhook
from durable_agent.tasks import SendTask


def _channel(message: Message) -> str:
    return f"http:{urls.authority(urls.parse(message.url))}"


def _review(message: Message) -> Review:
    return Review(editable=message.body_fields())


def _score(message: Message) -> object:
    return UNSCORED if message.confidence is None else message.confidence


def _ref(reply: HttpReply) -> str | None:
    return reply.ref


def _look_for_request(request: HttpRequest) -> Clues:
    return Clues(details={"Request": f"{request.method} {request.url}"})


def _look_for_webhook(webhook: Webhook) -> Clues:
    return Clues({"webhook-id": current().idempotency_key}, {"URL": webhook.url})


class _MessageTask(SendTask):
    channel = staticmethod(_channel)
    review = staticmethod(_review)
    score = staticmethod(_score)
    ref = staticmethod(_ref)
    provider_key = staticmethod(checks.provider_key)


class HttpTask(_MessageTask):
    """The base class for a task that takes an `HttpRequest` and returns `deliver_http(request)`.

    It has the options of `send_http`. The channel is `http:HOST`, the score is the request's
    `confidence`, and a reviewer may edit its body.
    """

    verify = staticmethod(checks.verify_http)
    look_for = staticmethod(_look_for_request)


class WebhookTask(_MessageTask):
    """The same base class for a task that takes a `Webhook` and returns `deliver_webhook(...)`."""

    verify = staticmethod(checks.verify_webhook)
    look_for = staticmethod(_look_for_webhook)


@HttpTask.task(name="durable_agent.send_http")
def send_http(request: HttpRequest) -> HttpReply | None:
    """Make one approved request, once.

    The result is None only when a person or `observe` reported the effect, and gave no result.
    """
    return deliver_http(request)


@WebhookTask.task(name="durable_agent.send_webhook")
def send_webhook(webhook: Webhook) -> HttpReply | None:
    """Post one approved, signed event, once. The result is as that of `send_http`."""
    return deliver_webhook(webhook)
