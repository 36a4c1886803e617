"""The example site runs in processes of its own: it has its own settings and Celery app."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit
from uuid import uuid4

import psycopg
import pytest

from tests.example import stripe_mock
from tests.support import services
from tests.workers.harness.fork_server import ForkServer

ROOT = Path(__file__).parents[2]

_SITES_OWN = ("CELERY_", "DATABASE_", "DEBUG", "DEFAULT_FROM", "DESK_", "DJANGO_", "EMAIL_")
_SITES_OWN += ("ANTHROPIC_", "FORCE_COLOR", "LEASE_", "OPENAI_", "SECRET_KEY", "SEND_", "STRIPE_")

_PATH = os.environ.get("PYTHONPATH", "")
_HIDING = str(Path(__file__).with_name("without_sdks"))
_PATH_WITHOUT_SDKS = os.pathsep.join(filter(None, [_HIDING, _PATH]))
_FORK_SERVER = ForkServer(ROOT, PYTHONPATH=_PATH_WITHOUT_SDKS)


class Site:
    def __init__(self, folder):
        self.folder, self.state = folder, folder / "state"
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith(_SITES_OWN)}
        self.environment |= {"DESK_STATE": str(self.state), "COLUMNS": "200", "no_proxy": "*"}
        self.environment["PYTHONPATH"] = _PATH_WITHOUT_SDKS
        self.has_sdks = False

    def install_sdks(self):
        """A site has no model's SDK until this is called."""
        self.environment["PYTHONPATH"], self.has_sdks = _PATH, True

    def install_openai(self):
        """Only the SDK that the chat needs, as after `make demo`."""
        self.environment["DESK_SDK"], self.has_sdks = "openai", True

    def start(self, *arguments, **options):
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        command = [sys.executable, *map(str, arguments)]
        return subprocess.Popen(
            command, cwd=ROOT, env=self.environment, text=True, **pipes | options
        )

    def run(self, *arguments, status=0):
        """What `python ARGUMENTS` printed."""
        with self.start(*arguments) as process:
            try:
                output = process.stdout.read()
                process.wait()
            finally:
                process.kill()
        assert process.returncode == status, output
        return output

    def ask(self, code):
        """Run `code` in the site's shell, and return what it left in `answer`."""
        script = f"{code}\nimport json; print(json.dumps(answer, default=str))"
        run = self.run if self.has_sdks else self._run_forked
        return json.loads(run("-m", "manage", "shell", "-c", script).splitlines()[-1])

    def _run_forked(self, *arguments):
        (log := self.folder / "forked.log").write_text("")
        process = _FORK_SERVER.start([sys.executable, *arguments], log, self.environment)
        try:
            assert process.wait() == 0, log.read_text()
        finally:
            process.kill()
        return log.read_text()

    def file(self, content):
        path = self.folder / "messages.csv"
        path.write_text(content)
        return path


def counts(output):
    """The table that the demo and the soak end with."""
    rows = re.findall(r"^ *(\S.*?)  +([\d,]+)(?: +ok)? *$", output, re.MULTILINE)
    return {label: int(number.replace(",", "")) for label, number in rows}


@pytest.fixture(scope="session")
def empty_tables(tmp_path_factory):
    """The site's SQLite file, migrated once for all tests."""
    site = Site(tmp_path_factory.mktemp("migrated"))
    site.run("manage.py", "migrate")
    return site.state / "db.sqlite3"


@pytest.fixture
def new_site(tmp_path):
    """As a newcomer finds it, with no database."""
    return Site(tmp_path)


@pytest.fixture
def site(new_site, empty_tables):
    new_site.state.mkdir(mode=0o700)
    shutil.copy(empty_tables, new_site.state)
    return new_site


@pytest.fixture
def postgresql_url():
    name, server = f"durable_example_{uuid4().hex[:8]}", services.url("postgresql")
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        yield urlsplit(server)._replace(path=f"/{name}").geturl()
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def model(site):
    """An OpenAI-like server that the site is pointed at. It keeps its requests.

    It answers with each list of tool calls in `calls`, and after that with `reply`.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append((self.path, self.headers["Authorization"], body))
            message = {"content": server.reply}
            if server.calls:
                calls = [{"function": call} for call in server.calls.pop(0)]
                message = {"content": None, "tool_calls": calls}
            reply = json.dumps({"choices": [{"message": message}]}).encode()
            self.send_response(server.status)
            self.send_header("Content-Length", str(len(reply)))
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(reply)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.status, server.reply = [], 200, "We are on it."
        server.calls = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        site.environment |= {
            "OPENAI_BASE_URL": f"http://127.0.0.1:{server.server_port}/v1/",
            "OPENAI_MODEL": "small",
            "OPENAI_API_KEY": "key-for-tests",
        }
        yield server
        server.shutdown()


@pytest.fixture
def stripe(site):
    """A Stripe mock, which the site reaches through `stripe.proxy`."""
    if not stripe_mock.is_installed():
        pytest.skip("stripe-stateful-mock is not installed; `make test` does that with npm")
    with stripe_mock.running() as mock:
        site.environment |= {
            "SEND_ENABLED": "true",
            "STRIPE_API_KEY": stripe_mock.KEY,
            "STRIPE_API_BASE": mock.proxy.url,
        }
        yield mock
