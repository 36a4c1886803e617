"""The example site, set up in this process so that its mail can reach only our own server.

Everything that it starts goes to a queue of its own. So its workers never take another run in the
same database, and no other worker takes one of its runs.
"""

import os
import secrets
import socket
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import certifi
import django
from django.conf import settings
from django.core.management import call_command
from kombu.exceptions import OperationalError

from project import celery_app
from project.demo.mailserver import HOST, MailServer
from project.demo.processes import Service, Trouble

LEASE_SECONDS = 5  # How soon a dead worker is noticed.


@dataclass(frozen=True)
class Stage:
    name: str
    mail: MailServer

    def worker(self) -> Service:
        node = f"{self.name}-{secrets.token_hex(2)}@localhost"
        command = f"-m celery --app project worker --concurrency 2 --hostname {node}"
        alone = "--without-gossip --without-mingle --loglevel info"
        return Service("worker", settings.STATE / "worker.log", *f"{command} {alone}".split())

    def web_server(self) -> tuple[Service, int]:
        """Django's own. It has a thread for each request, so it can stream a run's feed."""
        with socket.create_server((HOST, 0)) as probe:
            port = probe.getsockname()[1]
        command = ["manage.py", "runserver", "--noreload", f"{HOST}:{port}"]
        return Service("web server", settings.STATE / "web.log", *command), port

    @contextmanager
    def servers(self) -> Iterator[None]:
        """The database has its tables and the broker our queue, which is removed afterwards."""
        call_command("migrate", verbosity=0)
        with celery_app.connection_for_write() as broker:
            try:
                broker.ensure_connection(max_retries=0)
            except OperationalError as error:
                raise Trouble(
                    f"The broker at {broker.as_uri()} does not answer ({error}). "
                    "Start it, or unset CELERY_BROKER_URL."
                ) from None
        try:
            yield
        finally:
            with suppress(Exception), celery_app.connection_for_write() as broker:
                broker.ensure_connection(max_retries=0)
                queue = celery_app.amqp.queues[self.name](broker.default_channel)
                queue.declare()
                queue.delete()
                queue.exchange.delete()


@contextmanager
def set_up(purpose: str, mail: MailServer) -> Iterator[Stage]:
    """Call it before anything reads Django's settings. Child processes inherit the environment."""
    name = f"{purpose}-{secrets.token_hex(4)}"
    with mail, tempfile.NamedTemporaryFile(suffix=".pem") as trusted:
        trusted.write(mail.authority.cert_pem.bytes() + _authorities_of_the_drafter())
        trusted.flush()
        os.environ.update(
            DJANGO_SETTINGS_MODULE="project.settings",
            DESK_QUEUE=name,
            LEASE_SECONDS=str(LEASE_SECONDS),
            SEND_ENABLED="true",
            DEFAULT_FROM_EMAIL="",
            EMAIL_HOST=HOST,
            EMAIL_PORT=str(mail.port),
            EMAIL_HOST_USER="",
            EMAIL_HOST_PASSWORD="",
            EMAIL_USE_TLS="true",
            SSL_CERT_FILE=trusted.name,
        )
        django.setup()
        yield Stage(name, mail)


def _authorities_of_the_drafter() -> bytes:
    """SSL_CERT_FILE replaces the usual ones, which an HTTPS endpoint still needs."""
    if not os.environ.get("OPENAI_BASE_URL", "").lower().startswith("https:"):
        return b""
    own = os.environ.get("SSL_CERT_FILE") and ssl.get_default_verify_paths().cafile
    return Path(own or certifi.where()).read_bytes()
