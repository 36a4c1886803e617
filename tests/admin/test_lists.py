"""Paging, filters and search."""

from uuid import uuid4

import pytest
from django.db.models import Q

import durable_agent
from durable_agent import PaidTask, StepTask
from durable_agent.admin.base import ReadOnlyAdmin
from durable_agent.models import Approval, Operation, Receipt, Run, Step, base, labels
from durable_agent.reports import counting
from tests.admin.pages import MODELS, app_index, list_url
from tests.conftest import on_sqlite
from tests.site.tasks import gather, main_job
from tests.support.world import advance, approved, drain, started

pytestmark = pytest.mark.usefixtures("database")


def runs_on(page):
    return {getattr(row, "run_id", row.pk) for row in page.rows}


def turn(user, page, direction):
    query = getattr(page.response.context["cl"], f"{direction}_url")
    assert query is None or query in page.links
    return query and user.open(page.response.wsgi_request.path + query)


@pytest.mark.parametrize("model", [Run, Approval])
def test_pages_hold_each_row_once_in_both_directions(root, monkeypatch, model):
    monkeypatch.setattr(ReadOnlyAdmin, "list_per_page", 2)
    runs = [started(main_job(), labels={"team": "a"}) for _ in range(5)]
    started(main_job())
    Approval.objects.filter(run__in=runs[1::2]).update(careful=True)
    queue = [runs[n].approvals.get() for n in (1, 3, 0, 2, 4)]
    rows = runs[::-1] if model is Run else queue

    pages = [root.open(list_url(model), label="team=a")]
    while following := turn(root, pages[-1], "next"):
        pages.append(following)

    assert [page.rows for page in pages] == [rows[:2], rows[2:4], rows[4:]]
    assert f"2+ {model._meta.verbose_name_plural}" in pages[0].text
    middle = turn(root, pages[2], "previous")
    first = turn(root, middle, "previous")
    assert (middle.rows, first.rows, turn(root, first, "previous")) == (rows[2:4], rows[:2], None)
    assert not [link for link in middle.links if "since=" in link and "before=" in link]


@pytest.mark.parametrize("model", [Step, Operation, Receipt])
def test_a_tenants_pages_split_a_run_and_lose_no_row(root, configure, monkeypatch, model):
    monkeypatch.setattr(ReadOnlyAdmin, "list_per_page", 3)
    monkeypatch.setattr(labels, "_FEW", 0)
    for tenant in "abaa":
        approved(started(main_job(), labels={"tenant": tenant}), root.user)
    configure(VISIBLE=lambda user: Q(labels__tenant="a"))

    pages = [root.open(list_url(model), since="1h")]
    while following := turn(root, pages[-1], "next"):
        pages.append(following)

    shown = [row.pk for page in pages for row in page.rows]
    own = model.objects.filter(run__labels__tenant="a").values_list("pk", flat=True)
    assert sorted(shown) == sorted(own)
    assert turn(root, pages[-1], "previous").rows == pages[-2].rows
    assert len(pages[1].response.context["cl"].queryset) == len(shown)


@pytest.mark.parametrize("rule", [Q(), ~Q(key="hidden")], ids=["all", "limited"])
def test_every_list_has_the_same_filters_and_search(root, task, reviewer, configure, rule):
    def think(text):
        return text

    configure(VISIBLE=lambda user: rule)
    old = started(main_job(), key="ticket:1", labels={"team": "cards", "tier": 2})
    approved(old, reviewer)
    advance(7200)
    new = started(task(PaidTask, think, channel="Mail").s("a"), key="a=b")
    for model in MODELS:

        def found(model=model, **query):
            every = {"state": "all"} if model is Approval else {}
            return runs_on(root.open(list_url(model), **every, **query))

        for term in (f" {old.pk} ", old.result_id, "ticket:1", "team=cards", "tier=2"):
            assert found(q=term) == {old.pk}, (model, term)
        assert found(q="ticket") == found(q="%") == found(label="team=Cards") == set(), model
        assert found(label="team=cards") == found(channel="mail") == {old.pk}, model
        by_task, name = ("first_task", "gather") if model in (Run, Step) else ("task", "deliver")
        assert found(**{by_task: name}) == {old.pk}, model
        if model is not Approval:
            assert found(q="a=b") == found(since="1h") == {new.pk}, model
            assert found(**{by_task: "think"}) == {new.pk}, model
            assert (found(channel="Mail"), found(since="6h")) == ({new.pk}, {old.pk, new.pk})
    call = old.operations.first()
    assert root.open(list_url(Operation), q=call.pk).rows == [call]
    assert {one.operation for one in root.open(list_url(Receipt), q=call.pk).rows} == {call}


def test_an_operation_is_found_by_its_last_attempt_however_old_its_run(root, reviewer, monkeypatch):
    monkeypatch.setattr(base.time, "time_ns", lambda: 10**18)  # The run's id is from 2001.
    run = started(main_job())
    monkeypatch.undo()
    advance(7200)
    approved(run, reviewer)
    assert root.open(list_url(Operation), since="1h").rows == [run.operations.get(kind="send")]


def test_a_tenants_queue_reaches_back_to_its_oldest_review(root, configure):
    runs = [started(main_job(), labels={"tenant": tenant}) for tenant in "aaba"]
    approved(runs[0], root.user)
    configure(VISIBLE=lambda user: Q(labels__tenant="a"))
    for query in ({}, {"channel": "mail"}, {"since": "1h"}):
        assert runs_on(root.open(list_url(Approval), **query)) == {runs[1].pk, runs[3].pk}
    assert "2 reviews" in root.open(app_index()).text


@on_sqlite
def test_an_approval_is_found_by_its_opening_however_old_its_run(root):
    run = durable_agent.start(main_job())
    advance(7200)
    drain()
    assert root.open(list_url(Approval), since="1h").rows == [run.approvals.get()]
    advance(7200)
    assert root.open(list_url(Approval), since="1h").rows == []


@pytest.mark.parametrize("few", [0, 200])
def test_a_tenant_searches_only_its_own_runs(root, configure, monkeypatch, few):
    monkeypatch.setattr(labels, "_FEW", few)
    own = started(gather.s("a"), labels={"tenant": "a", "team": "5%"})
    other = started(gather.s("a"), labels={"tenant": "b", "team": "5%"}, key="team=5%")
    configure(VISIBLE=lambda user: Q(labels__tenant="a"))
    for model in (Run, Step):
        for query in ({"q": "team=5%"}, {"label": "team=5%"}):
            assert runs_on(root.open(list_url(model), **query)) == {own.pk}
        for query in ({"q": "tenant=a"}, {"label": "tenant=a"}):
            assert runs_on(root.open(list_url(model), **query)) == {own.pk}
        assert root.open(list_url(model), label="tenant=b").rows == []
        for term in (other.pk, "tenant=b"):
            assert root.open(list_url(model), q=term).rows == []
    for rule in (Q(labels__tenant__in=["a", "b"]), ~Q(labels__tenant="c")):
        configure(VISIBLE=lambda user, rule=rule: rule)
        assert root.open(list_url(Run), label="tenant=a").rows == [own]
        assert root.open(list_url(Run), label="tenant=c").rows == []
    configure(VISIBLE=lambda user: Q(pk__in=[]), SEND_ENABLED=False)
    assert root.open(list_url(Run), label="tenant=a").rows == []


def test_a_queued_run_is_found_by_its_task_and_a_long_channel_by_its_whole_name(root, task):
    def think(number):
        return number

    stem = "".join(chr(0x4E00 + n * 7919 % 20_000) for n in range(3_000))
    paid = task(PaidTask, think, channel=lambda number: f"{stem}{number}")
    first, _ = started(paid.s(1)), started(paid.s(2))
    queued = durable_agent.start(gather.s("a"))
    assert root.open(list_url(Run), first_task="gather").rows == [queued]
    assert root.open(list_url(Run), channel=f"{stem}1").rows == [first]


def test_bad_input_is_no_server_error(root):
    started(main_job())
    typed = ["\0", "=", "0=x", "a'\"\\%s=?", "True,x", f"{uuid4()},{10**30}", "9" * 30]
    for name in ("q", "label", "first_task", "channel", "since", "after", "o"):
        for value in typed:
            status = root.open(list_url(Step), **{name: value}).status
            assert status in (200, 302, 400), (name, value)


def test_a_rule_on_labels_keeps_its_meaning_in_indexed_form():
    for given in [{}, {"t": "a"}, {"t": "b", "n": 1}, {"t": "1"}, {"t": 1}, {"t": True}]:
        durable_agent.start(gather.s("a"), labels=given)
    a, b = Q(labels__t="a"), Q(labels__t__exact="b")
    rules = [a, ~a, a | b, b & Q(labels__n=1), a | ~b, Q(labels__t=1), Q(labels__t=True)]
    rules += [Q(labels__t__in=["a", "b"]), Q(labels__t__in=[]), Q(labels__has_key="t")]
    rules += [Q(labels__isnull=False), Q(labels__t__isnull=True), Q(labels__t__startswith="a")]
    for rule in rules:
        assert set(Run.objects.filter(labels.indexed(rule))) == set(Run.objects.filter(rule)), rule
    assert not labels.indexed(Q())


@on_sqlite
def test_a_count_stops_at_its_cap(root, settings):
    settings.USE_THOUSAND_SEPARATOR = True
    run = started(gather.s("a"))
    same = {"state": run.state, "created_at": run.created_at, "finished_at": run.finished_at}
    Run.objects.bulk_create(Run(**same) for _ in range(counting.CAP - 1))
    assert "Select all 1,000 runs" in root.open(list_url(Run)).text
    started(gather.s("a"))
    assert root.open(list_url(Run)).text.count("1,000+ runs") == 2


@on_sqlite
def test_an_error_message_needs_the_permission_for_payloads(visitor, task):
    def parse():
        raise KeyError("ada@example.com")

    started(task(StepTask, parse).s())
    assert "ada@example.com" not in visitor("view_run").open(list_url(Run)).html
    assert "ada@example.com" in visitor("view_run", "view_payload").open(list_url(Run)).text
