"""The overview: what needs a person, the state of the runs, and the pauses."""

import re
from datetime import timedelta
from uuid import uuid4

import pytest
from django.db.models import Q
from django.urls import reverse
from playwright.sync_api import expect

from durable_agent import PaidTask, api
from durable_agent.models import Run
from durable_agent.reports import chart, times
from durable_agent.store import pauses
from durable_agent.sweeper import workers
from tests.admin.browser import PHONE, fits
from tests.admin.pages import app_index, everything_stored, list_url, logged
from tests.conftest import on_sqlite
from tests.site.tasks import gather, main_job
from tests.support.world import advance, approved, drain, fresh, started


def switch(verb):
    return reverse(f"admin:durable_agent_channel_{verb}")


def tiles(page):
    found = re.findall(r'class="da-tile [^"]*" href="([^"]+)">\s*<span><strong>(\d+)', page.html)
    return [(address.replace("&amp;", "&"), int(count)) for address, count in found]


@pytest.mark.usefixtures("database")
def test_it_counts_what_needs_a_person_and_each_count_leads_to_its_rows(root, in_doubt):
    workers.report(uuid4(), "w@host", ["celery"], is_sweeping=True)
    assert "Nothing needs a person." in root.open(app_index()).text
    started(gather.s("a").set(countdown=100_000), key="asleep")
    started(main_job(), key="oldest")
    advance(7200)
    in_doubt(key="newer")
    started(main_job())
    started(gather.s("a"))

    page = root.open(app_index())

    assert re.search("1 unknown outcome .* 1 blocked run .* 2 reviews .* Runs", page.text)
    assert [len(root.open(address).rows) for address, _ in tiles(page)] == [1, 1, 2]
    assert "0 queued 0 running 3 waiting 1 blocked 1 completed 0 failed" in page.text
    assert re.search("2 hours oldest · deliver waits for approval.* newer · ", page.text)
    assert "asleep" not in page.text
    assert "1 failed or blocked 1 completed 0 rejected or cancelled 3 waiting" in page.text
    assert "mail open 2 pending · 1 unknown" in page.text


@on_sqlite
def test_it_warns_until_a_worker_and_a_sweeper_are_alive(database, root):
    assert re.search("No worker is alive.* No sweeper is alive", root.open(app_index()).text)
    workers.report(uuid4(), "w@host", ["celery"], is_sweeping=True)
    assert "is alive" not in root.open(app_index()).text


@on_sqlite
def test_a_busy_site_charts_its_latest_runs_on_a_finer_scale(database, monkeypatch):
    monkeypatch.setattr(chart, "MAX_RUNS", 3)
    now = times.now()
    for minutes in (600, 30, 30, 2):
        run = started(gather.s("a"))
        Run.objects.filter(pk=run.pk).update(finished_at=now - timedelta(minutes=minutes))

    found = chart.of(Run.objects.all(), now)

    assert (found.is_cut, found.width, found.highest) == (True, "minute", 2)
    assert [bar.total for bar in found.bars] == [2, *[0] * 27, 1, 0, 0]


@on_sqlite
def test_each_part_needs_the_permission_of_its_list(database, visitor, in_doubt):
    in_doubt(key="ticket:7")
    started(main_job())
    page = visitor("decide_approval").open(app_index())
    assert [count for _, count in tiles(page)] == [1]
    assert not re.search("ticket:7|unknown|blocked|mail", page.text)
    assert switch("pause") not in visitor("view_operation").open(app_index()).forms
    assert switch("pause") in visitor("pause_channel").open(app_index()).forms


@pytest.mark.usefixtures("database")
def test_a_tenant_sees_no_trace_of_another_and_cannot_pause(visitor, configure, task, in_doubt):
    def think():
        return 1

    user = visitor("view_run", "view_operation", "view_approval", "pause_channel")
    configure(VISIBLE=lambda who: Q(labels__tenant="a") if who == user.user else Q())
    api.pause("test.think")
    started(main_job(), labels={"tenant": "a"})

    def seen():
        return [user.open(one).text for one in (app_index(), list_url(Run), switch("changelist"))]

    alone = seen()
    started(task(PaidTask, think).s(), labels={"tenant": "b"})
    in_doubt(labels={"tenant": "b"})
    started(main_job())

    assert seen() == alone
    assert "1 review " in alone[0]
    assert "test.think" not in "".join(alone)
    assert switch("pause") not in user.open(app_index()).forms
    for verb, name in [("pause", "mail"), ("unpause", "test.think")]:
        assert user.post(switch(verb), channel=name).status == 403
    assert list(pauses.paused()) == ["test.think"]


@on_sqlite
def test_only_a_post_by_a_permitted_user_with_a_name_pauses(database, root, visitor):
    other, before = visitor("view_operation", "resolve_operation"), everything_stored()
    assert other.post(switch("pause"), channel="mail").status == 403
    assert root.open(switch("pause"), channel="mail").status == 302
    assert root.client.post(switch("pause"), {"channel": "mail"}).status_code == 403
    form = root.open(app_index()).forms[switch("pause")]
    root.post(switch("pause"), **{**form, "typed": " "})
    assert "Nothing was paused." in root.open(app_index()).text
    assert everything_stored() == before

    root.post(switch("pause"), **{**form, "typed": "<i>sms</i>"})
    page = root.open(app_index())
    assert "No task or operation uses '<i>sms</i>'." in page.text
    assert "i" not in page.tags


def test_an_operator_pauses_by_keyboard_on_a_phone_and_the_send_waits(
    browse, staff, reviewer, provider
):
    run = started(main_job())
    page = browse(staff("ada", "pause_channel", "view_run"), app_index(), width=PHONE, dark=True)
    assert fits(page)

    page.get_by_role("button", name="Pause mail", exact=True).press("Enter")
    expect(page.locator(".messagelist")).to_contain_text("Paused the channel mail.")
    assert (approved(run, reviewer).reason, provider.count("deliver")) == ("paused", 0)

    page.get_by_role("button", name="Unpause mail").click()
    expect(page.locator(".messagelist")).to_contain_text("Unpaused the channel mail.")
    advance(1)
    drain()
    assert (fresh(run).state, provider.count("deliver")) == ("completed", 1)
    assert logged() == [("ada", "pause", "mail"), ("ada", "unpause", "mail")]
