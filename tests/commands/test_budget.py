"""`budget`, a budget on `start`, and spend in `show`."""

import pytest

from durable_agent import PaidTask, current
from durable_agent.models import Activity, BudgetUsage, Run
from tests.support.world import drain

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def ponder(task):
    def ponder(turn: int) -> int:
        current().spend(usd="0.10", tokens=100)
        return turn + 1

    task(PaidTask, ponder)


def start(manage, *options):
    return manage("start", *["ponder"] * 3, "--input", "0", "--key", "job", *options)


def test_a_run_is_started_with_a_budget_shown_and_raised(manage, staff):
    start(manage, "--budget-usd", "0.2", "--budget-calls", "9")
    drain()
    shown = manage("show", "job").words
    assert "Dollars: $0.20 of $0.20 Tokens: 200 Paid calls: 2 of 9" in shown
    assert "$0.10, 100 tokens" in shown
    assert f"durable budget {Run.objects.get().pk} --usd" in shown
    assert manage("budget", "job", "--json").json["budget"] == {
        "run": str(Run.objects.get().pk),
        "limit": {"usd": "0.2", "tokens": None, "calls": 9},
        "used": {"usd": "0.2", "tokens": 200, "calls": 2},
        "open_calls": 0,
        "unpriced_calls": 0,
        "used_up": True,
        "detail": ["Dollars: $0.20 of $0.20", "Tokens: 200", "Paid calls: 2 of 9"],
    }
    assert not Activity.objects.exists()

    staff("cfo", "set_budget")
    assert "allows no paid call" in manage("budget", "job", "--tokens", "999").err
    raised = manage("budget", "job", "--usd", "1", "--user", "cfo")
    drain()
    assert (raised.code, raised.err, Run.objects.get().result) == (0, "", 3)
    assert "budget by cfo: $1.00" in manage("log").words
    assert manage("budget", "job", "--usd", "2").code == 2


def test_with_no_budget_it_names_the_sites_cap(manage):
    start(manage)
    assert "the site's cap of 500 paid calls" in manage("budget", "job").words


@pytest.mark.parametrize("option", ["usd=lots", "usd=nan", "tokens=-1"])
def test_a_limit_that_makes_no_sense_changes_nothing(manage, option):
    refused = start(manage, f"--budget-{option}")
    assert (refused.code, Run.objects.count()) == (2, 0)
    assert f"Budget's {option.partition('=')[0]}" in refused.err
    start(manage)
    assert (manage("budget", "job", f"--{option}").code, BudgetUsage.objects.count()) == (2, 0)
