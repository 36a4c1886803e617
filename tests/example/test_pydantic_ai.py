"""The site's pydantic-ai example."""

import pytest

from tests.example.redoing import REDO_EACH_STEP
from tests.support.model_server import ModelServer, Reply

ASK = """
from django.core.management import call_command
import durable_agent
from durable_agent.runs.runner import run_here
Ticket.objects.create(text="My card is lost.", run_id="0" * 32)
call_command("durable", "start", "ask_pydantic_ai", "--input", '"Any lost cards?"')
run = Run.objects.get()
run_here(run.pk)
durable_agent.reject(run.approvals.get(), user=User.objects.create_superuser("ada"), note="Known.")
run_here(run.pk)
answer = Run.objects.get().result, Attempt.objects.count()
"""


@pytest.mark.slow
def test_it_searches_and_hears_of_a_rejection(site):
    calls = [("find_tickets", {"text": "card"}), ("email_team", {"note": "One."})]

    with ModelServer(lambda it: "|".join(it.results) or Reply(calls=calls)) as server:
        site.install_sdks()
        site.environment |= server.environment
        result, calls = site.ask(ASK + REDO_EACH_STEP)

    found, sent = result.split("|")
    assert (found, calls) == ('["#1: My card is lost."]', 2)
    assert sent.endswith("The reviewer's note: Known.")
