"""What a run's feed holds at this moment. `follow` would wait for the run's end."""

from durable_agent import codec
from durable_agent.models import FeedEntry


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
