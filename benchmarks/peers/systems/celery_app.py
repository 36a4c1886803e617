"""The Celery app and worker that plain chains and this engine both use."""

import os
import warnings

from celery import Celery, chain
from celery.canvas import Signature
from celery.signals import worker_ready

from benchmarks.peers import seat
from benchmarks.peers.work import Job

os.environ["C_FORCE_ROOT"] = "1"
warnings.filterwarnings("ignore", "You're running the worker with superuser")

_name, _settings = seat.mine().name, seat.mine().settings

app = Celery("peers", broker=seat.mine().broker_url)
app.conf.update(
    task_default_queue=_name,
    task_ignore_result=True,
    task_acks_late=_settings.get("late_ack", False),
    worker_prefetch_multiplier=_settings.get("prefetch", 4),
    control_exchange=_name,
    broker_transport_options={
        "visibility_timeout": _settings.get("lease", 3600),
        # By default all apps on one Redis share these, and would redeliver each other's messages.
        **{f"{key}_key": f"{_name}:{key}" for key in ("unacked", "unacked_index", "unacked_mutex")},
    },
)


def chain_of(job: Job, number: int) -> Signature:
    first, *rest = (app.tasks[name] for name in job.names())
    return chain(first.s(number), *(task.s() for task in rest)) if rest else first.s(number)


def serve(place: int) -> None:
    pool = _settings["pool"]
    concurrency = seat.WORKERS if pool == "prefork" else _settings["threads"]
    worker_ready.connect(lambda **_: seat.say_ready(), weak=False)
    arguments = [f"--pool={pool}", f"--concurrency={concurrency}", f"--hostname={_name}-{place}"]
    arguments += ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=ERROR"]
    app.worker_main(["--quiet", "worker", *arguments])
