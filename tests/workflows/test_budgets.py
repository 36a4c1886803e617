"""A budget stops the call that would start beyond it. Calls are counted at the provider."""

from decimal import Decimal
from functools import partial
from io import StringIO

import pytest
from django.core.exceptions import PermissionDenied
from django.core.management import call_command

from durable_agent import (
    Backoff,
    Budget,
    Conflict,
    InvalidValue,
    NotSent,
    PaidTask,
    StepTask,
    WorkflowTask,
    current,
    parallel,
    set_budget,
    start,
)
from durable_agent.models import Activity, BudgetUsage, Run
from durable_agent.rules.money import money
from durable_agent.runs import runner
from durable_agent.store import claims
from tests.conftest import on_postgresql
from tests.support.provider import Crash
from tests.support.races import race, work, work_elsewhere
from tests.support.world import advance, drain, fresh, started


@pytest.fixture
def calls():
    return []


@pytest.fixture
def think(task, calls):
    def think(turn: int) -> int:
        calls.append(turn)
        current().spend(usd="0.10", tokens=100)
        return turn

    return task(PaidTask, think)


@pytest.fixture
def agent(task, think):
    def agent(turns: int) -> int:
        return sum(think(turn) for turn in range(turns))

    return task(WorkflowTask, agent)


@pytest.mark.parametrize(
    ("budget", "finding"),
    [
        (Budget(usd=0.3), "$0.30 of $0.30 is used"),
        (Budget(tokens=250), "300 of 250 tokens are used"),
        (Budget(calls=3, usd=100), "3 of 3 paid calls are used"),
    ],
)
def test_it_blocks_before_the_call_and_a_person_raises_it(
    database, agent, calls, staff, budget, finding
):
    run = started(agent.s(5), budget=budget)
    assert (run.state, run.reason, calls) == ("blocked", "budget", [0, 1, 2])
    assert finding in run.detail
    advance(3600)
    assert calls == [0, 1, 2]

    set_budget(run, Budget(usd=1, tokens=1000, calls=10), user=staff("cfo", "set_budget"))
    drain()

    assert (fresh(run).result, calls) == (10, [0, 1, 2, 3, 4])
    usage = BudgetUsage.objects.get(pk=run.pk)
    assert (usage.usd, usage.tokens, usage.calls, usage.open_calls) == (Decimal("0.5"), 500, 5, 0)
    logged = Activity.objects.get()
    assert (logged.username, logged.subject) == ("cfo", "$1.00, 1,000 tokens, 10 paid calls")


@on_postgresql
def test_with_no_budget_a_runaway_loop_stops_at_the_sites_cap(database, agent, calls, configure):
    configure(MAX_PAID_CALLS=4)
    run = started(agent.s(10**9))
    assert (run.reason, len(calls)) == ("budget", 4)

    set_budget(run, Budget(calls=6))
    drain()
    assert (fresh(run).reason, len(calls)) == ("budget", 6)


def test_children_and_their_children_share_it(database, task, agent, calls):
    def team():
        return parallel([agent.s(2), agent.s(2), agent.s(2)])

    def company():
        return Team()

    Team = task(WorkflowTask, team)
    run = started(task(WorkflowTask, company).s(), budget=Budget(usd="0.25"))
    assert (len(calls), Run.objects.filter(reason="budget").count()) == (3, 2)

    set_budget(Run.objects.filter(reason="budget").first(), Budget(usd=1))
    drain()
    assert (fresh(run).result, len(calls)) == ([1, 1, 1], 6)


@on_postgresql
@pytest.mark.parametrize(
    ("outer", "inner", "made"),
    [(Budget(calls=3), None, 3), (None, None, 6), (Budget(calls=1), Budget(calls=2), 6)],
    ids=["shared", "each has the cap to itself", "its own"],
)
def test_runs_that_a_step_starts(database, task, agent, calls, configure, outer, inner, made):
    configure(MAX_PAID_CALLS=2)

    def launch():
        for _ in range(3):
            start(agent.s(2), budget=inner)

    started(task(StepTask, launch).s(), budget=outer)
    assert len(calls) == made


@on_postgresql
def test_an_unknown_attempt_counts_as_the_dearest_call(database, task, think, calls):
    def flaky() -> None:
        calls.append("lost")
        raise Crash

    lost = task(PaidTask, flaky, repeat_unknown=10, retries=Backoff(attempts=10))
    run = started(think.s(0) | lost.si(), budget=Budget(usd="0.25"))
    for _ in range(4):
        advance(60)

    assert (calls, fresh(run).reason) == ([0, "lost", "lost"], "budget")
    assert "$0.30 of $0.25 is used, counting 2 call(s) of unknown cost" in fresh(run).detail


@on_postgresql
def test_a_call_that_was_turned_away_is_given_back(database, task, calls):
    def busy() -> str:
        calls.append("try")
        if len(calls) < 3:
            raise NotSent("429")
        return "done"

    run = started(task(PaidTask, busy).s(), budget=Budget(calls=1))
    advance(60)
    advance(60)
    assert fresh(run).result == "done"


def test_a_call_in_flight_counts_until_it_reports(database, task, think, calls):
    def cheap() -> None:
        drain()  # Another worker takes the sibling meanwhile.
        calls.append([run.reason for run in Run.objects.filter(state="blocked")])

    def fan_out():
        return parallel([Cheap.s(), think.s(think(1) + 1)])

    Cheap = task(PaidTask, cheap)
    run = started(task(WorkflowTask, fan_out).s(), budget=Budget(usd="0.15"))
    advance(1)

    assert (calls, fresh(run).state) == ([1, ["budget"], 2], "completed")


@on_postgresql
def test_tokens_with_no_price_do_not_slip_past_a_budget_in_dollars(database, task, think, calls):
    def local() -> int:
        current().spend(tokens=10)
        return 0

    run = started(task(PaidTask, local).s() | think.s(), budget=Budget(usd=5))
    assert (run.reason, calls) == ("budget", [])
    assert "add a budget in tokens" in run.detail

    set_budget(run, Budget(tokens=1000))
    drain()
    assert (fresh(run).state, BudgetUsage.objects.get().limits.nano_usd) == ("completed", 5 * 10**9)


@on_postgresql
@pytest.mark.parametrize(
    ("budget", "thinks", "searches"),
    [
        (Budget(usd=5), False, 10),
        (Budget(tokens=500), False, 10),
        (Budget(usd=5), True, 12),
        (Budget(usd=5, calls=20), False, 12),
        (None, False, 12),
    ],
)
def test_a_budget_that_no_call_reports_to_blocks(
    database, task, think, calls, budget, thinks, searches
):
    def search(turn: int):
        calls.append("search")

    def research():
        for turn in range(12):
            Search(turn)
            if thinks and turn == 3:
                think(turn)

    Search = task(PaidTask, search)
    run = started(task(WorkflowTask, research).s(), budget=budget)
    assert calls.count("search") == searches
    if searches < 12:
        assert "add a budget in calls" in run.detail
        set_budget(run, Budget(calls=50))
        drain()
    assert fresh(run).state == "completed"


def test_a_budget_is_pruned_with_the_last_run_that_shares_it(database, task, agent):
    def launch():
        start(agent.s(1), key="started")

    def prune(*options):
        call_command("durable", "prune", "--older-than", "0s", *options, stdout=StringIO())
        return BudgetUsage.objects.count()

    started(agent.s(1))
    started(task(StepTask, launch).s(), budget=Budget(usd=5), labels={"turn": "first"})
    Run.objects.filter(key="started").update(labels={})
    advance(1)
    assert (BudgetUsage.objects.count(), prune("--label", "turn=first"), prune()) == (2, 2, 0)


@on_postgresql
@pytest.mark.parametrize("atomic", [False, True])
def test_each_try_of_a_plain_step_is_charged_once(database, task, atomic):
    def search():
        current().spend(usd=0.01)
        current().spend(usd=0.02, tokens=5)
        if current().attempt == 1:
            raise ConnectionError

    run = started(task(StepTask, search, atomic=atomic).s())
    advance(60)

    charged = [(one.attempt, one.usd) for one in run.charges.order_by("attempt")]
    assert charged == [(1, Decimal("0.03")), (2, Decimal("0.03"))]
    assert (BudgetUsage.objects.get().usd, BudgetUsage.objects.get().calls) == (Decimal("0.06"), 0)


@pytest.mark.parametrize("winner", [0, 1])
def test_of_two_children_that_want_the_last_call_one_gets_it(database, task, think, calls, winner):
    def fan_out():
        return parallel([think.s(0), think.s(1)])

    parent = start(task(WorkflowTask, fan_out).s(), budget=Budget(calls=1))
    runner.drive(claims.claim(run_id=parent.pk), lambda: False)
    held = [claims.claim(run_id=child.pk) for child in parent.children.order_by("place")]
    first, second = partial(work, held[winner]), partial(work_elsewhere, held[1 - winner])

    for side in race(first, second, after="UPDATE durable_agent_purse open_calls"):
        side.result()

    assert (calls, Run.objects.filter(reason="budget").count()) == ([winner], 1)


def test_a_raise_just_before_the_run_blocks_is_not_missed(database, agent, calls, monkeypatch):
    run, release = start(agent.s(2), budget=Budget(calls=1)), runner.release

    def raise_first(*args):
        set_budget(run, Budget(calls=2))
        return release(*args)

    monkeypatch.setattr(runner, "release", raise_first)
    drain()
    advance(1)
    assert (fresh(run).state, calls) == ("completed", [0, 1])


@on_postgresql
def test_a_workflows_own_function_cannot_spend(database, task):
    def careless():
        current().spend(usd=1)

    run = started(task(WorkflowTask, careless).s())
    assert (run.state, run.error.name) == ("failed", "Unsupported")


@on_postgresql
def test_who_may_raise_it_and_when(database, agent, staff):
    run = started(agent.s(1), budget=Budget(calls=0))
    with pytest.raises(PermissionDenied, match="may not set a budget"):
        set_budget(run, Budget(calls=1), user=staff("nobody", "resume_run"))
    set_budget(run, Budget(calls=1))
    drain()
    with pytest.raises(Conflict, match="is completed"):
        set_budget(run, Budget(calls=2))
    with pytest.raises(InvalidValue, match="Give one such as"):
        start(agent.s(1), budget=5)


@pytest.mark.parametrize(
    "limits",
    [{}, {"usd": -1}, {"usd": "lots"}, {"usd": float("nan")}, {"usd": True}, {"calls": 1.5}],
)
def test_a_budget_that_makes_no_sense_is_refused(limits):
    with pytest.raises(InvalidValue, match="Budget"):
        Budget(**limits)


def test_money_shows_small_amounts():
    shown = [money(nano_usd) for nano_usd in (0, 1_500, 10**8, 123_450_000, 1_234_567 * 10**6)]
    assert shown[0::2] == ["$0.00", "$0.10", "$1,234.57"]
    assert shown[1::2] == ["$0.000002", "$0.12345"]
