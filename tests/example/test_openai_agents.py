"""The site's example for the OpenAI Agents SDK."""

import pytest

from tests.example.redoing import REDO_EACH_STEP
from tests.integrations.openai_agents.desk import calling
from tests.support.model_server import ModelServer

ASK = """
from django.core.management import call_command
import durable_agent
from durable_agent.runs.runner import run_here
user = User.objects.create_superuser("ada")
Ticket.objects.create(text="My card is lost.", run_id="0" * 32)
call_command("durable", "start", "ask_openai_agents", "--input", '"Any lost cards?"')
run = Run.objects.get()
run_here(run.pk)
durable_agent.reject(run.approvals.get(), user=user, note="They know.")
run_here(run.pk)
answer = Run.objects.get().result, Attempt.objects.count()
"""


@pytest.mark.slow
def test_the_analyst_hands_off_and_the_e_mail_waits_for_a_person(site):
    script = calling(
        ("find_tickets", {"text": "card"}),
        ("transfer_to_secretary", {}),
        ("email_team", {"note": "One."}),
    )

    with ModelServer(script) as server:
        site.install_sdks()
        site.environment |= server.environment
        result, calls = site.ask(ASK + REDO_EACH_STEP)

    assert ("My card is lost." in result, "They know." in result) == (True, True)
    assert calls == 4
