"""`runs/<id>/events` from uvicorn and gunicorn, to Chromium and to the real AG-UI client.

The servers have `ATOMIC_REQUESTS`, `GZipMiddleware` and `LoginRequiredMiddleware`. They keep
everything in the PostgreSQL database in which this process keeps its runs.
"""

import json
import os
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from django.conf import settings
from django.contrib.sessions.models import Session
from django.db import connections
from django.test import Client
from playwright.sync_api import expect

from durable_agent.models import Approval
from tests.admin.browser import CHROMIUM, open_browser
from tests.conftest import only_on_postgresql
from tests.support.world import drain
from tests.web.feeds import add, chatting, customer, tell
from tests.workers.harness.processes import ROOT, Process
from tests.workers.harness.waiting import PATIENCE, eventually

pytestmark = [only_on_postgresql, pytest.mark.usefixtures("database")]

COMMANDS = {
    "uvicorn": "--factory django.core.asgi:get_asgi_application --port={port}",
    "gunicorn": "django.core.wsgi:get_wsgi_application() --threads=8 --bind=127.0.0.1:{port}",
}


class Server:
    def __init__(self, name, directory):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.name, self.url = name, f"http://127.0.0.1:{self.port}"
        self.log_file = directory / f"{name}.log"
        self.start()

    def start(self):
        database = connections["postgresql"].settings_dict
        options = {"application_name": self.name}
        given = {
            "DATABASES": {"default": {**database, "ATOMIC_REQUESTS": True, "OPTIONS": options}},
            **{
                one: getattr(settings, one)
                for one in ("SECRET_KEY", "INSTALLED_APPS", "STATIC_URL")
            },
            "ALLOWED_HOSTS": ["127.0.0.1"],
            "ROOT_URLCONF": "tests.web.served",
            "CELERY_BROKER_URL": "memory://",
            "MIDDLEWARE": [
                "django.middleware.gzip.GZipMiddleware",
                *settings.MIDDLEWARE,
                "tests.web.served.LoginRequiredUnlessInABurst",
            ],
        }
        environment = {
            **os.environ,
            "DJANGO_SETTINGS_MODULE": "tests.workers.harness.settings",
            "TEST_SITE_SETTINGS": json.dumps(given),
        }
        environment.pop("DJANGO_ALLOW_ASYNC_UNSAFE", None)
        arguments = COMMANDS[self.name].format(port=self.port).split()
        command = [sys.executable, "-m", self.name, *arguments]
        self.process = Process(command, self.log_file, environment)

    def connect(self):
        def attempt():
            try:
                return socket.create_connection(("127.0.0.1", self.port), PATIENCE)
            except ConnectionRefusedError:
                assert self.process.leader.poll() is None, self.process.log

        return eventually(attempt, f"{self.name} to listen")

    def request(self, path, session):
        viewer = self.connect()
        headers = f"Host: 127.0.0.1\r\nAccept-Encoding: gzip\r\nCookie: sessionid={session}"
        viewer.sendall(f"GET {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        return viewer

    def count_connections(self):
        with connections["postgresql"].cursor() as cursor:
            cursor.execute(
                "SELECT count(*) FROM pg_stat_activity "
                "WHERE datname = current_database() AND application_name = %s",
                [self.name],
            )
            return cursor.fetchone()[0]


@pytest.fixture(scope="module")
def servers(django_db_setup, tmp_path_factory):
    every = {name: Server(name, tmp_path_factory.mktemp(name)) for name in COMMANDS}
    yield every
    for one in every.values():
        one.process.kill()
    assert [one.process.log for one in every.values() if "Traceback" in one.process.log] == []


@pytest.fixture
def ada():
    (user := customer()).save(using="postgresql")
    return type(user).objects.get()


@pytest.fixture
def session(ada):
    (client := Client()).force_login(ada)
    Session.objects.get().save(using="postgresql")
    return client.session.session_key


def read_until(viewer, text):
    got = b""
    while text.encode() not in got:
        more = viewer.recv(65_536)
        assert more, got
        got += more
    return got.decode()


def off_the_loop(action, *arguments):
    """Under Playwright's event loop, a workflow's steps would give something to await."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(action, *arguments).result()
        thread.submit(connections.close_all).result()


def drain_once_approved(run):
    eventually(Approval.objects.filter(run=run, state="approved").exists, "the approval")
    drain()


@pytest.mark.parametrize("name", COMMANDS)
def test_each_piece_leaves_at_once_and_uncompressed(servers, name, ada, session):
    run = chatting(ada)
    with servers[name].request(f"/durable/runs/{run.pk}/events", session) as viewer:
        headers = read_until(viewer, "STATE_SNAPSHOT").lower()
        add(run, "text", "Hel")
        read_until(viewer, '"delta":"Hel"')
        tell(run, "end")
        read_until(viewer, "RUN_FINISHED")
    for expected in ("content-type: text/event-stream", "x-accel-buffering: no", "no-store"):
        assert expected in headers


def test_viewers_share_three_connections_which_close_when_they_leave(servers, ada, session):
    server, run, counts = servers["uvicorn"], chatting(ada), []
    path = f"/durable/runs/{run.pk}/events"
    with ExitStack() as stack:
        for viewer in [
            stack.enter_context(server.request(f"{path}?burst", session)) for _ in range(40)
        ]:
            counts.append(server.count_connections())
            read_until(viewer, "STATE_SNAPSHOT")
        assert max(counts) <= 3
        for _ in range(5):  # For each of these, the middleware opens a connection.
            read_until(stack.enter_context(server.request(path, session)), "STATE_SNAPSHOT")
        eventually(lambda: server.count_connections() <= 3, "those to be closed")
    eventually(lambda: server.count_connections() == 0, "the server to notice that all have left")


@pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")
def test_a_page_ends_with_each_answer_once(servers, ada, session, provider):
    server, run = servers["uvicorn"], chatting(ada)
    server.connect().close()

    def shows(*texts):
        items = "window.run?.items.map((item) => item.text ?? item.name)"
        page.wait_for_function(f"(texts) => String({items}) === texts", arg=",".join(texts))

    with open_browser(server.url) as visit:
        page = visit(None, f"/page/{run.pk}")
        page.wait_for_function("window.run?.status === 'gone'")
        page.context.add_cookies([{"name": "sessionid", "value": session, "url": server.url}])
        add(run, "answer", "revised away", position=9)
        page.reload()
        shows("revised away")
        add(run, "retract", position=9)
        add(run, "event", "looking")
        add(run, "text", "Wro")
        shows("looking", "Wro")
        page.reload()
        add(run, "text", "ng")
        shows("looking", "Wrong")
        add(run, "retract")
        add(run, "text", "Hel")
        shows("looking", "Hel")

        server.process.kill()
        add(run, "answer", "Hello")
        add(run, "text", "Draft", position=2)
        server.start()
        shows("looking", "Hello", "Draft")
        add(run, "answer", "Shall I?", position=2)
        off_the_loop(tell, run, "refund")
        page.wait_for_function("window.run.approvals[0]?.content.amount === 40")
        assert "10,000" in page.evaluate("run.approvals[0].reject('x'.repeat(10001)).catch(String)")
        page.get_by_role("button", name="Confirm").click()
        off_the_loop(drain_once_approved, run)
        off_the_loop(tell, run, "end")
        page.wait_for_function("window.run.status === 'completed' && !run.approvals.length")
        shows("looking", "Hello", "Shall I?")
        expect(page.locator("#chat p")).to_have_text(["looking", "Hello", "Shall I?"])

        # A bare EventSource reconnects after the end, and is then told to stop.
        ends = page.evaluate(
            """(url) => new Promise((resolve) => {
                const source = new EventSource(url), types = [];
                source.onmessage = ({data}) => types.push(JSON.parse(data).type);
                source.onerror = () => source.readyState === source.CLOSED && resolve(types);
            })""",
            f"/durable/runs/{run.pk}/events",
        )
    assert (ends.count("RUN_FINISHED"), provider.received["refund"]) == (1, [40])


@pytest.mark.skipif(
    not (shutil.which("node") and (ROOT / ".npm/node_modules/@ag-ui/client").exists()),
    reason="@ag-ui/client is not installed",
)
def test_the_ag_ui_client_approves_an_interrupt_and_keeps_its_own_messages(
    servers, ada, session, provider, tmp_path
):
    server, run, token = servers["gunicorn"], chatting(ada), "a" * 32
    server.connect().close()
    headers = {"Cookie": f"sessionid={session}; csrftoken={token}", "X-CSRFToken": token}
    url = f"{server.url}/durable/runs/{run.pk}/events"
    command = ["node", "tests/web/agui_client.cjs", url, json.dumps(headers)]
    client = Process(command, tmp_path / "client.log")
    with ExitStack() as stack:
        stack.callback(client.kill)
        add(run, "text", "Wrong")
        client.logs("got Wrong")
        add(run, "retract")
        add(run, "text", "Shall")
        client.logs("got Shall")
        add(run, "answer", "Shall I?")
        add(run, "text", "Half", position=2)  # Of another branch, and open at the interrupt.
        tell(run, "refund")
        drain_once_approved(run)
        eventually(lambda: client.log.count("got Half") == 2, "the second request")
        add(run, "answer", "Half done.", position=2)
        tell(run, "end")
        assert client.exit_status() == 0, client.log

    asked, ended = [json.loads(one) for one in client.log.splitlines() if not one.startswith("got")]
    [interrupt] = asked["interrupts"]
    assert asked["texts"] == ["Refund, please.", "Shall I?", "Half"]
    assert interrupt["metadata"]["content"] == {"amount": 40}
    assert interrupt["metadata"]["digest"] == run.approvals.get().digest
    assert ended["texts"] == ["Refund, please.", "Shall I?", "Half done."]
    assert (ended["state"]["theme"], ended["state"]["durable"]["status"]) == ("dark", "completed")
    assert provider.received["refund"] == [40]
