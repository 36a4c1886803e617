"""The log's page."""

import json
from datetime import timedelta
from io import StringIO

import pytest
from django.core.management import call_command
from django.utils import timezone

import durable_agent
from durable_agent import db
from durable_agent.admin.activity import ActivityAdmin
from durable_agent.models import Activity, Decision
from tests.admin.pages import list_url, url
from tests.site.tasks import main_job
from tests.support.world import advance, approved, started

pytestmark = pytest.mark.usefixtures("database")


def test_it_pages_through_actions_and_decisions_in_order(root, reviewer, monkeypatch):
    monkeypatch.setattr(ActivityAdmin, "list_per_page", 2)
    durable_agent.pause("<b>mail</b>", user=root.user)
    first = approved(started(main_job()), reviewer)
    durable_agent.notify(second := started(main_job()), "reply")
    approved(second, reviewer)
    durable_agent.unpause(user=root.user)

    pages = [root.open(list_url(Activity))]
    while older := [link for link in pages[-1].links if "after=" in link]:
        pages.append(root.open(list_url(Activity) + older[0]))

    seen = [[one.action for one, _ in page.response.context["entries"]] for page in pages]
    assert seen == [["unpause", "approve"], ["notify", "approve"], ["pause"]]
    assert "admin pause the channel <b>mail</b>" in pages[-1].text
    assert url(first) in pages[1].links
    for term, actions in {first.pk: ["approve"], "admin": ["unpause", "pause"]}.items():
        found = root.open(list_url(Activity), q=term).response.context["entries"]
        assert [one.action for one, _ in found] == actions


def actions(page):
    return [one.action for one, _ in page.response.context["entries"]]


def test_entries_of_one_moment_are_each_shown_once(root, reviewer, monkeypatch):
    monkeypatch.setattr(ActivityAdmin, "list_per_page", 1)
    for name in "ab":
        durable_agent.pause(name)
        approved(started(main_job()), reviewer)
    Decision.objects.update(decided_at=Activity.objects.last().created_at)
    Activity.objects.update(created_at=db.Now())

    seen, page = [], root.open(list_url(Activity), after="9999-12-31T23:59:59.999999+00:00_1_1")
    for _ in range(4):
        seen += actions(page)
        page = root.open(
            list_url(Activity) + next((one for one in page.links if "after=" in one), "")
        )

    assert sorted(seen) == ["approve", "approve", "pause", "pause"]


def test_it_is_filtered_by_date_and_action_and_says_what_was_acted_on(
    root, visitor, reviewer, in_doubt
):
    operation = in_doubt(title="Ada's card")
    advance(3 * 86_400)
    durable_agent.resolve(operation, attempt=1, user=reviewer, note="No.", abandon=True)
    durable_agent.pause("mail")
    yesterday = str(timezone.localdate() - timedelta(days=1))
    approval = operation.approvals.get()

    for query, found in [
        ({"since": yesterday, "utm_source": "x"}, ["pause", "abandon"]),
        ({"until": yesterday}, ["approve"]),
        ({"action": "abandon"}, ["abandon"]),
        ({"action": "approve", "since": yesterday}, []),
        ({"q": "reviewer", "since": yesterday}, ["abandon"]),
    ]:
        assert actions(root.open(list_url(Activity), **query)) == found, query
    for query in ({"since": "soon"}, {"action": "dance"}):
        page = root.open(list_url(Activity), **query)
        assert (actions(page), "is not a" in page.text) == ([], True)

    page, discreet = (
        root.open(list_url(Activity)),
        visitor("view_activity").open(list_url(Activity)),
    )
    assert {url(operation), url(approval), url(operation.run)} <= page.links
    assert f"approve approval {approval.pk} deliver Ada's card" in page.text
    assert ("Ada" in discreet.html, "gather | draft | deliver" in discreet.text) == (False, True)

    def log(*arguments):
        call_command("durable", "log", "--json", *arguments, stdout=(out := StringIO()))
        [entry] = json.loads(out.getvalue())["entries"]
        return entry["title"], entry["approval"], entry["operation"]

    assert log("--until", "2d") == ("Ada's card", approval.pk, None)
    assert log("--action", "abandon", "--since", "1d", "--user", "reviewer") == (
        "gather | draft | deliver",
        None,
        str(operation.pk),
    )
