import socket
import sys
from decimal import Decimal

import pytest

from durable_agent import Budget, InvalidValue, PaidTask, WorkflowTask, start
from durable_agent.integrations import prices
from durable_agent.models import Charge
from durable_agent.rules.money import dollars

CHAT = {
    "prompt_tokens": 10_000,
    "completion_tokens": 1_000,
    "prompt_tokens_details": {"cached_tokens": 8_000},
}
RESPONSES = {
    "input_tokens": 10_000,
    "output_tokens": 1_000,
    "input_tokens_details": {"cached_tokens": 8_000},
}
MESSAGES = {
    "input_tokens": 1_000,
    "output_tokens": 1_000,
    "cache_read_input_tokens": 7_000,
    "cache_creation_input_tokens": 2_000,
    "cache_creation": {"ephemeral_1h_input_tokens": 500},
}


@pytest.fixture
def cost(durable, task, monkeypatch):
    """The dollars, or None, and the tokens that a reply is stored with."""
    monkeypatch.setattr(prices, "_own", {})
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It fetched something."))

    def of(reply, *asked, **where):
        def pay():
            prices.record_reply(reply, *asked, **where)

        run = start(task(PaidTask, pay).s())
        durable.drain()
        run.refresh_from_db()
        assert run.state == "completed"
        charge = Charge.objects.get(run=run)
        return None if charge.is_unpriced else dollars(charge.nano_usd), charge.tokens

    return of


@pytest.mark.parametrize(
    ("reply", "usd"),
    [
        # For a million: 2.50 read, 1.25 from the cache, 10 written.
        ({"model": "gpt-4o-2024-08-06", "usage": CHAT}, "0.025"),
        ({"model": "gpt-4o-2024-08-06", "usage": RESPONSES}, "0.025"),
        # 3 read, 0.30 from the cache, 3.75 into it or 6 for an hour, 15 written.
        ({"model": "claude-sonnet-4-5", "usage": MESSAGES}, "0.028725"),
    ],
)
def test_cached_tokens_have_their_own_price(cost, reply, usd):
    assert cost(reply, url="http://127.0.0.1/v1") == (Decimal(usd), 11_000)


def test_the_address_and_the_tier_choose_the_price(cost):
    reply = {"model": "llama-3.3-70b-versatile", "usage": CHAT}
    assert cost(reply)[0] is None
    assert cost(reply, url="https://api.groq.com/openai/v1")[0] > 0

    reply = {"model": "gpt-5", "usage": CHAT}
    assert cost(reply | {"service_tier": "flex"})[0] == cost(reply)[0] / 2


def test_a_stated_price_wins_and_needs_no_extra(cost, monkeypatch):
    prices.set_price("ours", input=1, output="4", cache_read=0.5)
    assert cost({"model": "gpt-4o", "usage": CHAT}, "ours") == (Decimal("0.01"), 11_000)

    monkeypatch.setitem(sys.modules, "genai_prices", None)
    assert cost({"model": "ours", "usage": MESSAGES}) == (Decimal("0.0105"), 11_000)
    assert cost({"model": "gpt-4o", "usage": CHAT}) == (None, 11_000)


def test_an_unknown_model_has_tokens_and_no_price(cost):
    assert cost({"model": "ours", "usage": CHAT}) == (None, 11_000)


@pytest.mark.parametrize(
    "usage", [None, "much", {"prompt_tokens": "9"}, {"input_tokens": -5}, {"input_tokens": 10**20}]
)
def test_usage_that_makes_no_sense_loses_no_result(cost, usage):
    assert cost({"model": "gpt-4o", "usage": usage}) == (None, 0)


def test_a_reply_without_usage_does_not_slip_under_a_budget_in_dollars(durable, task):
    def ask():
        prices.record("gpt-4o")

    def twice():
        return [pay(), pay()]

    pay = task(PaidTask, ask)
    run = start(task(WorkflowTask, twice).s(), budget=Budget(usd=5))

    durable.drain()

    run.refresh_from_db()
    assert (run.state, run.reason, len(durable.calls(pay))) == ("blocked", "budget", 1)


def test_a_wrong_price_is_refused_where_it_is_stated():
    with pytest.raises(InvalidValue, match="The output price of ours is -1"):
        prices.set_price("ours", input=1, output=-1)
