"""Put every message of a file through the example site while its workers are killed at random.

The judges are the two providers, a model server and a mail server on loopback, which keep their
own records. The run has a database and a queue of its own, and removes both.
"""

from __future__ import annotations

import json
import os
import random
import re
import signal
import tempfile
import threading
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit
from uuid import uuid4

import psycopg
from rich.console import Console

from project.demo import stage
from project.demo.mailserver import HOST, MailServer
from project.demo.processes import Service, Trouble, exit_with
from project.environment import ROOT

if TYPE_CHECKING:  # These import models, so they are loaded once Django is set up.
    from project.demo.audit import Count
    from project.demo.shift import Shift

WORKERS = 2
STALL_SECONDS = 180
PROVIDER_SECONDS = 0.05  # Each provider acts, and then takes up to this long to answer.

console = Console(highlight=False, markup=False)


class ModelServer(ThreadingHTTPServer):
    """Numbers its answers for each ticket, so that a draft shows which request produced it."""

    def __init__(self) -> None:
        super().__init__((HOST, 0), _Completions)
        self.requests: Counter[int] = Counter()
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Clients die in the middle of requests here."""


class _Completions(BaseHTTPRequestHandler):
    server: ModelServer

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        ticket = number_after("Ticket: ", request["messages"][-1]["content"])
        with self.server.lock:
            self.server.requests[ticket] += 1
            reply = f"Draft {self.server.requests[ticket]}"
        time.sleep(random.uniform(0, PROVIDER_SECONDS))
        usage = {"prompt_tokens": 1, "completion_tokens": 1}
        body = json.dumps({"choices": [{"message": {"content": reply}}], "usage": usage}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Nothing: `requests` is the log."""


class Killer:
    """The times and the kinds of its kills follow from the seed."""

    def __init__(self, workers: Sequence[Service], seed: int, mean_seconds: float) -> None:
        self.workers, self.mean_seconds = workers, mean_seconds
        self.chance = random.Random(seed)
        self.whole = self.single = 0
        self.due = time.monotonic() + self._pause()

    def strike_if_due(self) -> None:
        if time.monotonic() < self.due:
            return
        worker = self.chance.choice(self.workers)
        is_whole, pick = self.chance.random() < 0.25, self.chance.random()
        if pool := worker.forks():  # With none it is still starting, and has nothing to lose.
            if is_whole:
                worker.kill()
                worker.start()
                self.whole += 1
            else:
                with suppress(ProcessLookupError):
                    os.kill(pool[int(pick * len(pool))], signal.SIGKILL)
                    self.single += 1
        self.due = time.monotonic() + self._pause()

    def revive(self) -> None:
        """Celery gives up when a pool process dies while the pool starts."""
        for worker in self.workers:
            if worker.has_ended():
                worker.kill()
                worker.start()

    def _pause(self) -> float:
        return self.chance.uniform(0, 2 * self.mean_seconds)


def main() -> bool:
    options = _options()
    mail = MailServer(delay=lambda: random.uniform(0, PROVIDER_SECONDS))
    with ExitStack() as stack:
        model = stack.enter_context(ModelServer())
        stack.callback(model.shutdown)
        os.environ.update(
            DESK_STATE=options.state or stack.enter_context(tempfile.TemporaryDirectory()),
            DATABASE_URL=stack.enter_context(_scratch_database(options.postgresql)),
            CELERY_BROKER_URL=options.redis,
            OPENAI_BASE_URL=f"http://{HOST}:{model.server_port}/v1",
            OPENAI_MODEL="soak",
            OPENAI_API_KEY="",
            no_proxy=HOST,
        )
        ready = stack.enter_context(stage.set_up("soak", mail))
        from project.demo import audit, inbox, shift

        messages, total = inbox.read(options.tickets)
        stack.enter_context(ready.servers())
        ours = stack.enter_context(shift.Shift(ready.name))
        console.print(f"{total:,} messages on PostgreSQL and Redis, with seed {options.seed}.")
        started = time.monotonic()
        ours.start(messages)
        workers = [stack.enter_context(ready.worker()) for _ in range(WORKERS)]
        killer = Killer(workers, options.seed, options.kill_every)
        _work_off(ours, total, killer)
        seconds = time.monotonic() - started
        counts = [
            *outcomes(ours, total, mail),
            *audit.of_mail(ours, mail),
            *_drafts(ours, model),
            *audit.of_receipts(ours),
            audit.Count("Whole workers killed", killer.whole),
            audit.Count("Single pool processes killed", killer.single),
            audit.Count("Seconds", round(seconds)),
        ]
    console.print(audit.table(counts))
    if not killer.whole + killer.single:
        raise Trouble("The work ended before any kill. Give more messages, or lower --kill-every.")
    return not any(count.is_wrong for count in counts)


def _work_off(shift: Shift, total: int, killer: Killer) -> None:
    """Approve and kill until every run has ended or is blocked."""
    unsettled = shift.runs.filter(finished_at=None).exclude(state="blocked")
    before, deadline = None, 0.0
    with console.status("") as status:
        while left := unsettled.count():
            for approval in shift.waiting[:50]:
                shift.approve([approval])
                killer.strike_if_due()
            killer.strike_if_due()
            killer.revive()
            if (now := (left, shift.tickets.count())) != before:
                before, deadline = now, time.monotonic() + STALL_SECONDS
            if time.monotonic() > deadline:
                raise Trouble(f"{left:,} runs stopped moving. --state keeps the workers' log.")
            status.update(f"{total - left:,} of {total:,}; {killer.whole + killer.single} kills")
            time.sleep(0.2)


def outcomes(shift: Shift, total: int, mail: MailServer) -> Iterator[Count]:
    from project.demo.audit import Count

    blocked_runs = shift.runs.filter(state="blocked")
    in_doubt = blocked_runs.filter(operations__kind="send", operations__state="unknown")
    blocked, unknown = (
        set(shift.tickets.filter(run_id__in=runs.values("pk")).values_list("pk", flat=True))
        for runs in (blocked_runs, in_doubt)
    )
    arrived = set(mail.copies())
    yield Count("Tickets", shift.tickets.count(), total)
    yield Count("Messages at the mail server", len(mail.arrivals))
    yield Count("Completed", shift.runs.filter(state="completed").count())
    yield Count("Blocked on an unknown send that did arrive", len(unknown & arrived))
    yield Count("Blocked on an unknown send that did not", len(unknown - arrived))
    yield Count("Blocked for another reason", blocked_runs.count() - len(unknown))
    lost = total - len(arrived - blocked) - blocked_runs.count()
    yield Count("Neither arrived nor blocked", lost, 0)


def _drafts(shift: Shift, model: ModelServer) -> Iterator[Count]:
    """A stored draft must be the answer to its ticket's last request."""
    from durable_agent.models import Approval
    from project.demo.audit import Count

    ticket_of = dict(shift.tickets.values_list("run_id", "pk"))
    stored = {  # Newest first, so that the draft which was reviewed first is the one kept.
        ticket_of[approval.run_id]: number_after("Draft ", approval.content["email"]["body"])
        for approval in Approval.objects.filter(run__in=shift.runs).order_by("-pk")
    }
    yield Count("Requests at the model server", model.requests.total())
    yield Count("Drafts stored", len(stored))
    yield Count("Drafts lost in a kill, and bought again", sum(n > 1 for n in stored.values()))
    again = sum(model.requests[ticket] != number for ticket, number in stored.items())
    yield Count("Stored drafts requested again", again, 0)


def number_after(opening: str, text: str) -> int:
    found = re.match(rf"{opening}(\d+)", text)
    assert found, f"{text[:40]!r} does not begin with {opening!r}."
    return int(found[1])


@contextmanager
def _scratch_database(server: str) -> Iterator[str]:
    name = f"durable_soak_{uuid4().hex[:8]}"
    try:
        connection = psycopg.connect(server, autocommit=True)
    except psycopg.Error as error:
        raise Trouble(f"PostgreSQL cannot be used. Check --postgresql.\n{error}") from None
    with connection:
        connection.execute(f"CREATE DATABASE {name}")
        try:
            yield urlsplit(server)._replace(path=f"/{name}").geturl()
        finally:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


def _options() -> Namespace:
    parser = ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    add = parser.add_argument
    add("tickets", nargs="?", default=str(ROOT / "fixtures/tickets.csv"), help="CSV or NDJSON.")
    add("--postgresql", metavar="URL", default="postgres://postgres@127.0.0.1:5432/postgres")
    add("--redis", metavar="URL", default="redis://127.0.0.1:6379/0")
    add("--seed", type=int, default=1)
    add("--kill-every", type=float, default=2, metavar="SECONDS", help="On average. Default: 2.")
    add("--state", metavar="FOLDER", help="Keep the workers' log here.")
    return parser.parse_args()


if __name__ == "__main__":
    exit_with(main)
