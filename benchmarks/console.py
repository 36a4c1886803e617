"""Every page of the admin with a thousand runs, and with a million runs and ten million steps.

Each page is asked for on the two databases in turn, as a user who sees everything and as users
whom `VISIBLE` limits to one tenant's label. The clock covers the queries and the rendering.
A page that seems to miss the target is measured again with more rounds, and that figure stands.
"""

import argparse
import os
import re
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any
from unittest import mock
from uuid import UUID

import django
import psycopg
from django.apps import apps
from django.conf import settings
from django.contrib.auth import get_user_model
from django.core.management import call_command
from django.db import connections
from django.test import Client
from psycopg.sql import SQL
from psycopg.sql import Identifier as Name

from benchmarks.stage.settings import SCRATCH, SERVER_URL

os.environ["DJANGO_SETTINGS_MODULE"] = "benchmarks.stage.console.settings"

SMALL = 1_000
MAX_RATIO, MAX_MS = 3, 300
ROUNDS_FOR_A_MISS = 9
ROOT = "/admin/durable_agent/"
# By the share of the runs that each one sees.
USERS = {"all": "", "30%": "large", "1%": "medium", "10 runs": "small"}

SHARED = ["", "since=1h", "since=30d", "channel=mail", "channel=payments", "channel=none"]
SHARED += ["task=gather", "task=audit", "task=deliver", "q=ticket:500", "q=none"]
SHARED += ["label=tenant=large", "label=tenant=medium", "q=customer=7"]
SHARED += ["q=Customer7@Example.com", "q=507", "q=Refund for ticket 507"]
OWN = {
    "run": [
        *(f"state__exact={one}" for one in ("completed", "queued", "running", "waiting")),
        *(f"state__exact={one}" for one in ("blocked", "failed", "cancelled")),
        *(f"reason__exact={one}" for one in ("approval", "paused")),
        "needs=failed",
        "state__exact=blocked&channel=payments&since=6h",
        "q=archive@example.com",
    ],
    "step": [
        "state__exact=failed",
        "state__exact=running",
        "kind__exact=send",
        "kind__exact=timer",
    ],
    "operation": [
        "state__exact=unknown",
        "state__exact=done",
        "dispute=any",
        "kind__exact=send",
        "needs=stuck",
    ],
    "approval": ["state=all", "state=approved", "state=unsent", "state=void", "careful__exact=1"],
    "receipt": ["kind__exact=intent", "kind__exact=decision", "kind__exact=resolution"],
}
OTHERS = ["activity/", "activity/?q=all", "activity/?q=none", "channel/"]
# An action, and the list whose every row is selected for it.
BULK = {"resume": "run/?state__exact=blocked", "resend": "operation/?state__exact=unknown"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--runs", type=int, default=1_000_000)
    add("--rounds", type=int, default=7)
    add("--keep", metavar="NAME", help="Keep the databases NAME and NAME_large, or use them again.")
    add("--pages", default="", metavar="REGEX", help="Only the pages whose names it matches.")
    add("--users", nargs="+", default=list(USERS), choices=USERS)
    options = parser.parse_args()
    with databases(options.keep, options.runs):
        misses = report(options.rounds, options.pages, options.users)
    sys.exit(f"{misses} pages are over {MAX_RATIO} times or {MAX_MS} ms." if misses else 0)


@contextmanager
def databases(kept: str | None, runs: int) -> Iterator[None]:
    names = {"default": kept or SCRATCH, "large": f"{kept or SCRATCH}_large"}
    for alias, name in names.items():
        settings.DATABASES[alias]["NAME"] = name
    django.setup()
    with psycopg.connect(SERVER_URL, autocommit=True) as server, ExitStack() as drops:
        found = server.execute("SELECT FROM pg_database WHERE datname = %s", [names["large"]])
        if not found.rowcount:
            fill(server, drops, runs)
        if kept:
            drops.pop_all()
        # Or the past hour of a kept database would be empty an hour later.
        filled_at = _rows("run", "large").latest("pk").created_at
        with mock.patch("durable_agent.reports.times.now", return_value=filled_at):
            yield


def fill(server: psycopg.Connection, drops: ExitStack, runs: int) -> None:
    from benchmarks.stage.console import copies, originals
    from durable_agent.store.connections import close_idle

    def create(alias: str, template: str) -> str:
        name: str = settings.DATABASES[alias]["NAME"]
        connections.close_all()
        close_idle()  # The engine's own. A database that has a connection cannot be copied.
        server.execute(SQL("CREATE DATABASE {} TEMPLATE {}").format(*map(Name, [name, template])))
        drops.callback(server.execute, SQL("DROP DATABASE {} WITH (FORCE)").format(Name(name)))
        return name

    small = create("default", "template1")
    call_command("migrate", verbosity=0)
    create_user = get_user_model().objects.create_superuser
    users = [create_user(name, last_name=tenant) for name, tenant in USERS.items()]
    made = originals.make(users[0])
    create("large", small)
    copies.fill("default", made, SMALL)
    copies.fill("large", made, runs)


def report(rounds: int, pattern: str, usernames: list[str]) -> int:
    for name in ("run", "step", "operation", "approval", "receipt"):
        print(f"{_rows(name, 'large').count():,} {name}s")
    if not all(_rows("run", alias).about(507) for alias in ("default", "large")):
        sys.exit("The search would find nothing in these databases. Drop them, and fill them anew.")
    print(f"{'Page':<58} {'User sees':>9} {'Small':>8} {'Large':>8} {'Ratio':>6}")
    results = []
    for user in get_user_model().objects.filter(username__in=usernames).order_by("pk"):
        (client := Client()).force_login(user)
        few, many = pages("default", user), pages("large", user)
        for name in (name for name in many if name in few and re.search(pattern, name)):
            small, large = measure(client, few[name], many[name], rounds)
            if _is_over(small, large) and rounds < ROUNDS_FOR_A_MISS:
                small, large = measure(client, few[name], many[name], ROUNDS_FOR_A_MISS)
            results.append((small, large))
            miss = " over" * _is_over(small, large)
            times = f"{small:5.0f} ms {large:5.0f} ms {large / small:6.1f}"
            print(f"{name:<58} {user.username:>9} {times}{miss}", flush=True)
    if not results:
        sys.exit(f"No page's name matches {pattern}.")
    ratios, slowest = [large / small for small, large in results], max(ms for _, ms in results)
    print(f"{len(results)} pages. Median ratio {statistics.median(ratios):.1f}, ", end="")
    print(f"highest {max(ratios):.1f}. Slowest page {slowest:.0f} ms.")
    return sum(_is_over(*times) for times in results)


def _is_over(small: float, large: float) -> bool:
    return large > min(small * MAX_RATIO, MAX_MS)


def pages(alias: str, user: Any) -> dict[str, str]:
    """By name, the address of each page on this database."""
    from durable_agent.models import labels
    from durable_agent.reports import times

    lists = [f"{name}/?{query}" for name, own in OWN.items() for query in SHARED + own]
    lists = [re.sub(r"^(run|step)/\?task", r"\1/?first_task", one) for one in lists]
    found = {one: one for one in [*OTHERS, *lists]}
    found = {"overview": "", "overview, closed and paused": "#closed", **found}
    found["run/, closed and paused"] = "run/#closed"
    found |= {
        f"confirming {action}, of all {one}": f"{one}#{action}" for action, one in BULK.items()
    }
    runs = _rows("run", alias).order_by("pk")
    if user.last_name:
        runs = runs.filter(labels.has("tenant", user.last_name))
    later = runs.filter(pk__gte=times.first_id(times.now() - timedelta(days=15)))
    from_the_middle = list(later.values_list("pk", flat=True)[:100])
    for name in OWN:
        rows = _rows(name, alias).order_by("pk")
        column = "pk__in" if name == "run" else "run__in"
        if not (middle := next(iter(rows.filter(**{column: from_the_middle})), None)):
            continue
        found[f"a page of one {name}"] = f"{name}/{middle.pk}/change/"
        every = "state=all&" * (name == "approval")
        last = {"step": "position", "receipt": "sequence"}.get(name, "pk")
        edge = middle.pk if name == "run" else f"{middle.run_id},{getattr(middle, last)}"
        found[f"{name}/, from the middle on"] = f"{name}/?{every}after={edge}"
        found[f"{name}/, from the middle on, by channel"] = (
            f"{name}/?{every}after={edge}&channel=mail"
        )
        if name == "run":
            found["run/, by id"] = f"run/?q={middle.pk}"
            found["a run's export"] = f"run/{middle.pk}/export/"
            for state in ("waiting", "blocked", "failed"):
                if run := runs.filter(state=state).last():
                    found[f"a page of one {state} run"] = f"run/{run.pk}/change/"
        elif name == "operation":
            found["operation/, by Message-ID"] = f"operation/?q=<{middle.pk}@example.com>"
            effects = _rows("observation", alias).filter(operation__run__in=from_the_middle)
            if effect := effects.first():
                found["operation/, by a provider's id"] = f"operation/?q={effect.ref}"
        elif name == "approval" and (run := runs.filter(reason="approval").last()):
            found["a page of one pending approval"] = f"approval/{rows.get(run=run).pk}/change/"
    return found


def measure(client: Client, small: str, large: str, rounds: int) -> tuple[float, float]:
    """The medians in milliseconds, after one round that warms the caches."""
    times = [
        (_time(client, "default", small), _time(client, "large", large)) for _ in range(rounds + 1)
    ]
    few, many = zip(*times[1:], strict=True)
    return statistics.median(few), statistics.median(many)


def _time(client: Client, alias: str, address: str) -> float:
    address, _, variant = address.partition("#")
    is_closed = variant == "closed"
    form = {"action": variant, "select_across": 1, "index": 0, "_selected_action": UUID(int=0)}
    ask = partial(client.post, data=form, follow=True) if variant in BULK else client.get
    settings.DURABLE_AGENT |= {"DATABASE": alias, "SEND_ENABLED": not is_closed}
    with _paused(is_closed):
        began = time.perf_counter()
        status = ask(ROOT + address).status_code
        took = time.perf_counter() - began
    if status != 200:
        sys.exit(f"{ROOT}{address} answered {status}.")
    return took * 1000


@contextmanager
def _paused(is_wanted: bool) -> Iterator[None]:
    from durable_agent import api

    if is_wanted:
        api.pause("mail")
    yield
    if is_wanted:
        api.unpause("mail")


def _rows(name: str, alias: str) -> Any:
    return apps.get_model("durable_agent", name).objects.using(alias)


if __name__ == "__main__":
    main()
