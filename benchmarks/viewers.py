"""How soon a model's text is in a browser, and how many connections many viewers hold.

A real worker streams from a stand-in model, and one uvicorn process serves Chromium. Then the same
is measured while other viewers, who all connected at once, each follow a run of their own.
"""

import argparse
import os
import resource
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import ThreadingHTTPServer
from threading import Event
from typing import Any, NamedTuple

from django.contrib.auth import get_user_model
from django.test import Client
from playwright.sync_api import Page, sync_playwright

from benchmarks.stage import peak_connections, scratch_space, wait_until, worker
from benchmarks.stage.model import serving
from benchmarks.stage.watched.model import Clock
from durable_agent import notify, start

os.environ["DJANGO_SETTINGS_MODULE"] = "benchmarks.stage.watched.settings"

MEDIAN_MILLISECONDS, MOST_CONNECTIONS = 150, 4
PIECES = 400  # For longer than a check of access lasts.
_TASKS = "benchmarks.stage.watched.tasks"
_SERVER_NAME = "viewers"  # In `pg_stat_activity`.

_WATCH = """(url) => new Promise((connected) => {
    const source = new EventSource(url), delays = [];
    source.onopen = () => connected();
    window.delays = new Promise((ended) => source.onmessage = ({data}) => {
        const now = Date.now(), {type, delta} = JSON.parse(data);
        if (delta) delays.push(...delta.trim().split(" ").map((sentAt) => now - sentAt));
        if (type === "RUN_FINISHED" || type === "RUN_ERROR") source.close(), ended(delays);
    });
})"""


class Viewer(NamedTuple):
    name: str
    session: str
    run: Any

    @property
    def path(self) -> str:
        return f"/runs/{self.run.pk}/events"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--viewers", type=int, default=500)
    count = parser.parse_args().viewers
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2 * count + 1_000), most_files))

    with (
        scratch_space(),
        serving(ThreadingHTTPServer(("127.0.0.1", 0), Clock)),
        worker(1, f"--include={_TASKS}"),
        web_server() as port,
        browser(port) as page,
        ThreadPoolExecutor(1) as thread,
    ):
        from benchmarks.stage.watched.tasks import greet

        crowd = [logged_in(f"viewer-{n}", greet.s(f"viewer-{n}")) for n in range(count)]
        delays(page, "warm-up", 10)
        alone = delays(page, "alone", PIECES // 2)
        is_over = Event()
        peak = thread.submit(peak_connections, "application_name = %s", _SERVER_NAME, is_over)
        try:
            with connected(crowd, port) as seconds:
                among = delays(page, "among", PIECES)
        finally:
            is_over.set()

    print(f"One viewer: {summary(alone)}.")
    print(f"Beside {count} viewers: {summary(among)}.")
    print(
        f"They connected in {seconds:.1f} s. The server held at most {peak.result()} connections."
    )
    if max(statistics.median(alone), statistics.median(among)) > MEDIAN_MILLISECONDS:
        sys.exit(f"The target is a median of at most {MEDIAN_MILLISECONDS} ms.")
    if peak.result() > MOST_CONNECTIONS:
        sys.exit(f"The target is at most {MOST_CONNECTIONS} connections.")


def logged_in(name: str, signature: Any) -> Viewer:
    user, client = get_user_model()._default_manager.create(username=name), Client()
    client.force_login(user)
    return Viewer(name, client.cookies["sessionid"].value, start(signature, by=user))


def delays(page: Page, name: str, pieces: int) -> list[int]:
    """For each piece of one answer, the milliseconds from the model's socket to the page."""
    from benchmarks.stage.watched.tasks import answer

    viewer = logged_in(name, answer.s(pieces))
    page.context.add_cookies([{"name": "sessionid", "value": viewer.session, "url": page.url}])
    page.evaluate(_WATCH, viewer.path)
    notify(viewer.run, "go")
    found: list[int] = page.evaluate("window.delays")
    if len(found) != pieces:
        sys.exit(f"The browser got {len(found)} pieces, and not {pieces}.")
    return found


def summary(found: list[int]) -> str:
    median, slow = statistics.median(found), statistics.quantiles(found, n=20)[-1]
    return f"{median:.0f} ms from the model to the browser at the median, {slow:.0f} ms at p95"


@contextmanager
def connected(crowd: list[Viewer], port: int) -> Iterator[float]:
    """Gives how long they took to connect. Afterwards, each must get its own event and its end."""
    with ExitStack() as stack:
        began, streams = time.monotonic(), []
        for viewer in crowd:
            streams.append(stack.enter_context(socket.create_connection(("127.0.0.1", port), 60)))
            headers = f"Host: 127.0.0.1\r\nCookie: sessionid={viewer.session}"
            streams[-1].sendall(f"GET {viewer.path} HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        for stream in streams:
            read_until(stream, "STATE_SNAPSHOT")
        yield time.monotonic() - began
        for viewer in crowd:
            notify(viewer.run, "go")
        for viewer, stream in zip(crowd, streams, strict=True):
            if read_until(stream, "RUN_FINISHED").count(f'"{viewer.name}"') != 1:
                sys.exit(f"{viewer.name} did not get its event once.")


def read_until(stream: socket.socket, text: str) -> str:
    got = ""
    while text not in got:
        got += stream.recv(65_536).decode() or sys.exit(f"A stream ended after: {got}")
    return got


@contextmanager
def web_server() -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "uvicorn",
        "--factory",
        "django.core.asgi:get_asgi_application",
    ]
    command += [f"--port={port}", "--log-level=warning"]

    def listens() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, env={**os.environ, "PGAPPNAME": _SERVER_NAME}) as process:
        try:
            wait_until(listens, "uvicorn", every=0.1)
            yield port
        finally:
            process.kill()


@contextmanager
def browser(port: int) -> Iterator[Page]:
    os.environ["DJANGO_ALLOW_ASYNC_UNSAFE"] = "1"  # Playwright keeps an event loop in this thread.
    with sync_playwright() as playwright:
        offline = ["--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=offline
        ).new_page()
        page.goto(f"http://127.0.0.1:{port}/")  # Any page of the site will do, even its 404.
        yield page


if __name__ == "__main__":
    main()
