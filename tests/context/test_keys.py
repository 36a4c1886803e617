"""Start keys, business keys and ticks count within a tenant."""

from functools import partial
from io import StringIO
from unittest.mock import Mock
from uuid import uuid4

import pytest
from celery import signals
from celery.app.trace import build_tracer
from celery.beat import Scheduler
from django.core.management import CommandError, call_command
from django.db.models import Q

from durable_agent import (
    Conflict,
    Found,
    Refused,
    SendTask,
    StepTask,
    WorkflowTask,
    cancel,
    current,
    notify,
    resolve,
    resume,
    start,
    wait_for,
)
from durable_agent.evidence.hashes import sha256
from durable_agent.models import Operation, Run
from tests.conftest import on_postgresql
from tests.site import app
from tests.support import races
from tests.support.world import advance, drain, fresh, started

pytestmark = pytest.mark.usefixtures("database")

ACME, BOLT = ({"labels": {"tenant": name}} for name in ("acme", "bolt"))


@pytest.fixture
def refund(task, provider):
    def refund(order: str) -> str:
        return f"refund-{provider.call('refund', order)}"

    return task(SendTask, refund, review=None, key=lambda order: order)


@pytest.fixture
def count(task, provider):
    def count() -> int:
        return provider.call("count")

    return task(StepTask, count)


def as_before_the_upgrade(run):
    """As the first release stored it, when every key counted for the whole site."""
    Run.objects.filter(pk=run.pk).update(tenant_hash=Run.UNKNOWN_TENANT)
    site_wide = sha256("business:order-1")
    run.operations.update(key_hash=site_wide)
    run.operations.exclude(held_key=None).update(held_key=site_wide)
    return run


def by_organisation(user):
    return Q(labels__org=user.get_username().partition("-")[0])


def test_a_business_key_counts_within_its_tenant(refund, provider):
    results = [started(refund.s("order-1"), **one).result for one in (ACME, BOLT, {}) * 2]

    assert results == ["refund-1", "refund-2", "refund-3"] * 2
    assert provider.count("refund") == 3


def test_a_start_key_counts_within_its_tenant(count, provider):
    runs = [started(count.s(), key="k", **one) for one in (ACME, BOLT, {}) * 2]

    assert runs[:3] == runs[3:]
    assert provider.count("count") == 3


@on_postgresql
def test_a_tenant_is_the_same_as_a_number_as_text_and_in_a_header(refund, provider):
    started(refund.s("order-1"), labels={"tenant": 7})
    started(refund.s("order-1"), labels={"tenant": "7", "source": "command"})
    started(refund.s("order-1").set(headers={"tenant": 7}))

    assert provider.count("refund") == 1


def test_children_and_started_runs_are_of_their_origins_tenant(task, refund, provider):
    def flow() -> None:
        start(refund.s("order-1"), key="k")

    for tenant in (ACME, BOLT, ACME):
        started(task(WorkflowTask, flow).s(), **tenant)

    assert provider.count("refund") == 2


@pytest.mark.parametrize(("second", "runs"), [(ACME, 1), (BOLT, 2)], ids=["same", "other"])
def test_two_starts_at_once(count, database, second, runs):
    key = str(uuid4())  # MariaDB would lock the remains of an earlier test's row with this key.
    first, other = (partial(start, count.s(), key=key, **one) for one in (ACME, second))

    sides = races.race(first, other, after="INSERT durable_agent_run", loser_waits=runs == 1)

    assert len({side.result().pk for side in sides}) == Run.objects.count() == runs


@on_postgresql
def test_the_label_can_be_named_later_without_freeing_keys(refund, count, provider, configure):
    acme, bolt = ({"labels": {"org": name}} for name in ("acme", "bolt"))
    started(refund.s("order-1"), **acme)
    keyed = started(count.s(), key="k", **acme)

    configure(TENANT_LABEL="org")

    assert [started(refund.s("order-1"), **one).result for one in (acme, bolt)] == [
        "refund-1",
        "refund-2",
    ]
    assert started(count.s(), key="k", **acme) == keyed != started(count.s(), key="k", **bolt)


def test_no_run_gets_the_result_of_one_that_its_starter_may_not_see(
    refund, provider, configure, staff
):
    configure(VISIBLE=by_organisation)
    holder = started(refund.s("order-1"), by=staff("acme-ada"), labels={"org": "acme"})

    colleague = started(refund.s("order-1"), by=staff("acme-bob"), labels={"org": "acme"})
    stranger = started(refund.s("order-1"), by=staff("bolt-olga"), labels={"org": "bolt"})

    assert colleague.result == "refund-1"
    assert (stranger.state, stranger.reason, stranger.result) == ("blocked", "key_conflict", None)
    assert str(holder.id) not in stranger.detail
    assert provider.count("refund") == 1


def test_nor_through_a_start_key_in_a_step(task, count, configure, staff):
    configure(VISIBLE=by_organisation)
    started(count.s(), key="k", labels={"org": "acme"})

    def peek() -> int:
        return start(count.s(), key="k").result

    run = started(task(StepTask, peek).s(), by=staff("bolt-olga"), labels={"org": "bolt"})

    assert (run.state, run.error.name) == ("failed", "Conflict")


@pytest.mark.parametrize(
    ("before", "now", "result", "refunds"),
    [
        (ACME, ACME, "refund-1", 1),
        ({}, {}, "refund-1", 1),
        (ACME, BOLT, "refund-2", 2),
        ({}, ACME, None, 1),
        (ACME, {}, None, 1),
    ],
    ids=["same", "none", "other", "had none", "has none"],
)
def test_keys_from_before_the_upgrade(refund, provider, before, now, result, refunds):
    old = as_before_the_upgrade(started(refund.s("order-1"), key="k", **before))

    assert started(refund.s("order-1"), **now).result == result
    if result is None:
        with pytest.raises(Conflict, match="may not see"):
            start(refund.s("order-1"), key="k", **now)
    else:
        assert (started(refund.s("order-1"), key="k", **now) == old) == (before == now)
    assert provider.count("refund") == refunds


@pytest.mark.parametrize("resumed_first", [True, False])
def test_an_old_key_that_was_released_is_taken_again_within_its_tenant(
    refund, provider, resumed_first
):
    provider.before("refund", Refused())
    old = as_before_the_upgrade(started(refund.s("order-1"), **ACME))
    moves = [partial(resume, old), partial(start, refund.s("order-1"), **ACME)]

    for move in moves if resumed_first else reversed(moves):
        move()
        drain()

    assert [run.result for run in Run.objects.all()] == ["refund-1", "refund-1"]
    assert Operation.objects.exclude(held_key=None).count() == provider.count("refund") == 1


def test_an_old_call_that_took_effect_after_all_is_asked_about(task, provider, reviewer):
    def refund(order: str) -> str:
        return f"refund-{provider.call('refund', order)}"

    answers = [None]
    options = {"review": None, "key": lambda order: order, "lookup": lambda order: answers[-1]}
    refunding = task(SendTask, refund, **options)
    provider.after("refund", TimeoutError())
    old = started(refunding.s("order-1"), **ACME)
    advance(3600)
    cancel(old)
    resolve(old.operations.get(), attempt=1, user=reviewer, note="Not there.", resend=True)
    as_before_the_upgrade(old)
    answers.append(Found("re_1", "refund-1"))

    assert started(refunding.s("order-1"), **ACME).result == "refund-1"
    assert provider.count("refund") == 1


@on_postgresql
def test_notifying_by_a_key_that_several_tenants_have(task):
    def waiting() -> str:
        return wait_for("paid")

    def tell(key: str) -> bool:
        return notify(key, "paid", "yes")

    flow, teller = task(WorkflowTask, waiting), task(StepTask, tell)
    acme, bolt = (started(flow.s(), key="k", **one) for one in (ACME, BOLT))
    only_acmes = started(flow.s(), key="own", **ACME)

    with pytest.raises(Conflict, match="several tenants"):
        notify("k", "paid")
    with pytest.raises(CommandError, match="several tenants"):
        call_command("durable", "show", "k", stdout=StringIO())
    assert started(teller.s("own"), **BOLT).error.name == "Conflict"
    started(teller.s("k"), **BOLT)

    assert [fresh(run).result for run in (acme, bolt, only_acmes)] == [None, "yes", None]
    assert notify("own", "paid")


@on_postgresql
@pytest.mark.parametrize("name", ["tenant", "x-customer"])
def test_a_tick_starts_one_run_for_each_tenant_however_many_beats_send_it(count, provider, name):
    for beat in range(2):
        scheduler = Scheduler(app, lazy=True)
        signals.beat_init.send(sender=Mock(scheduler=scheduler))
        entry = scheduler.add(name="nightly", task=count.name, schedule=10 * 365 * 86_400)
        for tenant in ("acme", "bolt"):
            entry.options["headers"] = {name: tenant, "sentry-trace": f"of beat {beat}"}
            scheduler.apply_async(entry, advance=False)
    drain()

    assert provider.count("count") == 2


@on_postgresql
@pytest.mark.parametrize("option", ["labels", "headers"])
def test_a_step_that_is_retried_starts_one_run_for_each_tenant(task, provider, option):
    def report() -> None:
        provider.call("report", Run.objects.get(pk=current().run_id).labels["tenant"])

    def start_each() -> None:
        for name in names:
            one = {"tenant": name}
            start(each.s(), labels=one) if option == "labels" else each.apply_async(headers=one)
        provider.call("done")

    each, names = task(StepTask, report), ["bolt", "cork"]
    provider.before("done", OSError())
    started(task(StepTask, start_each).s())
    names.insert(0, "acme")
    advance(3600)

    assert sorted(provider.received["report"]) == ["acme", "bolt", "cork"]


@on_postgresql
def test_a_step_from_before_the_upgrade_finds_the_runs_that_it_started(task, count, provider):
    def start_each() -> None:
        Run.objects.update(tenant_hash=Run.UNKNOWN_TENANT)
        for tenant in tenants:
            start(count.s(), **tenant)
        provider.call("done")

    tenants = [{}, {}]  # Their keys are made as the first release made those of any tenant.
    provider.before("done", OSError())
    started(task(StepTask, start_each).s())
    tenants[:] = [ACME, BOLT]
    advance(3600)

    assert (provider.count("done"), provider.count("count")) == (1, 2)


@on_postgresql
def test_a_messages_id_counts_within_its_tenant(count, provider):
    for tenant in ("acme", "bolt") * 2:
        request = {"id": "nightly", "tenant": tenant, "delivery_info": {}}
        build_tracer(count.name, count, app=app)("nightly", (), {}, request)
    drain()

    assert provider.count("count") == 2


@on_postgresql
def test_an_error_in_the_rule_of_who_sees_what_holds_the_run(refund, provider, configure, staff):
    started(refund.s("order-1"))
    configure(VISIBLE=lambda user: Q(labels__org=user.organisation))

    run = started(refund.s("order-1"), by=staff("ada"))

    assert run.reason == "held"
    assert "VISIBLE check passes. AttributeError" in run.detail
    configure(VISIBLE=lambda user: Q())
    advance(60)
    assert (fresh(run).result, provider.count("refund")) == ("refund-1", 1)
