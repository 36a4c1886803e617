"""Follow docs/tutorial.md in a new site outside the checkout, with the package built as a wheel.

Each Python block is added to the file that its first line names, and each command is run. A command
in a `console` block must print what the page shows. Where the text says to press Approve or Reject,
that is done in the running site's admin. Only the ports differ from a reader's.
"""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx

ROOT = Path(__file__).resolve().parents[1]
PARTS = re.compile(r"```(\w+)\n(.*?)```|press\s\*\*(Approve|Reject)\*\*", re.DOTALL)
# What differs from one reader to the next: ids, times, durations and the terminal's width.
VARYING = re.compile(r"[0-9a-f-]{36}|\d{4}-\d\d-\d\d [\d:]+|in [\d.]+s.*| +(?=\[100%\])")
ONLY_READS = re.compile(r"cat |grep |python manage.py durable list")
INBOX = "/admin/durable_agent/approval/"
USERNAME, PASSWORD = "ada", "for this test only"


class Reader:
    def __init__(self, folder: Path, wheel: Path, cleanup: ExitStack) -> None:
        self.folder, self.cleanup = folder, cleanup
        self.terminals: dict[str, subprocess.Popen[bytes]] = {}
        redis_port, self.web_port = spare_port(), spare_port()
        self.environment = {
            **os.environ,
            "PATH": f"{folder / '.venv/bin'}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": "",
            "CLONE": str(wheel),
            "CELERY_BROKER_URL": f"redis://127.0.0.1:{redis_port}/0",
            "DJANGO_SUPERUSER_PASSWORD": PASSWORD,
        }
        self.browser = cleanup.enter_context(
            httpx.Client(
                base_url=f"http://127.0.0.1:{self.web_port}",
                follow_redirects=True,
                timeout=60,
                trust_env=False,
            )
        )
        self.open_terminal(f"redis-server --bind 127.0.0.1 --port {redis_port} --save ''")

    def follow(self, page: str) -> None:
        for language, block, button in PARTS.findall(page):
            if button:
                self.decide(button)
            elif language == "python":
                with (self.folder / block.split()[1]).open("a") as file:
                    file.write(block)
            elif language == "console":
                for exchange in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
                    self.expect(*exchange.split("\n", 1))
            else:
                for command in block.splitlines():
                    self.enter(command)

    def enter(self, command: str) -> None:
        if command.startswith("celery "):
            self.open_terminal(command, ready=" ready.")
        elif command.endswith("runserver"):
            self.open_terminal(f"{command} {self.web_port} --noreload")
        elif command.endswith("createsuperuser"):
            self.run(f"{command} --noinput --username {USERNAME} --email ada@example.com")
        else:
            self.run(command)

    def expect(self, command: str, shown: str) -> None:
        """A command that only reads is repeated, since the worker may not have got that far yet."""

        def compare() -> None:
            printed = self.run(command)
            assert VARYING.sub("", printed) == VARYING.sub("", shown), f"{command}\n{printed}"

        eventually(compare, seconds=90 if ONLY_READS.match(command) else 0)

    def run(self, command: str) -> str:
        done = subprocess.run(
            ["bash", "-c", command],
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
        return done.stdout

    def open_terminal(self, command: str, ready: str = "") -> None:
        """Start a command that keeps running, and wait until it has printed `ready`."""
        if earlier := self.terminals.get(command):
            assert earlier.wait(timeout=30) == -signal.SIGKILL, f"{command} was not killed."
        log = self.folder.parent / f"{command.split()[0]}.log"
        with log.open("w") as output:
            self.terminals[command] = process = subprocess.Popen(
                ["bash", "-c", f"exec {command}"],
                cwd=self.folder,
                env=self.environment,
                stdout=output,
                stderr=output,
            )
        self.cleanup.enter_context(process)
        self.cleanup.callback(process.terminate)

        def is_ready() -> None:
            assert ready in log.read_text(), f"{command} is not ready:\n{log.read_text()}"

        eventually(is_ready, seconds=90)

    def decide(self, button: str) -> None:
        """Press Start reviewing until an approval opens, and then press this button on its page."""

        def review() -> None:
            if "sessionid" not in self.browser.cookies:
                self.browser.get("/admin/login/")
                self.submit("/admin/login/", username=USERNAME, password=PASSWORD, next=INBOX)
            page = self.submit(f"{INBOX}next/")
            digest = re.search(r'name="digest" value="(\w+)"', page.text)
            assert digest, "Nothing waits for approval."
            note = "Too curt." if button == "Reject" else ""
            action = page.url.path.replace("/change/", f"/{button.lower()}/")
            self.submit(action, digest=digest[1], note=note)

        eventually(review, seconds=90)

    def submit(self, path: str, **fields: str) -> httpx.Response:
        fields["csrfmiddlewaretoken"] = self.browser.cookies["csrftoken"]
        return self.browser.post(path, data=fields).raise_for_status()


def eventually(check: Callable[[], None], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(AssertionError, httpx.ConnectError):
            return check()
        time.sleep(0.5)
    return check()


def spare_port() -> int:
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        return int(spare.getsockname()[1])


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as cleanup:
        dist, site, from_git = (Path(scratch, name) for name in ("dist", "site", "from-git"))
        build = [sys.executable, "-m", "build", "--wheel", "--outdir", str(dist), str(ROOT)]
        subprocess.run(build, check=True, capture_output=True)
        site.mkdir()
        reader = Reader(site, next(dist.iterdir()), cleanup)
        reader.follow((ROOT / "docs/tutorial.md").read_text())
        assert list(site.glob(".venv/lib/*/site-packages/durable_agent/py.typed"))
        print("The tutorial works, from a wheel.")

        requirement = f"django-durable-agent @ git+file://localhost{ROOT}"
        reader.run(f"pip install --no-deps --no-compile --target '{from_git}' '{requirement}'")
        assert (from_git / "durable_agent/py.typed").exists()
        print("The package installs from a git URL.")


if __name__ == "__main__":
    main()
