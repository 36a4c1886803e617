"""After a restore from backup, doubt passes to whatever a restored run starts."""

from contextlib import suppress
from io import StringIO

import pytest
from celery import chord, group
from django.core.management import call_command

import durable_agent
from durable_agent import (
    Absent,
    Found,
    Refused,
    SendTask,
    StepTask,
    WorkflowTask,
    current,
    parallel,
    start,
)
from durable_agent.models import Operation, Run
from tests.conftest import only_on_postgresql
from tests.support.backups import backup
from tests.support.provider import provider
from tests.support.world import advance, drain, fresh

pytestmark = pytest.mark.usefixtures("database")


def mail(to: str) -> None:
    provider.call("mail", (to, current().idempotency_key))


def find_mail(to):
    key = current().idempotency_key
    return Found(key) if (to, key) in provider.received["mail"] else Absent()


def mailed():
    return [to for to, _ in provider.received["mail"]]


def nothing() -> None: ...


def broken() -> None:
    raise KeyError


def adopt_all():
    call_command("durable", "adopt", "--restored", stdout=StringIO())


def go_on():
    """Long enough for every lookup to be asked after `settle`."""
    drain()
    for _ in range(3):
        advance(3600)


def lose_what_follows():
    restore = backup()
    drain()
    restore()
    adopt_all()


@pytest.fixture
def send(task):
    return task(SendTask, mail, review=None, lookup=find_mail)


@pytest.fixture
def resend(reviewer):
    def resend():
        for one in Operation.objects.filter(state="unknown"):
            how = {"attempt": one.attempt_count, "user": reviewer, "note": "Not there."}
            durable_agent.resolve(one, resend=True, **how)
        go_on()

    return resend


@pytest.fixture
def shapes(task, send):
    def fans_out():
        parallel([send.si("ada")])

    def sends():
        send("ada")

    def starts():
        start(send.si("ada"))

    def delays():
        send.delay("ada")

    idle, failing = task(StepTask, nothing), task(StepTask, broken)
    child, fan = task(WorkflowTask, sends), task(WorkflowTask, fans_out)

    def calls_child():
        child()

    def calls_fan():
        fan()

    return {
        "parallel": fan.si(),
        "child workflow": task(WorkflowTask, calls_child).si(),
        "grandchild": task(WorkflowTask, calls_fan).si(),
        "start in a workflow": task(WorkflowTask, starts).si(),
        "start in a step": task(StepTask, starts, name="test.step_that_starts").si(),
        "delay in a step": task(StepTask, delays).si(),
        "group": idle.si() | group(send.si("ada"), idle.si()),
        "chord": chord([send.si("ada"), idle.si()], idle.si()),
        "callback": idle.si().set(link=[send.si("ada")]),
        "errback": failing.si().on_error(send.si("ada")),
    }


@only_on_postgresql
@pytest.mark.parametrize(
    "shape",
    [
        *("parallel", "child workflow", "grandchild", "start in a workflow", "start in a step"),
        *("delay in a step", "group", "chord", "callback", "errback"),
    ],
)
def test_what_a_restored_run_starts_does_not_send_again(shapes, shape):
    start(shapes[shape])
    lose_what_follows()
    assert mailed() == ["ada"]

    go_on()

    assert mailed() == ["ada"]
    assert Operation.objects.get().run.reason == "unknown_outcome"


def test_a_person_lets_a_child_send_that_never_did(shapes, resend):
    run = start(shapes["grandchild"])
    adopt_all()
    go_on()
    assert mailed() == []

    resend()

    assert (fresh(run).state, mailed()) == ("completed", ["ada"])


@only_on_postgresql
def test_a_second_restore_does_not_let_a_lookup_clear_a_child(task, send):
    def starts_later():
        start(send.si("ada").set(countdown=100))

    start(task(StepTask, starts_later).si())
    restore = backup()
    go_on()
    restore()
    adopt_all()
    drain()
    lose_what_follows()

    go_on()

    assert mailed() == ["ada"]


@only_on_postgresql
def test_a_failed_run_that_was_resumed_after_the_backup_passes_its_doubt_on(task, send, shapes):
    def flaky() -> None:
        provider.call("flaky")

    provider.before("flaky", Refused())
    run = start(task(StepTask, flaky).si() | shapes["parallel"])
    drain()
    restore = backup()
    durable_agent.resume(run)
    drain()
    restore()
    adopt_all()

    durable_agent.resume(run)
    go_on()

    assert (mailed(), Operation.objects.get().state) == (["ada"], "unknown")


@only_on_postgresql
def test_a_run_that_had_ended_but_not_called_its_errback_passes_its_doubt_on(task, send):
    run = start(task(StepTask, nothing).si().on_error(send.si("ada")))
    durable_agent.cancel(run)
    restore = backup()
    go_on()
    restore()
    adopt_all()
    assert (mailed(), Run.objects.get().state) == (["ada"], "cancelled")

    go_on()

    assert (mailed(), Operation.objects.get().state) == (["ada"], "unknown")


@only_on_postgresql
def test_a_send_that_did_not_happen_does_not_clear_its_errback(send):
    provider.before("mail", Refused(), None, Refused())
    run = start(send.si("ada").on_error(send.si("support")))
    lose_what_follows()

    go_on()

    assert (fresh(run).state, mailed()) == ("failed", ["support"])


@only_on_postgresql
def test_a_send_that_did_not_happen_does_not_clear_the_rest_of_a_workflow(task, send):
    def mails_all():
        for to in ("ada", "bob"):
            with suppress(Refused):
                send(to)

    provider.before("mail", Refused())
    run = start(task(WorkflowTask, mails_all).si())
    lose_what_follows()

    go_on()

    assert (fresh(run).state, mailed()) == ("completed", ["bob", "ada"])


@only_on_postgresql
def test_a_chain_that_has_caught_up_starts_its_children_with_no_doubt(send, shapes):
    run = start(send.si("bob") | shapes["parallel"])
    adopt_all()

    go_on()

    assert (fresh(run).state, mailed()) == ("completed", ["bob", "ada"])
