"""Spend on a run's page, the overview and the export, and the form that raises a budget."""

from decimal import Decimal

import pytest
from django.db.models import Q

import durable_agent
from durable_agent import Budget, PaidTask, StepTask, WorkflowTask, current, parallel, start
from durable_agent.models import BudgetUsage, Run
from durable_agent.monitoring import figures
from durable_agent.reports import recent_spend
from durable_agent.testing import clock
from tests.admin.pages import app_index, logged, url
from tests.admin.test_plans import multiply, scans
from tests.admin.test_queries import queries_of
from tests.conftest import on_sqlite, only_on_postgresql
from tests.support.provider import Crash
from tests.support.world import advance, drain, fresh, started


@pytest.fixture
def think(task, provider):
    def think(turn: int) -> int:
        provider.call("think")
        current().spend(usd="0.10", tokens=100)
        return turn

    return task(PaidTask, think, repeat_unknown=1)


@pytest.fixture
def agent(task, think):
    def agent(turns: int) -> int:
        return sum(think(turn) for turn in range(turns))

    return task(WorkflowTask, agent)


def exported(user, run):
    return user.client.get(url(run, "export")).json()


def test_steps_attempts_and_the_run_show_their_cost(database, root, agent, provider):
    provider.after("think", Crash())
    run = started(agent.s(2), budget=Budget(usd=1))
    advance(100)

    text = root.open(url(run)).text
    assert "never reported unknown cost" in text
    assert "attempt 2 success $0.10, 100 tokens" in text
    assert "paid call at least $0.10, 100 tokens, 1 call of unknown cost" in text
    assert "This run at least $0.20, 200 tokens, 1 call of unknown cost" in text
    assert "Dollars $0.30 of $1.00 Tokens 300 Paid calls 3 of 500 (the site's cap)" in text
    assert "1 call in flight or lost, counted as the most expensive" in text
    document = exported(root, run)
    assert (document["spend"]["usd"], document["budget"]["used"]["usd"]) == ("0.2", "0.3")
    assert [one["usd"] for one in document["steps"][0]["spend"]["attempts"]] == [None, "0.1"]


@on_sqlite
@pytest.mark.parametrize(
    ("cost", "words"),
    [
        (None, "unknown cost"),
        ({"tokens": 7}, "7 tokens, no price"),
        ({"usd": "0.0000002"}, "under $0.000001"),
    ],
)
def test_no_cost_passes_for_nothing(database, root, task, cost, words):
    def ask():
        if cost:
            current().spend(**cost)

    run = started(task(PaidTask, ask).s(), budget=Budget(usd=5))
    text = root.open(url(run)).text
    assert f"This run {words} " in text
    assert "$0.00 " not in text.replace("$0.00,", "$0.00 ") + root.open(app_index()).text


@on_sqlite
def test_replays_saved_what_each_restart_would_have_paid_again(database, root, task, think):
    def flaky(turn: int):
        current().spend(usd=1)
        if current().attempt < 3:
            raise ConnectionError

    def patient():
        think(0)
        durable_agent.sleep(10)
        Flaky(think(1))

    Flaky = task(StepTask, flaky)
    run = started(task(WorkflowTask, patient).s())
    assert "Replays saved" not in root.open(url(run)).text
    for _ in range(3):
        advance(60)
    assert "Replays saved $0.40, 400 tokens over 2 restarts" in root.open(url(run)).text

    durable_agent.revise(fresh(run), redo=["test.think#2"])
    drain()
    document = exported(root, run)
    assert Decimal(document["saved"]["usd"]) == 3 * Decimal("0.1") + 1
    assert document["spend"]["usd"] == "3.3"


@on_sqlite
def test_a_blocked_run_is_raised_beside_its_sentence(database, visitor, agent, provider):
    run, cfo = started(agent.s(3), budget=Budget(usd="0.1", tokens=900)), visitor("set_budget")
    looker = visitor("view_run").open(url(run))
    assert "needs the permission set_budget" in looker.text
    assert url(run, "budget") not in looker.forms

    for bad in [{}, {"usd": "lots"}, {"usd": "-1"}, {"tokens": "1.5"}, {"calls": "9" * 5000}]:
        refused = cfo.do(run, "budget", **bad)
        assert refused.status == 400
        assert refused.forms[url(run, "budget")].items() >= bad.items()
    assert logged() == []

    assert "still allows no paid call" in cfo.do(run, "budget", usd="0.05").text
    drain()
    page = cfo.do(run, "budget", usd="2")
    drain()
    assert "Set the budget to $2.00. " in page.text
    assert "user1 set the budget to $2.00" in page.text
    assert (fresh(run).result, BudgetUsage.objects.get().max_tokens) == (3, 900)
    assert url(run, "budget") not in cfo.open(url(run)).forms
    assert cfo.post(url(run, "budget"), usd="3").status == 409


@on_sqlite
def test_children_show_their_own_spend_and_the_shared_budget(database, root, task, agent):
    def team():
        return parallel([agent.s(1), agent.s(2)])

    run = started(task(WorkflowTask, team).s(), budget=Budget(usd=1))
    parent, child = (root.open(url(one)) for one in (run, run.children.get(place=0)))
    assert "Nothing of its own Its budget, with its children Dollars $0.30 of" in parent.text
    assert "This run $0.10, 100 tokens The budget that it shares with team" in child.text


@on_sqlite
def test_a_tenant_sees_no_hidden_runs_spend(database, root, task, agent, configure):
    def launch():
        start(agent.s(2), labels={"tenant": "a"})
        current().spend(usd=7)

    budget = Budget(usd=99, calls=1)
    origin = started(task(StepTask, launch).s(), budget=budget, labels={"tenant": "b"})
    run = Run.objects.get(origin_id=origin.pk)
    assert "$7.10 of $99.00" in root.open(url(run)).text

    configure(VISIBLE=lambda user: Q(labels__tenant="a"))
    for text in (root.open(address).text for address in (url(run), app_index())):
        assert ("$0.10" in text, "$7" in text, "$99" in text) == (True, False, False)
    assert exported(root, run)["budget"] is None
    assert url(run, "budget") not in root.open(url(run)).forms
    assert root.post(url(run, "budget"), calls="5").status == 403
    assert BudgetUsage.objects.get().max_calls == 1


def test_recent_spend_is_bounded(database, root, agent, monkeypatch):
    started(agent.s(1))
    clock.shift(90_000)
    started(agent.s(1))
    clock.shift(3600)
    started(agent.s(2))

    assert "past 24 hours $0.30, 300 tokens agent $0.30" in root.open(app_index()).text
    gauges = {one.name: one.values for one in figures.gauges()}
    assert gauges["recent_spend_usd"] == {("test.agent",): 0.2, ("(other)",): 0}
    assert gauges["recent_tokens"]["test.agent",] == 200
    monkeypatch.setattr(recent_spend, "MAX_CHARGES", 2)
    assert "past 1 h $0.20, 200 tokens" in root.open(app_index()).text


@only_on_postgresql
def test_recent_spend_reads_no_old_charge(database, root, agent):
    charge = started(agent.s(1)).charges.get()
    multiply(charge, position="n", created_at="created_at - interval '2 days'")
    for work in (lambda: root.open(app_index()), lambda: list(figures.gauges())):
        found = scans(work, "charge")
        assert ("durable_charge_created" in found, "Seq Scan" in found) == (True, False)


@on_sqlite
def test_more_calls_make_no_more_queries(database, root, agent):
    def queries(turns):
        run = started(agent.s(turns))
        return [len(queries_of(root, address, database)) for address in (url(run), app_index())]

    assert queries(6) == queries(18)
