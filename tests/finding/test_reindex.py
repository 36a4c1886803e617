"""`reindex` gives older runs their identifiers, and nothing claims to have found all before."""

import pytest
from django.urls import reverse

import durable_agent
from durable_agent import Conflict, Review, SendTask, erase_about
from durable_agent.models import Identifier, Run
from durable_agent.retention import reindexing
from tests.admin.pages import list_url
from tests.conftest import on_postgresql, on_sqlite
from tests.retention.conftest import NEW_KEY
from tests.site import app
from tests.support.world import approved, started

pytestmark = pytest.mark.usefixtures("database")


def text(number: str) -> None:
    pass


def as_if_old():
    """Returns the identifiers that the runs had."""
    had = identifiers()
    Identifier.objects.all().delete()
    Run.objects.update(is_indexed=False)
    return had


def identifiers():
    return sorted(Identifier.objects.values_list("run", "operation_id", "kind", "text", "digest"))


def about_run(run):
    return run.labels.get("ticket")


def test_it_adds_what_a_new_run_gets_however_often_it_runs(task, root, manage, configure):
    configure(ENCRYPTION_KEYS=[NEW_KEY])
    texting = task(SendTask, text, about=lambda number: number, review=Review(editable=["number"]))
    approved(started(texting.s("+1")), root.user, edits={"number": "+2"})
    keyed = task(SendTask, text, about=lambda number: number, key=lambda number: "k", review=None)
    started(keyed.s("+3")), started(keyed.s("+3"))
    had = as_if_old()

    next(reindexing.reindex(Run.objects.unindexed(), None, force=False))  # And then it is killed.
    assert manage("reindex", "--json").json["read"] == 2
    assert (manage("reindex", "--all").code, identifiers(), len(had)) == (0, had, 4)


@on_sqlite
def test_no_customer_is_erased_and_searches_warn_until_then(mailing, root, manage):
    run = mailing("ada@example.com", labels={"ticket": 7})
    as_if_old()
    erasing = reverse("admin:durable_agent_run_erase_customer")

    assert "durable reindex" in root.open(list_url(Run), q="ada@example.com").text
    assert "durable reindex" in root.post(erasing, about="ada@example.com").text
    assert "durable reindex" in manage("erase", "--about", "ada@example.com", "--yes").err
    assert "durable reindex" in manage("list", "--about", "ada@example.com").err

    assert manage("reindex", "--using", f"{__name__}.about_run").code == 0
    assert "durable reindex" not in root.open(list_url(Run), q="ada@example.com").text
    assert list(erase_about(7).kept) == list(erase_about("ada@example.com").kept) == [run.pk]


@on_sqlite
def test_a_run_that_cannot_be_read_is_left_until_a_person_accepts_that(task, manage, monkeypatch):
    run = started(task(SendTask, text, review=None).s("secret"))
    as_if_old()
    texting = task(SendTask, text, about=lambda number: {}[number], review=None)
    ran = manage("reindex")
    assert (ran.code, f"raised KeyError. (1 run, such as {run.pk})" in ran.words) == (1, True)
    assert "secret" not in ran.words

    monkeypatch.delitem(app.tasks, texting.name)
    assert "no such task" in manage("reindex").words
    with pytest.raises(Conflict):
        erase_about("secret")
    ran = manage("reindex", "--force")
    assert (ran.code, "No customer is known for 1 run" in ran.words) == (0, True)
    assert erase_about("secret").is_complete


@on_postgresql
def test_a_run_that_is_erased_meanwhile_gets_nothing(task):
    started(task(SendTask, text, about=lambda number: number, review=None).s("+1"))
    as_if_old()
    list(reindexing.reindex(Run.objects.all(), durable_agent.erase, force=False))
    assert identifiers() == []
