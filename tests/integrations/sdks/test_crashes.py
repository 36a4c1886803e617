"""A tool loop that is killed finishes, buys no stored answer again, and has its effect once."""

import pytest

from durable_agent import SendTask, start
from tests.integrations.sdks.apis import APIS, calling, each_api, tool_loop
from tests.workers.conftest import broker, provider_server, site  # noqa: F401
from tests.workers.harness.stacks import USUAL, runs_on
from tests.workers.harness.waiting import reaches

pytestmark = pytest.mark.slow

# The turns that are asked for. The answer that a crash loses is bought once more.
LOST_OR_NOT = [[0, 1], [0, 0, 1], [0, 1, 1]]


@each_api
def test_at_every_crash_point(durable, server, task, api):
    def refund(usd: int) -> dict:
        refunds.append(usd)
        return {"refunded": usd}

    def reset():
        refunds.clear()
        server.requests.clear()

    refunds = []
    task(SendTask, refund, review=None)
    server.script = calling(("test.refund", {"usd": 5}))

    def scenario():
        run = start(tool_loop.s(api, stream=api != "responses"))
        durable.drain()
        run.refresh_from_db()
        assert run.result == '{"refunded":5}'
        assert [len(request.results) for request in server.requests] in LOST_OR_NOT
        assert refunds == [5]

    report = durable.check_crashes(scenario, reset=reset)

    assert len(report.points) > 15
    assert len(report.needed_a_person) <= 4  # Around the refund, and never around the model.


@pytest.fixture
def provider(provider_server):  # noqa: F811
    yield provider_server
    provider_server.reset()


@runs_on(USUAL)
def test_with_a_real_worker_and_sigkill(server, site, provider, reviewer):  # noqa: F811
    """One kill finds each loop past its send, inside a step that is free to repeat."""
    tools = [
        ("tests.workers.tasks.send", {"text": "Hi"}),
        ("tests.workers.tasks.polish", {"text": "a"}),
    ]
    server.script = calling(*tools)
    options = ("--include=tests.integrations.sdks.apis", "--concurrency=3")
    holds = [provider.hold("polish") for _ in APIS]
    worker = site.worker(*options)
    runs = [start(tool_loop.s(api, stream=True)) for api in APIS]
    for hold in holds:
        hold.reached()

    worker.kill()
    site.worker(*options)

    assert sorted(reaches(run, "completed").result for run in runs) == [
        f"message-{number} a!" for number in (1, 2, 3)
    ]
    turns = [(request.path, len(request.results)) for request in server.requests]
    assert len(turns) == len(set(turns)) == 9
    assert provider.counts() == {"send": 3, "polish": 6}
