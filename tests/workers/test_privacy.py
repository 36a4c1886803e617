"""An address and a secret go through real workers, and stay out of all that others may read."""

import re
from base64 import b64decode
from contextlib import suppress
from io import StringIO
from uuid import uuid4

import pytest
from django.core.management import call_command

from durable_agent import approve, cancel, reject, resolve, start
from durable_agent.models import Attempt, Observation, Operation, Payload, Receipt
from tests.workers import private_tasks as tasks
from tests.workers.harness.relay import Relay
from tests.workers.harness.stacks import RABBITMQ, USUAL, runs_on
from tests.workers.harness.waiting import reaches

ADDRESS, SECRET = "planted.person@example.com", "sk_test_PlantedSecret"
TEXT = f"{ADDRESS} {SECRET}"

STOPS = [
    (tasks.failing_step, "failed"),
    (tasks.failing_paid, "blocked", "unknown_outcome"),
    (tasks.refused_send, "failed"),
    (tasks.failing_verify, "waiting", "held"),
    (tasks.failing_lookup, "blocked", "unknown_outcome"),
    (tasks.failing_outcome, "blocked", "wrong_outcome"),
]


def begin(signature):
    return start(signature, key=f"{TEXT} {uuid4()}", labels={"for": TEXT})


def crash(site):
    run = begin(tasks.interrupted.s(TEXT))
    site.kill_during("echo")
    assert reaches(run, "completed").result == TEXT


def succeed(site, reviewer):
    """With a hand-over to another queue, and a business key that is reached twice."""
    site.worker(queue=site.broker.other)
    handed_over = tasks.paid.s().set(queue=site.broker.other)
    run = begin(tasks.step.s(TEXT) | handed_over | tasks.send.s() | tasks.reviewed.s())
    approval = reaches(run, "waiting", "approval").approvals.get()
    approve(approval, user=reviewer, digest=approval.digest, note=TEXT)
    assert reaches(run, "completed").result == TEXT
    assert reaches(begin(tasks.send.s(TEXT)), "completed").result == TEXT


def go_wrong(reviewer):
    run = reaches(begin(tasks.unwanted.s(TEXT)), "waiting", "approval")
    reject(run.approvals.get(), user=reviewer, note=TEXT)
    reaches(run, "rejected")

    run = reaches(begin(tasks.failing_send.s(TEXT)), "blocked", "unknown_outcome")
    resolve(run.operations.get(), attempt=1, user=reviewer, note=TEXT, happened="m-1", result=TEXT)
    reaches(run, "completed")

    for task, *state in STOPS:
        if not (run := reaches(begin(task.s(TEXT)), *state)).has_ended:
            cancel(run, user=reviewer)


def rows(*models):
    return str([list(model.objects.values()) for model in models])


def exported(what):
    call_command("durable", "export", what, stdout=(output := StringIO()))
    return output.getvalue()


def decoded(text):
    """With what its base64 stands for, which is how receipts and Redis hold their content."""
    parts = [text]
    for token in re.findall(r"[A-Za-z0-9+/]{24,}={0,2}", text):
        with suppress(ValueError):
            parts.append(b64decode(token).decode(errors="replace"))
    return "\n".join(parts)


@runs_on(USUAL, RABBITMQ)
@pytest.mark.slow
def test_neither_is_in_the_ledger_the_receipts_the_messages_or_the_logs(site, reviewer):
    with Relay(site.broker.url) as relay:
        site.configure(broker_url=relay.url)
        crash(site)
        succeed(site, reviewer)
        go_wrong(reviewer)
        for process in site.processes:
            process.kill()

    run_id = str(Operation.objects.get(task=tasks.paid.name).run_id)
    places = {  # Each with something that it must hold, or the search would prove nothing.
        "ledger": (rows(Operation, Attempt, Observation), "RuntimeError"),
        "receipts": (rows(Receipt), "in-toto.io/Statement"),
        "export ledger": (exported("ledger"), "found-1"),
        "export receipts": (exported("receipts"), "in-toto.io/Statement"),
        "messages": (b"".join(relay.sent.values()).decode(errors="replace"), f'[["{run_id}"'),
        "logs": ("".join(one.log for one in site.processes), "raised RuntimeError"),
    }
    assert f"Could not handle {TEXT}" in rows(Payload)
    for place, (text, landmark) in places.items():
        assert landmark in (text := decoded(text)), place
        assert (place, ADDRESS in text, SECRET in text) == (place, False, False)
