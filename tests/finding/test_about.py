"""`title=` and `about=`: what is stored, what inherits it, and what finds it."""

from datetime import timedelta
from uuid import uuid4

import pytest
from asgiref.sync import async_to_sync

import durable_agent
from durable_agent import InvalidValue, StepTask, WorkflowTask
from durable_agent.errors import Unreadable
from durable_agent.models import Identifier, Run
from durable_agent.store import identifiers
from tests.conftest import on_postgresql, on_sqlite
from tests.retention.conftest import NEW_KEY, OLD_KEY, traces
from tests.support.world import fresh, started

ADA = "Ada.Straße@Example.com"


def about(identifier):
    return set(Run.objects.about(identifier))


def test_a_run_is_found_by_each_identifier_however_it_is_spelled(database, echo):
    account = uuid4()
    run = started(echo.s(1), title="Refund for Ada", about=[ADA, 17, account, ADA.upper()])
    other = async_to_sync(durable_agent.astart)(echo.s(2), about="bob@example.com")

    for spelled in [ADA, " ada.strasse@example.COM ", f"Ada <{ADA}>", 17, "\uff11\uff17", account]:
        assert about(spelled) == {run}
    assert about([17, "BOB@example.com"]) == {run, other}
    assert about("ada") == about("Refund for Ada") == about([]) == set()
    assert (fresh(run).title, fresh(other).title) == ("Refund for Ada", "echo")
    assert str(run) == f"echo ({run.pk})"


@on_sqlite
def test_what_names_nobody_or_cannot_be_stored_is_refused(database, echo):
    for options, finding in [
        ({"about": " "}, "is blank"),
        ({"about": [ADA, None]}, "is None"),
        ({"about": True}, "is a bool"),
        ({"about": 1.5}, "is a float"),
        ({"about": b"ada"}, "is a bytes"),
        ({"about": {"email": ADA}}, "is a dict"),
        ({"about": [[ADA]]}, "is a list"),
        ({"about": "a" * 1001}, "the limit is 1,000"),
        ({"about": range(101)}, "the limit is 100"),
        ({"about": "a\0"}, "NUL"),
        ({"title": 17}, "Give it text"),
        ({"title": "a" * 1001}, "the limit is 1,000"),
    ]:
        with pytest.raises(InvalidValue, match=finding):
            durable_agent.start(echo.s(1), **options)
    assert not Run.objects.exists()
    for nobody in ("", None):
        with pytest.raises(InvalidValue):
            Run.objects.about(nobody)


@on_postgresql
def test_a_run_is_not_stored_without_its_identifiers(database, echo, monkeypatch):
    monkeypatch.setattr(identifiers, "insert", lambda rows: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        durable_agent.start(echo.s(1), about=ADA)
    assert not Run.objects.exists()


@on_postgresql
def test_runs_that_stem_from_one_inherit_its_about(database, task, echo):
    def starter():
        echo.delay("delayed")

    def parent():
        durable_agent.parallel([echo.s("child"), starter.s()])
        durable_agent.start(echo.s("Bob's"), about=(one for one in ["bob"]), title="For Bob")

    starter = task(StepTask, starter)
    run = started(task(WorkflowTask, parent).s(), about=ADA, title="For Ada")

    assert {one.result for one in about(ADA) if one.title == "echo"} == {"child", "delayed"}
    assert len(about(ADA)) == 5
    assert [one.title for one in about("bob")] == ["For Bob"]
    durable_agent.erase(run)
    assert {one.result for one in about(ADA)} == {"delayed", "Bob's"}


@on_postgresql
def test_a_key_that_is_started_again_gets_the_new_title_and_identifiers(database, echo):
    run = started(echo.s(1), key="k", title="First", about=ADA)
    again = durable_agent.start(echo.s(1), key="k", title="Second", about=[ADA.lower(), 17])
    assert (again, again.title) == (run, "Second")
    assert durable_agent.start(echo.s(1), key="k").title == "Second"
    assert sorted(one.text for one in run.identifiers.all()) == ["17", ADA, "Second"]

    durable_agent.erase(run)
    assert durable_agent.start(echo.s(1), key="k", title="Third", about=ADA).title == "echo"
    assert not Identifier.objects.exists()


@on_postgresql
@pytest.mark.parametrize("verb", ["erase", "prune"])
def test_erasing_and_pruning_leave_neither(database, echo, manage, verb):
    runs = [started(echo.s(1), key=key, title=f"For {ADA}", about=ADA) for key in ("k", None)]
    assert traces(ADA) == {"durable_agent_run", "durable_agent_identifier"}
    if verb == "erase":
        list(map(durable_agent.erase, runs))
    else:
        Run.objects.update(finished_at=fresh(runs[0]).finished_at - timedelta(days=2))
        manage("prune", "--older-than", "1d")
    assert (traces(ADA), Identifier.objects.count()) == (set(), 0)
    assert Run.objects.count() == (2 if verb == "erase" else 1)


def test_runs_are_found_before_during_and_after_a_change_of_keys(
    database, echo, configure, manage, settings
):
    runs = set()
    for keys in ([], [OLD_KEY], [NEW_KEY, OLD_KEY]):
        configure(ENCRYPTION_KEYS=keys)
        runs.add(started(echo.s(1), title=f"For {ADA}", about=ADA))
        assert about(ADA) == runs
    digests = Identifier.objects.filter(kind="about").values_list("digest", flat=True)
    assert len(set(digests.all())) == 3

    for too_few in ([], [OLD_KEY], [NEW_KEY]):
        configure(ENCRYPTION_KEYS=too_few)
        with pytest.raises(Unreadable, match="which this process lacks"):
            about("somebody else")

    configure(ENCRYPTION_KEYS=[NEW_KEY, OLD_KEY])
    manage("reencrypt")
    configure(ENCRYPTION_KEYS=[NEW_KEY])
    settings.SECRET_KEY = "another" * 8
    assert about(ADA) == runs
    assert {one.title for one in about(ADA)} == {f"For {ADA}"}
    assert (traces(ADA), len(set(digests.all()))) == (set(), 1)
