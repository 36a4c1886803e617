"""A real model that calls a reviewed tool. The relay counts the requests that it was paid for."""

import pytest

from durable_agent import start
from durable_agent.models import BudgetUsage
from provider_tests.assistants import APIS, CONFIRMATION, ORDER, agent, refunded, tool_loop
from provider_tests.variables import optional, required

URLS = {"OPENAI": "https://api.openai.com/v1", "ANTHROPIC": "https://api.anthropic.com"}
each_api = pytest.mark.parametrize("api", APIS)


@pytest.fixture
def connect(monkeypatch, relay_to):
    """Gives the SDK this maker's key, under the name that it reads. Returns the relay."""
    refunded.clear()

    def to(maker, *, directly=False):
        [key] = required(f"{maker}_KEY")
        relay = relay_to(url := optional(f"{maker}_BASE_URL", URLS[maker]))
        monkeypatch.setenv(f"{maker}_API_KEY", key)
        monkeypatch.setenv(f"{maker}_BASE_URL", url if directly else relay.url)
        return relay

    return to


@pytest.fixture
def approve_the_refund(durable, admin_user):
    """Checks that the tool waits for a person, runs once, and has its result reach the model."""

    def check(run):
        durable.advance(60)
        run.refresh_from_db()
        assert (run.reason, refunded) == ("approval", []), run.detail

        durable.approve(run, admin_user)
        assert (run.state, refunded) == ("completed", [ORDER]), run.detail
        # A model may write the hyphen as another character.
        assert CONFIRMATION.partition("-")[2] in run.result

    return check


def statuses(relay):
    return [post.answer.status_code for post in relay.posts]


@each_api
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_tool_loop_with_no_relay_between(connect, approve_the_refund, api, stream):
    connect(APIS[api].maker, directly=True)

    approve_the_refund(start(tool_loop.s(api, stream)))

    usage = BudgetUsage.objects.get()
    assert usage.calls == 2
    assert usage.tokens > 0


@each_api
def test_only_the_answer_that_is_lost_is_bought_again(connect, approve_the_refund, api):
    relay = connect(APIS[api].maker)
    relay.answers_to_lose = 1

    approve_the_refund(start(tool_loop.s(api)))

    assert statuses(relay) == [200, 200, 200]


@each_api
def test_a_wrong_key_fails_the_run_after_one_request(connect, durable, monkeypatch, api):
    relay = connect(APIS[api].maker)
    monkeypatch.setenv(f"{APIS[api].maker}_API_KEY", "not-a-key-at-all")

    run = start(tool_loop.s(api))
    durable.advance(60)

    run.refresh_from_db()
    assert (run.state, statuses(relay)) == ("failed", [401]), run.detail


@pytest.mark.parametrize("maker", URLS)
def test_an_agent_buys_each_turn_once_though_it_is_replayed(connect, approve_the_refund, maker):
    relay = connect(maker)

    approve_the_refund(start(agent.s(maker)))

    assert statuses(relay) == [200, 200]
