"""The lists' actions on many rows."""

import pytest
from celery import Task
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection
from django.urls import reverse

import durable_agent
from durable_agent import Refused, api
from durable_agent.admin.lists import settling
from durable_agent.models import Activity, Operation, Run
from tests.admin.pages import Page, everything_stored, list_url
from tests.conftest import on_sqlite
from tests.site.tasks import gather, main_job
from tests.support.outage import Outage
from tests.support.world import advance, drain, fresh, started

pytestmark = pytest.mark.usefixtures("database")

UNKNOWN = f"{list_url(Operation)}?state__exact=unknown"
EVIDENCE = reverse("admin:durable_agent_operation_evidence")
NOTE = {"note": "Their log."}


@pytest.fixture
def outage(task):
    return Outage(task)


@pytest.fixture
def operator(visitor):
    return visitor("resolve_operation", "resume_run", "cancel_run")


def choose(visitor, address, action, rows=None):
    """Tick these rows or, with none, a page of them and then "Select all"."""
    ticked = [row.pk for row in rows or visitor.open(address).rows]
    across = int(rows is None)
    return visitor.post(
        address, action=action, index=0, _selected_action=ticked, select_across=across, follow=True
    )


def confirm(visitor, page, **typed):
    [(address, fields)] = [form for form in page.forms.items() if "shown" in form[1]]
    return Page(visitor.client.post(address, {**fields, **typed}, follow=True))


def upload(visitor, content, name="export.csv", **fields):
    file = SimpleUploadedFile(name, content if isinstance(content, bytes) else content.encode())
    return visitor.post(EVIDENCE, file=file, **{"attempt": 1, **NOTE, **fields})


@on_sqlite
@pytest.mark.slow
def test_three_actions_clear_more_unknown_sends_than_a_page_shows(operator, outage):
    outage.hit(range(42))
    assert EVIDENCE in operator.open(UNKNOWN).links

    assert "Resolved 14 operations" in confirm(operator, upload(operator, outage.end())).text
    assert len(operator.open(UNKNOWN).rows) < 28
    asked = choose(operator, UNKNOWN, "resend")
    assert "Ordered a resend of 28 operations" in confirm(operator, asked, **NOTE).text
    durable_agent.unpause("mail")
    advance(1)

    assert outage.effects == dict.fromkeys(range(42), 1)
    assert not Run.objects.exclude(state="completed").exists()


def test_a_confirmation_acts_on_exactly_the_attempts_that_it_showed(operator, outage, reviewer):
    tried_again, settled, untouched = outage.hit([1, 2, 4])
    asked = choose(operator, UNKNOWN, "resend")
    durable_agent.resolve(tried_again, attempt=1, user=reviewer, note="No.", resend=True)
    durable_agent.resolve(settled, attempt=1, user=reviewer, note="Yes.", happened="m-2")
    [newcomer] = outage.hit([5])
    outage.end()

    told = confirm(operator, asked, **NOTE)
    assert "Ordered a resend of 1 operation" in confirm(operator, asked, **NOTE).text
    assert "Ordered a resend of 0" in confirm(operator, asked, note="Another note.").text
    durable_agent.unpause()
    advance(1)

    assert f"{tried_again.pk} refused This request changed nothing, because attempt 2" in told.text
    assert "Your note was not saved for these." in told.text
    assert f"{settled.pk} skipped It is no longer unknown" in told.text
    assert outage.effects == {4: 1}
    assert (fresh(untouched).state, fresh(newcomer).state) == ("done", "unknown")


@on_sqlite
def test_each_row_commits_by_itself_under_atomic_requests(operator, outage, monkeypatch):
    first, second = outage.hit([1, 2])
    asked, resolve = choose(operator, UNKNOWN, "abandon"), api.resolve
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    monkeypatch.setattr(
        api, "resolve", lambda one, **how: resolve(one, **how) if one == first else 1 / 0
    )
    with pytest.raises(ZeroDivisionError):
        confirm(operator, asked, **NOTE)
    assert (fresh(first).state, fresh(second).state) == ("abandoned", "unknown")


@on_sqlite
def test_a_confirmation_serves_only_its_own_action_and_needs_its_note(operator, outage):
    outage.hit([1])
    asked = choose(operator, UNKNOWN, "abandon")
    [fields] = [fields for fields in asked.forms.values() if "shown" in fields]
    before = everything_stored()
    resend = reverse("admin:durable_agent_operation_resend_many")
    assert "form is out of date" in operator.post(resend, follow=True, **fields | NOTE).text
    assert "needs a note" in confirm(operator, asked, note=" ").text
    assert everything_stored() == before
    assert "Abandoned 1 operation" in confirm(operator, asked, **NOTE).text


@on_sqlite
def test_runs_are_resumed_and_cancelled_up_to_the_cap(operator, provider, configure):
    configure(BULK_LIMIT=2)
    provider.before("draft", *[Refused()] * 3)
    *failed, waiting = [started(main_job()) for _ in range(4)]

    asked = choose(operator, list_url(Run), "resume")
    assert "Repeat it for the other 1" in asked.text
    assert "Only those that are failed or blocked" in asked.text
    assert "Resumed 2 runs" in confirm(operator, asked).text
    drain()
    assert [fresh(run).state for run in failed] == ["waiting", "waiting", "failed"]

    assert "is unfinished" in choose(operator, list_url(Run), "cancel", failed[2:]).text
    confirm(operator, choose(operator, list_url(Run), "cancel", [waiting]))
    assert Run.objects.get(state="cancelled") == waiting
    logged = Activity.objects.filter(username=operator.user.username)
    assert [one.action for one in logged] == ["resume", "resume", "cancel"]


@on_sqlite
def test_marking_as_happened_asks_for_each_effects_id(operator, outage):
    [operation] = outage.hit([3])
    forms = choose(operator, UNKNOWN, "happened").forms
    [text] = [fields["text"] for fields in forms.values() if "text" in fields]
    assert text.split() == ["operation,attempt,ref", f"{operation.pk},1,"]
    unfilled = operator.post(EVIDENCE, text=text, **NOTE)
    assert (unfilled.status, "line 2: The record has no resolution" in unfilled.text) == (400, True)

    asked = operator.post(EVIDENCE, text=f"{text}<i>m-3</i>", **NOTE)
    assert ("i" in asked.tags, fresh(operation).state) == (False, "unknown")
    confirm(operator, asked)
    drain()
    assert (fresh(operation).effects, outage.effects) == (["<i>m-3</i>"], {3: 1})


@on_sqlite
def test_bad_evidence_resolves_nothing(operator, outage, configure, monkeypatch):
    outage.hit([0, 3, 6])
    export, before = outage.end(), everything_stored()
    assert "line 5: 'operation' is 'x'" in upload(operator, f"{export}\nx,m-9").text
    assert "'attempt' is empty" in upload(operator, export, attempt="").text
    assert "You looked at attempt 2" in upload(operator, export, attempt=2).text
    assert "not UTF-8" in upload(operator, export.encode("utf-16")).text
    assert "but not both" in upload(operator, export, text=export).text
    configure(BULK_LIMIT=2)
    assert "more records than the limit of 2" in upload(operator, export).text
    monkeypatch.setattr(settling, "MAX_BYTES", 10)
    assert "larger than the limit" in upload(operator, export).text
    assert everything_stored() == before


@on_sqlite
def test_sending_a_confirmation_again_does_not_resume_again(operator, task, provider):
    def mail(_):
        provider.call("mail")
        raise TimeoutError

    run = started(gather.s("Hello") | task(Task, mail).s())
    asked = choose(operator, list_url(Run), "resume")
    for _ in range(2):
        assert "Resumed 1 run" in confirm(operator, asked).text
        drain()
        assert (fresh(run).state, provider.count("mail")) == ("failed", 2)
