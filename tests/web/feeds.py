"""A run to follow, and a feed whose entries a test adds one by one, as a worker would."""

from django.contrib.auth import get_user_model

import durable_agent
from durable_agent import Review, SendTask, WorkflowTask, codec
from durable_agent.store import feed
from durable_agent.store.loaded import locked
from tests.site import app
from tests.support.provider import provider
from tests.support.world import drain, started


@app.task(name="web.refund", base=SendTask, review=Review(who="starter", editable=["amount"]))
def refund(amount: int) -> str:
    return f"secret-result-{provider.call('refund', amount)}"


@app.task(name="web.reply", base=SendTask)
def reply(text: str) -> str:
    return f"secret-result-{provider.call('reply', text)}"


@app.task(name="web.chat", base=WorkflowTask)
def chat() -> str:
    """It does as it is told by `tell`."""
    while (order := durable_agent.wait_for("order")) != "end":
        if order == "fail":
            raise ValueError("secret-error")
        refund(40) if order == "refund" else reply("secret-draft")
    return "secret-result"


def customer(name="ada"):
    return get_user_model().objects.create_user(name)


def chatting(user=None, **options):
    return started(chat.s(), by=user, **options)


def tell(run, order):
    durable_agent.notify(run, "order", order)
    drain()


def add(run, kind, text="", position=1, data=None):
    with locked(run.pk):
        if kind == "event":
            feed.add_event(run.pk, text, codec.dumps(codec.encode(data)))
        elif kind == "text":
            feed.add_text(run.pk, position, text)
        else:  # An answer or, with no text, a retraction.
            feed.end_text(run.pk, position, text)
