"""One deployment: the test's database, a broker, and the processes that use them."""

import json
import os
import sys
from contextlib import ExitStack
from itertools import cycle

from celery import Celery, current_app
from django.conf import settings
from django.db import connections

from tests.workers.harness.fork_server import ForkServer
from tests.workers.harness.processes import ROOT, Process, Worker

# Short, so that a dead worker is soon noticed; long enough for a live one on a busy machine.
LEASE_SECONDS = 3
SWEEP_SECONDS = 0.2

# Two take turns, so that a worker and the next differ in their hash seeds, as real ones do.
FORK_SERVERS = cycle([ForkServer(ROOT), ForkServer(ROOT)])


class Site:
    """While it is open, this process starts its runs through the site's broker."""

    def __init__(self, database, broker, provider, directory):
        self.database, self.broker = database, broker
        self.provider, self.directory = provider, directory
        self.processes = []
        self.release = 1  # The code that the processes which start from now on run.
        self.settings = {}  # Django's settings in those processes.
        self.connection = {}  # And keys of their entry for the runs' database in DATABASES.
        self.celery = {
            **broker.settings(),
            "result_backend": "django-db",
            "broker_connection_retry_on_startup": True,
            "task_routes": {"tests.workers.tasks.elsewhere": {"queue": broker.other}},
        }

    def __enter__(self):
        self._exits = ExitStack()
        self._exits.callback(self.broker.clean_up)
        self._exits.callback(current_app._get_current_object().set_current)
        self.configure()
        return self

    def __exit__(self, *_):
        with self._exits:
            for process in self.processes:
                process.kill()

    def configure(self, **celery):
        """Change Celery's settings, here and in the processes that start from now on."""
        self.celery.update(celery)
        self.app = self._exits.enter_context(Celery("tests"))
        self.app.conf.update(self.celery)

    def worker(self, *options, name=None, queue=None, secret_key=None, **durable):
        """Start a worker with one pool process. `durable` changes keys of DURABLE_AGENT."""
        name = name or f"worker-{len(self.processes) + 1}"
        command = [
            *(sys.executable, "-m", "celery", "--app=tests.site", "worker"),
            *(f"--hostname={name}@test", f"--queues={queue or self.broker.main}"),
            *("--concurrency=1", "--loglevel=INFO"),
            *("--without-gossip", "--without-mingle", "--without-heartbeat"),
            *options,
        ]
        return self._start(Worker, name, command, secret_key, durable)

    def beat(self):
        name = f"beat-{len(self.processes) + 1}"
        command = [
            *(sys.executable, "-m", "celery", "--app=tests.site", "beat"),
            *("--scheduler=celery.beat:Scheduler", "--loglevel=INFO"),
        ]
        return self._start(Process, name, command, None, {})

    def kill_during(self, name):
        """Start a worker, kill it once the provider has applied this call, and start another."""
        hold = self.provider.hold(name)
        worker = self.worker()
        hold.reached()
        worker.kill()
        self.worker()

    def take_messages(self, queue):
        """Empty a queue that no worker reads."""
        with self.app.connection_for_read() as connection:
            bound = self.app.amqp.queues[queue](connection.default_channel)
            bound.declare()
            return list(iter(lambda: bound.get(no_ack=True), None))

    def script(self, module):
        return self._start(Process, module, [sys.executable, "-m", module], None, {})

    def _start(self, kind, name, command, secret_key, durable):
        databases = {one: connections[one].settings_dict for one in ("default", self.database)}
        databases[self.database] = {**databases[self.database], **self.connection}
        given = {
            "SECRET_KEY": secret_key or settings.SECRET_KEY,
            "DATABASES": databases,
            "DURABLE_AGENT": {
                "DATABASE": self.database,
                "SEND_ENABLED": True,
                "LEASE_SECONDS": LEASE_SECONDS,
                "SWEEP_SECONDS": SWEEP_SECONDS,
                **durable,
            },
            "RELEASE": self.release,
            "PROVIDER_PORT": self.provider.server_port,
            **{f"CELERY_{key.upper()}": value for key, value in self.celery.items()},
            **self.settings,
        }
        environment = {
            **os.environ,
            "DJANGO_SETTINGS_MODULE": "tests.workers.harness.settings",
            "TEST_SITE_SETTINGS": json.dumps(given),
            "C_FORCE_ROOT": "1",
        }
        fork_server = None if self._needs_a_new_interpreter(command) else next(FORK_SERVERS)
        process = kind(command, self.directory / f"{name}.log", environment, fork_server)
        self.processes.append(process)
        return process

    def _needs_a_new_interpreter(self, command):
        """Whether something must take effect before any library is imported."""
        return (
            not {"--pool=gevent", "--pool=eventlet"}.isdisjoint(command)
            or "PSYCOPG2_FOLDER" in self.settings
            or "PYTHONHASHSEED" in os.environ
        )
