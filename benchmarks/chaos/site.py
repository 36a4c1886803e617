"""Work goes through the site until the storm has passed and every run has ended."""

import json
import time
from base64 import b64decode
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from django.core.management import call_command
from django.db import connection
from django.db.models import Sum

from benchmarks.chaos import pace
from benchmarks.chaos.faults import Storm
from benchmarks.chaos.people import CRASH_LOOP, NO_CONTRACT, TWO_ANSWERS_LOST, People
from benchmarks.chaos.processes import PATIENCE
from benchmarks.chaos.promises import Records
from durable_agent.models import Activity, Attempt, Observation, Operation, Receipt, Run
from durable_agent.reports import verification
from durable_agent.store.connections import OUTAGES
from project.demo.processes import Trouble

# A channel that cannot probe safely waits ever longer, and an absence counts only once it settles.
STALL_SECONDS = 150 + pace.TIMEOUT + pace.SETTLE


def create_tables() -> None:
    call_command("migrate", verbosity=0)
    with connection.cursor() as cursor:
        cursor.execute("CREATE TABLE chaos_entry (name VARCHAR(32))")


def weather(people: People, storm: Storm, sends: int) -> None:
    provider = people.provider
    provider.heard_at = time.time()  # Setting up may have taken a while.
    while not (storm.has_passed() and provider.sends >= sends and all(provider.dropped.values())):
        with _round(people, storm):
            people.start_more()
        if time.time() - provider.heard_at > PATIENCE:
            raise Trouble(f"The work has stalled: the provider had no call for {PATIENCE} s.")


def calm(people: People, storm: Storm) -> None:
    """Ends when every run has, or when none has for too long. The checks then name the rest."""
    people.provider.is_dropping = False
    left, give_up_at = -1, time.monotonic() + STALL_SECONDS
    while left and time.monotonic() < give_up_at:
        with _round(people, storm):
            if people.next.deeds[0].name in people.deeds:  # A twin, or a start that was cut off.
                people.start_next()
            people.resolve_unknowns()
            if (now := Run.objects.filter(finished_at=None).count()) != left:
                left, give_up_at = now, time.monotonic() + STALL_SECONDS


@contextmanager
def _round(people: People, storm: Storm) -> Iterator[None]:
    storm.revive()
    try:
        yield
        people.review()
        people.resume_crash_loops()
    except OUTAGES:
        connection.close()
    time.sleep(0.2)


def records(people: People) -> Records:
    states, problems = {}, []
    for run in Run.objects.all():
        states[run.key] = f"{run.state} {run.reason}".strip()
        problems += [f"{run}: {problem}" for problem in verification.problems(run)]
    envelopes = Receipt.objects.values_list("envelope", flat=True)
    statements = (json.loads(b64decode(json.loads(one)["payload"])) for one in envelopes)
    with connection.cursor() as cursor:
        cursor.execute("SELECT name FROM chaos_entry")
        entries = Counter(name for (name,) in cursor.fetchall())
    unknown = Operation.objects.filter(state="unknown")
    lost_answers = Counter(
        str(attempt.operation.payload.arguments["name"])
        for attempt in Attempt.objects.filter(operation__task="model").exclude(reported="success")
        if attempt.result == "unknown"
    )
    return Records(
        deeds=people.deeds,
        accepted={order.key: order.ending for order in people.accepted},
        approved=people.approved,
        effects=dict(people.provider.effects),
        states=states,
        entries=entries,
        attested={effect for one in statements if (effect := one["predicate"].get("effect"))},
        unknown={str(operation.payload.arguments["name"]) for operation in unknown},
        lost_answers=lost_answers,
        resent=people.resent,
        problems=problems,
    )


def work_done(found: Records) -> dict[str, int]:
    sends = [(deed, calls) for deed, calls in found.operations() if deed.is_send]
    return {
        "Runs accepted": len(found.accepted),
        "Steps": sum(deed.is_step for deed in found.deeds.values()),
        "Paid calls": sum(len(calls) for deed, calls in found.operations() if not deed.is_send),
        "Sends": sum(len(calls) for _, calls in sends),
        "Sends approved": len(found.approved),
        "Sends rejected": sum(deed.review == "reject" for deed, _ in sends),
        "Receipts verified": Receipt.objects.count(),
    }


def recoveries(people: People, storm: Storm) -> dict[str, int]:
    looked_up = Observation.objects.filter(source=Observation.LOOKUP)
    return {
        "Runs restarted": Run.objects.aggregate(all=Sum("restarts"))["all"],
        "Attempts lost with their worker": Attempt.objects.exclude(lost_at=None).count(),
        "Repeats that a provider key absorbed": people.provider.repeats,
        "Effects that a lookup found": looked_up.filter(kind=Observation.EFFECT).count(),
        "Absences that a lookup proved": looked_up.filter(kind=Observation.ABSENCE).count(),
        "Workers that exited by themselves": storm.revived,
        "Lost answers bought again": Operation.objects.aggregate(all=Sum("paid_again"))["all"],
        "Channels that reopened by themselves": Activity.objects.filter(action="unpause").count(),
    }


def needed_a_person(people: People) -> dict[str, int]:
    return {why: len(people.needed[why]) for why in (NO_CONTRACT, TWO_ANSWERS_LOST, CRASH_LOOP)}
