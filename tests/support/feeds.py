"""What a run's feed holds at this moment. `follow` would wait for the run's end."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from django.db import connections

from durable_agent import codec, start
from durable_agent.models import FeedEntry
from tests.support.world import drain
from tests.workers.harness.waiting import eventually


def stored(run):
    """Each entry as `(kind, text)`, and an event as `(name, data)`."""
    return [
        (one.text, codec.decode(codec.loads(one.data_json)))
        if one.kind == "event"
        else (one.kind, one.text)
        for one in FeedEntry.objects.filter(run=run.pk).order_by("sequence")
    ]


def written(run):
    """The pieces of answers that are not whole yet."""
    return "".join(text for kind, text in stored(run) if kind == "text")


@contextmanager
def half_way(server, signature):
    """In here a worker is in the middle of an answer, whose first pieces are in the feed."""

    def work():
        try:
            drain()
        finally:
            connections.close_all()

    server.fail_next(fault="pause")
    run = start(signature)
    with ThreadPoolExecutor(1) as worker:
        working = worker.submit(work)
        try:
            eventually(lambda: written(run), "the first pieces")
            yield run
        finally:
            server.release()
        working.result()
