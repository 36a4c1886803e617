"""Follow the README's quick start outside the checkout, from a wheel and from a git URL."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import venv
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECTION = (ROOT / "README.md").read_text().split("## Quick start")[1].split("\n## ")[0]
REPLY = "You asked: Where is my card? It is on its way.\n"


class Site:
    def __init__(self, folder: Path, source: str, processes: ExitStack) -> None:
        self.folder, self.processes = folder, processes
        venv.create(folder / "venv", with_pip=True)
        with socket.socket() as spare:
            spare.bind(("127.0.0.1", 0))
            port = spare.getsockname()[1]
        self.environment = {
            **os.environ,
            "PATH": f"{folder / 'venv/bin'}{os.pathsep}{os.environ['PATH']}",
            "CLONE": source,
            "CELERY_BROKER_URL": f"redis://127.0.0.1:{port}/0",
            "DJANGO_SUPERUSER_PASSWORD": "for this test only",
        }
        self.start(f"redis-server --bind 127.0.0.1 --port {port} --save ''")

    def run(self, command: str) -> str:
        done = subprocess.run(
            command,
            shell=True,
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=600,
        )
        if done.returncode:
            sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    def start(self, command: str) -> None:
        quiet = subprocess.DEVNULL
        process = subprocess.Popen(
            f"exec {command}",
            shell=True,
            cwd=self.folder,
            env=self.environment,
            stdout=quiet,
            stderr=quiet,
        )
        self.processes.enter_context(process)
        self.processes.callback(process.terminate)

    def follow_the_readme(self) -> None:
        for language, block in re.findall(r"```(\w+)\n(.*?)```", SECTION, re.DOTALL):
            if language == "python":
                with (self.folder / block.split()[1]).open("a") as file:
                    file.write(block)
                continue
            for line in block.splitlines():
                if line.endswith("&"):
                    self.start(line.removesuffix("&"))
                elif "createsuperuser" in line:
                    self.run(f"{line} --noinput --username ada --email ada@example.com")
                elif "runserver" not in line:
                    self.run(line)

    def approve_on_the_page(self) -> None:
        (self.folder / "approve.py").write_text(APPROVE)
        self.run("python manage.py shell --command 'import approve'")


APPROVE = """
from django.contrib.auth.models import User
from django.test import Client
from durable_agent.models import Approval

client, approval = Client(headers={"host": "127.0.0.1"}), Approval.objects.get()
client.force_login(User.objects.get())
page = f"/admin/durable_agent/approval/{approval.pk}/"
assert b"Where is my card?" in client.get(page, follow=True).content
client.post(f"{page}approve/", {"digest": approval.digest})
"""


def check(source: str) -> None:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as processes:
        site = Site(Path(folder), source, processes)
        site.follow_the_readme()
        assert list(site.folder.glob("venv/lib/*/site-packages/durable_agent/py.typed"))
        outbox = site.folder / "outbox.txt"
        assert not outbox.exists(), "The reply left before it was approved."
        site.approve_on_the_page()
        for _ in range(60):
            if "completed" in site.run("python manage.py durable list"):
                break
            time.sleep(1)
        assert outbox.read_text() == REPLY
        print(site.run("python manage.py durable verify"), end="")


def main() -> None:
    with tempfile.TemporaryDirectory() as dist:
        build = [sys.executable, "-m", "build", "--wheel", "--outdir", dist, str(ROOT)]
        subprocess.run(build, check=True, capture_output=True)
        for source in (str(next(Path(dist).iterdir())), f"git+{ROOT.as_uri()}"):
            print(f"The quick start, from {source}")
            check(source)


if __name__ == "__main__":
    main()
