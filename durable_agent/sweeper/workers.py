"""Signs of life."""

from collections.abc import Sequence
from uuid import UUID

from durable_agent import conf, db
from durable_agent.models import Worker
from durable_agent.rules import gate
from durable_agent.text import storable

_LONGEST_SILENCE = 30.0


def silence() -> float:
    """After this many seconds with no report, a worker counts as dead."""
    return min(conf.LEASE_SECONDS(), _LONGEST_SILENCE)


def report(worker_id: UUID, hostname: str, queues: Sequence[str], **signs: bool) -> None:
    """Vouch for this worker, and forget those that are dead. `signs` are fields of `Worker`."""
    fields = {
        "hostname": storable(hostname),
        "queues": list(queues),
        "alive_until": db.after(silence()),
        "send_enabled": storable(gate.flag_here(), 200),
        **signs,
    }
    if not Worker.objects.filter(pk=worker_id).update(**fields):
        Worker.objects.create(pk=worker_id, **fields)
    dead = Worker.objects.filter(alive_until__lte=db.Now())
    if ids := list(dead.values_list("pk", flat=True)[:100]):
        dead.filter(pk__in=ids).delete()
