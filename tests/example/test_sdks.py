"""The site's examples for the plain SDKs, and the site without any of them."""

import pytest

from tests.example.redoing import REDO_EACH_STEP
from tests.support.model_server import ModelServer, Reply

ASK_BOTH = """
from django.core.management import call_command
import durable_agent
from durable_agent.runs.runner import run_here
user = User.objects.create_superuser("ada")
Ticket.objects.create(text="My card is lost.", run_id="0" * 32)
for task in ("ask_openai", "ask_anthropic"):
    call_command("durable", "start", task, "--input", '"Any lost cards?"')
for run in Run.objects.all():
    run_here(run.pk)
    durable_agent.reject(run.approvals.get(), user=user, note="They know.")
    run_here(run.pk)
answer = [run.result for run in Run.objects.all()], [one.tokens for one in Charge.objects.all()]
"""

WITHOUT_EXTRAS = """
import os, django
os.environ["DJANGO_SETTINGS_MODULE"] = "project.settings"
django.setup()
from project import celery_app
celery_app.loader.import_default_modules()
print(*celery_app.tasks)
"""


@pytest.mark.slow
def test_each_sdks_example_uses_its_tools_and_records_its_tokens(site):
    calls = [
        ("find_tickets", {"text": "card"}),
        ("email_team", {"note": "One."}),
        ("email_team", {}),
    ]

    with ModelServer(lambda it: "|".join(it.results) or Reply(calls=calls)) as server:
        site.install_sdks()
        site.environment |= server.environment
        results, tokens = site.ask(ASK_BOTH + REDO_EACH_STEP)

    said = '["#1: My card is lost."]|Rejected in review: They know.|These arguments do not fit'
    assert [result[: len(said)] for result in results] == [said, said]
    assert tokens == [120] * 4


def test_the_site_starts_without_the_sdks(site):
    tasks = site.run("-c", WITHOUT_EXTRAS)

    assert ("desk.draft" in tasks, "assistants." in tasks) == (True, False)
