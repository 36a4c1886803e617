"""Starts `python -m MODULE` by forking a process that has already imported the usual libraries.

Those imports are most of the CPU time that a test of real workers takes. The server reads no
settings and has no Celery app, so each child still sets Django up and imports its tasks itself.

A worker that must act before those imports, as gevent does, needs a case in
`Site._needs_a_new_interpreter`.
"""

import atexit
import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from importlib import import_module

LIBRARIES = [
    "celery.app.amqp",
    "celery.app.trace",
    "celery.apps.worker",
    "celery.bin.celery",
    "celery.concurrency.prefork",
    "celery.worker.consumer",
    "celery.worker.control",
    "celery.worker.strategy",
    "cryptography.hazmat.primitives.serialization",
    "django.contrib.auth.hashers",
    "django.core.mail",
    "django.core.management",
    "django.db.backends.postgresql.base",
    "django.db.backends.sqlite3.base",
    "django.db.migrations",
    "django.urls",
    "durable_agent",
    "httpx",
    "kombu.transport.redis",
]


class ForkServer:
    """The test's end. The server starts when it is first asked, and ends with this process."""

    def __init__(self, folder, **environment):
        self.folder, self.server, self.guard = folder, None, threading.Lock()
        # Celery reads C_FORCE_ROOT when it is imported.
        self.environment = {**os.environ, "C_FORCE_ROOT": "1", **environment}
        self.environment.pop("DJANGO_SETTINGS_MODULE", None)

    def start(self, command, log_file, environment):
        _python, _m, *arguments = command
        return Child(self, self.ask(start=arguments, log=str(log_file), environment=environment))

    def ask(self, **request):
        with self.guard:
            self.server = self.server or self._launch()
            print(json.dumps(request), file=self.server.stdin, flush=True)
            return json.loads(self.server.stdout.readline())

    def _launch(self):
        server = subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=self.folder,
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        atexit.register(server.communicate)
        return server


class Child:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, server, pid):
        self.server, self.pid, self.returncode = server, pid, None

    def poll(self):
        if self.returncode is None:
            self.returncode = self.server.ask(poll=self.pid)
        return self.returncode

    def wait(self, timeout=float("inf")):
        give_up_at = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > give_up_at:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def serve():
    """Answer the test's requests, one line of JSON each. Only a child returns, with its request."""
    for line in sys.stdin:
        request = json.loads(line)
        if "poll" in request:
            has_ended, status = os.waitpid(request["poll"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if has_ended else None
        elif answer := os.fork():
            while os.getpgid(answer) != answer:  # The test may signal the group at once.
                time.sleep(0.001)
        else:
            os.setsid()
            return request
        print(json.dumps(answer), flush=True)
    sys.exit()


def become(start, log, environment):
    with open(os.devnull) as nothing, open(log, "ab") as output:
        for descriptor, file in enumerate([nothing, output, output]):
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = start
    runpy.run_module(start[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    for library in LIBRARIES:
        import_module(library)
    gc.freeze()
    become(**serve())
