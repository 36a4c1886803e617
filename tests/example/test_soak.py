"""The soak, as a newcomer runs it."""

import pytest

from tests.example.conftest import counts
from tests.support import services

# The soak, with a mail server that stores its first five messages and hangs up on each.
SOAK_WITH_AN_OUTAGE = """
import runpy
from project.demo.mailserver import MailServer
store = MailServer.handle_DATA
async def hang_up_at_first(self, server, *rest):
    if len(self.arrivals) < 5:
        server.transport.abort()
    return await store(self, server, *rest)
MailServer.handle_DATA = hang_up_at_first
runpy.run_module("benchmarks.soak", run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
@services.needs("postgresql", "redis")
def test_the_soak_kills_workers_outlasts_an_outage_and_finds_nothing_sent_twice(site):
    servers = ["--postgresql", services.url("postgresql"), "--redis", services.url("redis")]
    messages = site.file("text\n" + "Hi\n" * 100)

    found = counts(site.run("-c", SOAK_WITH_AN_OUTAGE, messages, *servers, "--kill-every", 1.5))

    assert (found["Tickets"], found["Arrived more than once"]) == (100, 0)
    assert found["Whole workers killed"] + found["Single pool processes killed"] > 0
    assert found["Messages at the mail server"] >= found["Completed"] > 0
    assert found["Blocked on an unknown send that did arrive"] >= 5
