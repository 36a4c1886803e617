"""The overview's tiles, the age of a wait, and when it gives the all-clear."""

import asyncio
import json
import re
from contextlib import suppress
from uuid import uuid4

import pytest
from django.db.models import Q
from django.urls import reverse

import durable_agent
from durable_agent import (
    Backoff,
    NotSent,
    PaidTask,
    Refused,
    Review,
    SendTask,
    StepTask,
    WorkflowTask,
)
from durable_agent.models import Operation
from durable_agent.monitoring.figures import gauges
from durable_agent.reports import needs
from durable_agent.store import claims
from durable_agent.sweeper import sweeps, workers
from durable_agent.testing import clock
from tests.admin.pages import app_index
from tests.admin.test_overview import tiles
from tests.commands.conftest import manage  # noqa: F401
from tests.conftest import on_postgresql, on_sqlite
from tests.site.tasks import gather, main_job
from tests.support.world import advance, approved, drain, fresh, started

HOUR, DAY = 3600, 86_400
ALL_CLEAR = "Nothing needs a person."


def a_worker(queue="celery"):
    workers.report(uuid4(), "w@host", [queue], is_sweeping=True)


def gauge(name):
    return next(one.values for one in gauges() if one.name == name)


@pytest.fixture
def send(database, task):
    """Starts a send with these options, whose body raises `error` if there is one."""

    def start(error=None, **options):
        def pay() -> None:
            if error:
                raise error

        pay.__name__ = f"pay_{uuid4().hex}"
        return started(task(SendTask, pay, **options).s())

    return start


@pytest.mark.usefixtures("database")
def test_every_tile_opens_exactly_the_rows_that_it_counts(root, reviewer, in_doubt, send):
    approved(send(Refused("Long ago.")), reviewer)
    fridays = send(Refused("No such user."))
    for options in [{}, {"score": lambda: 0.0}] * 2:
        send(review=Review(expires=60), **options)
    doubts = [in_doubt(), in_doubt()]
    Operation.objects.filter(pk=doubts[0].pk).update(dispute="duplicate")
    send(), send(score=lambda: 0.0)
    send(review=None, verify=lambda: False)
    clock.shift(3 * DAY)  # No sweeper has got to the four reviews that have expired.
    approved(fridays, reviewer)

    page = root.open(app_index())

    opened = {at.partition("=")[2]: (count, root.open(at).rows) for at, count in tiles(page)}
    assert list(opened) == [need.name for need in needs.NEEDS]
    assert [count for count, _ in opened.values()] == [2, 1, 2, 1, 1, 1, 1]
    assert all(count == len(rows) for count, rows in opened.values())
    assert opened["failed"][1] == [fridays]
    assert "1 failed or blocked 0 completed" in page.text  # The chart.
    assert gauge("pending_approvals") == {("false",): 1, ("true",): 1}


@on_postgresql
@pytest.mark.parametrize("why", ["held", "retry", "sending_closed", "paused"])
def test_a_stuck_send_is_as_old_as_its_approval(root, reviewer, send, configure, why):
    options = {"held": {"verify": lambda: False}, "retry": {"error": NotSent("Down.")}}
    run = send(channel="cards", **options.get(why, {}))
    advance(3 * DAY)
    assert gauge("stuck_sends") == {(): 0}
    configure(SEND_ENABLED=why != "sending_closed")
    if why == "paused":
        durable_agent.pause("cards")

    assert approved(run, reviewer).reason == why
    assert "1 stuck send Not going out for under a minute" in root.open(app_index()).text
    advance(HOUR)
    durable_agent.resume(run)
    drain()
    advance(HOUR)

    text = root.open(app_index()).text
    assert "1 stuck send Not going out for 2 hours" in text
    assert re.search("Oldest waits .* waiting 2 hours", text)
    for age in (
        gauge("oldest_wait_seconds")["waiting", why],
        *gauge("oldest_stuck_send_seconds").values(),
    ):
        assert 2 * HOUR <= age < 3 * HOUR


@on_sqlite
def test_a_send_stays_stuck_while_it_checks_again_and_when_no_worker_takes_it(
    database, root, reviewer, send
):
    held, ready = send(review=None, verify=lambda: False), send()
    approval = ready.approvals.get()
    durable_agent.approve(approval, user=reviewer, digest=approval.digest)
    assert gauge("stuck_sends") == {(): 1}

    clock.shift(120)  # Busy workers may be this far behind.
    assert gauge("stuck_sends") == {(): 1}
    clock.shift(HOUR)
    sweeps.sweep()
    claims.claim(run_id=held.pk)

    assert [fresh(held).state, fresh(ready).state] == ["running", "queued"]
    text = root.open(app_index()).text
    assert re.search("2 stuck sends Not going out for 1 hour.* running 1 hour", text)


@on_sqlite
def test_a_stuck_send_raises_the_alarm_only_after_half_an_hour(root, send, manage):  # noqa: F811
    def alarms():
        status = manage("status", "--json")
        is_red = "da-tile da-bad" in root.open(app_index()).html
        return status.code, json.loads(status.out)["ok"], is_red

    send(NotSent("Busy."), review=None)
    assert alarms() == (0, True, False)
    clock.shift(HOUR)
    assert alarms() == (1, False, True)


@on_sqlite
def test_a_send_that_its_workflow_has_given_up_is_not_stuck(database, task):
    def mail() -> None:
        raise NotSent("Down.")

    def text() -> None: ...

    def tell():
        with suppress(NotSent):
            mailing()
        texting()

    mailing = task(SendTask, mail, review=None, retries=Backoff(attempts=1))
    texting = task(SendTask, text, review=None, verify=lambda: False)

    assert started(task(WorkflowTask, tell).s()).reason == "held"
    assert gauge("stuck_sends") == {(): 1}


@on_postgresql
def test_a_send_is_stuck_behind_another_branchs_review(database, task, root):
    def ask() -> None: ...

    def pay() -> None: ...

    asking, paying = task(SendTask, ask), task(SendTask, pay, review=None, verify=lambda: False)

    async def both():
        await asyncio.gather(asking.acall(), paying.acall())

    assert started(task(WorkflowTask, both).s()).reason == "approval"
    assert re.search("1 stuck send .* 1 review", root.open(app_index()).text)


@on_postgresql
def test_a_wait_begins_anew_only_after_a_step_has_ended(database, task):
    down = {"first", "second"}

    def fetch(name):
        if name in down:
            raise ConnectionError

    step = task(StepTask, fetch)
    run = started(step.si("first") | step.si("second"))

    def age():
        return gauge("oldest_wait_seconds")["waiting", "retry"] // HOUR

    advance(HOUR)
    advance(HOUR)
    assert age() == 2
    down.remove("first")
    advance(HOUR)
    assert (fresh(run).reason, age()) == ("retry", 0)
    down.clear()
    advance(HOUR)
    assert (fresh(run).state, fresh(run).parked_at) == ("completed", None)


@on_sqlite
class TestTheAllClear:
    def test_it_needs_a_worker_a_sweeper_and_a_reader_for_each_queue(self, database, root):
        def is_clear():
            return ALL_CLEAR in root.open(app_index()).text

        assert not is_clear()
        workers.report(uuid4(), "w@host", ["other"], is_sweeping=False)
        assert not is_clear()
        a_worker("other")
        assert is_clear()
        durable_agent.start(gather.s("a"))
        assert not is_clear()

    def test_a_tenant_gets_none_while_their_run_is_not_taken(self, database, root, configure):
        configure(VISIBLE=lambda user: Q(labels__tenant="a"))
        a_worker("other")
        durable_agent.start(gather.s("a"), labels={"tenant": "b"})
        assert ALL_CLEAR in root.open(app_index()).text
        durable_agent.start(gather.s("a"), labels={"tenant": "a"})
        assert ALL_CLEAR not in root.open(app_index()).text

    def test_a_paused_paid_call_withholds_it(self, database, root, task):
        def think(): ...

        a_worker()
        durable_agent.pause()
        assert ALL_CLEAR in root.open(app_index()).text
        started(task(PaidTask, think).s())
        text = root.open(app_index()).text
        assert (ALL_CLEAR in text, "Some runs are held" in text) == (False, True)

    @pytest.mark.parametrize(
        ("permissions", "unseen"),
        [
            (["pause_channel"], "approvals or operations or runs"),
            (["view_run", "decide_approval"], "operations"),
        ],
    )
    def test_it_is_only_for_whoever_sees_every_kind(self, database, visitor, permissions, unseen):
        a_worker()
        text = visitor(*permissions).open(app_index()).text
        assert (ALL_CLEAR in text, f"You may not view {unseen}, so" in text) == (False, True)


@on_sqlite
def test_the_home_page_lists_the_overview_for_those_who_may_open_a_page(database, visitor):
    address = reverse("admin:durable_agent_overview_changelist")
    nobody, operator = visitor(), visitor("view_run")
    assert address not in nobody.open(reverse("admin:index")).links
    assert nobody.open(address).status == 403
    assert address in operator.open(reverse("admin:index")).links

    assert "No runs yet" in operator.open(address).text
    started(main_job())
    assert "No runs yet" not in operator.open(address).text
