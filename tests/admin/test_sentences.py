"""The sentence on why a run has stopped, for each kind of viewer."""

import json
from io import StringIO

import pytest
from django.core.management import call_command

import durable_agent
from durable_agent import Refused, Stale, StepTask
from durable_agent.models import Run
from tests.admin.pages import list_url, url
from tests.support.world import fresh, started

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def stopped_by(task):
    def work(kind):
        raise {"stale": Stale, "refused": Refused}[kind]("A secret.")

    work = task(StepTask, work)
    return lambda kind, **options: started(work.s(kind).set(**options))


def said(visitor, run):
    """The run's page, the list and the command agree on it."""
    out = StringIO()
    user = ["--user", visitor.user.username]
    call_command("durable", "show", str(run.pk), "--json", *user, stdout=out)
    sentence = json.loads(out.getvalue())["detail"]
    assert sentence in visitor.open(url(run)).text
    assert sentence in visitor.open(list_url(Run), q=str(run.pk)).text
    return sentence


def test_a_run_that_expired_is_not_explained_by_a_precondition(stopped_by, visitor, root):
    expired, stale, viewer = (
        stopped_by("stale", expires=-1),
        stopped_by("stale"),
        visitor("view_run"),
    )
    assert expired.state == stale.state == "cancelled"
    assert said(viewer, expired).endswith("expired before it could start.")
    assert said(root, expired) == said(viewer, expired)
    assert said(viewer, stale) == "It was cancelled, because its work was no longer needed."
    assert said(root, stale).endswith("A secret.")


def test_the_sentence_comes_from_the_cause_and_not_from_the_stored_one(stopped_by, root):
    run = stopped_by("refused")
    Run.objects.update(detail="Something else.")
    assert said(root, run) == run.detail != fresh(run).detail


def test_an_erased_run_has_a_general_sentence(stopped_by, root):
    runs = [stopped_by("refused"), stopped_by("stale", expires=-1)]
    for run in runs:
        durable_agent.erase(run)
    assert [said(root, run) for run in runs] == ["It stopped at an error.", "It was cancelled."]


def test_a_run_under_a_missing_key_has_a_general_sentence_and_names_the_key(
    stopped_by, root, configure
):
    configure(ENCRYPTION_KEYS=["the key under which this run was stored"])
    run = stopped_by("refused")
    assert said(root, run).endswith("A secret.")
    configure(ENCRYPTION_KEYS=["another key, which opens nothing of that"])
    sentence = said(root, run)
    assert sentence.startswith("It stopped at an error. ")
    assert "ENCRYPTION_KEYS" in sentence
