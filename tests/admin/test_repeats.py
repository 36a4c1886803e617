"""A request that comes twice is done once, and both of its answers say that it is done."""

from uuid import uuid4

import pytest
from django.test import Client

import durable_agent
from durable_agent import Budget, PaidTask, Refused, Review, SendTask, WorkflowTask, parallel
from durable_agent.admin.lists.bulk import pack
from durable_agent.models import Activity, Approval, Decision, Run
from tests.admin.pages import Page, Visitor, app_index, everything_stored, list_url, url
from tests.admin.reviews import asked, decided, inbox_url, send
from tests.admin.test_bulk import NOTE, UNKNOWN, choose, confirm, upload
from tests.admin.test_bulk_approval import confirmation, items
from tests.admin.test_overview import switch
from tests.commands import flows
from tests.conftest import on_sqlite, only_on_postgresql
from tests.site.tasks import gather, main_job
from tests.support.outage import Outage
from tests.support.races import race
from tests.support.world import drain, pending, started

pytestmark = pytest.mark.usefixtures("database")

ALREADY = "You have done that already"


@pytest.fixture
def failed(provider):
    provider.before("draft", *[Refused()] * 3)
    return [started(main_job()) for _ in range(3)]


def twin_of(visitor):
    """The same browser, for a request that is made at the same time."""
    twin = Visitor(Client(enforce_csrf_checks=True), visitor.user)
    twin.client.cookies.update(visitor.client.cookies)
    return twin


@pytest.mark.parametrize("what", ["runs", "operations", "evidence", "approvals"])
@only_on_postgresql
def test_two_confirmations_at_once_both_get_the_true_report(root, task, request, what):
    table, outage = "decision", Outage(task)
    if what == "runs":
        request.getfixturevalue("failed")
        page, table, said = choose(root, list_url(Run), "resume"), "activity", "Resumed 3 runs"
    elif what == "approvals":
        page, said = confirmation(root, [asked() for _ in range(3)]), "Approved 3 of 3."
    elif what == "operations":
        outage.hit([0, 3, 6])
        page, said = choose(root, UNKNOWN, "abandon"), "Abandoned 3 operations"
    else:
        outage.hit([0, 3, 6])
        page, said = upload(root, outage.end()), "Resolved 3 operations"

    def click(visitor):
        if what == "approvals":
            return lambda: visitor.post(inbox_url("bulk"), item=items(page), follow=True).text
        return lambda: confirm(visitor, page, **NOTE).text

    answers = race(click(root), click(twin_of(root)), after=f"INSERT durable_agent_{table}")

    for answer in answers:
        assert (said in answer.result(), "stayed as" in answer.result()) == (True, False)
    assert Activity.objects.filter(action="resume").count() + Decision.objects.count() == 3


@on_sqlite
def test_a_report_counts_nothing_that_a_colleague_did_and_is_only_for_its_user(
    root, visitor, failed
):
    colleague, page = visitor("resume_run"), choose(root, list_url(Run), "resume")
    durable_agent.resume(failed[0], user=colleague.user)

    address = confirm(root, page).response.wsgi_request.get_full_path()

    before, report = everything_stored(), Page(root.client.get(address))
    assert ("Resumed 2 runs" in report.text, "1 stayed as it was" in report.text) == (True, True)
    assert "not kept any more" in Page(colleague.client.get(address, follow=True)).text
    elsewhere = f"{list_url(Approval)}?{address.partition('?')[2]}"
    assert "not kept any more" in Page(root.client.get(elsewhere, follow=True)).text
    assert everything_stored() == before


@on_sqlite
def test_children_that_end_with_their_parent_are_reported_as_cancelled(root):
    started(flows.spread.s(1))
    so_many = Run.objects.unfinished().count()
    report = confirm(root, choose(root, list_url(Run), "cancel"))
    assert (f"Cancelled {so_many} runs" in report.text, "stayed" in report.text) == (True, False)


@on_sqlite
def test_a_repeated_form_is_no_refusal_unless_its_values_differ(root, task, in_doubt):
    def think() -> None: ...

    broke = started(task(PaidTask, think).s(), budget=Budget(calls=0))
    happened = {"ref": "m-1", **NOTE}
    for row, action, typed, other in [
        (started(flows.listen.s()), "notify", {"data": '{"a": [1]}'}, {"data": "2"}),
        (started(flows.listen.s()), "cancel", {}, None),
        (started(gather.s("Hi")), "erase", {}, None),
        (started(gather.s("Hi")), "revise", {"step-0": "redo"}, {"keep_paid": "on"}),
        (broke, "budget", {"calls": "3"}, {"calls": "4"}),
        (in_doubt(), "happened", happened, {"ref": "m-2"}),
        (in_doubt(), "abandon", NOTE, {"note": "Something else."}),
    ]:
        page = root.open(url(row))
        first = root.press(page, row, action, **typed)
        assert (first.status, ALREADY in first.text) == (200, False), action
        drain()
        before, again = everything_stored(), root.press(page, row, action, **typed)
        assert (again.status, ALREADY in again.text) == (200, True), action
        if other:
            assert root.press(page, row, action, **typed | other).status == 409, action
        assert everything_stored() == before


@on_sqlite
def test_a_repeated_pause_is_no_refusal_while_it_stands(root, visitor):
    form = {**root.open(app_index()).forms[switch("pause")], "channel": "*"}

    def press():
        return Page(root.client.post(switch("pause"), form, follow=True)).text

    assert (ALREADY in press(), ALREADY in press()) == (False, True)
    durable_agent.unpause(user=visitor("pause_channel").user)
    assert "changed nothing, because user1 unpaused" in press()


@pytest.mark.parametrize("action", ["approve", "reject", "bulk"])
@on_sqlite
def test_a_repeated_decision_passes_though_the_review_no_longer_names_its_user(root, task, action):
    review = Review(lambda user, run: not Decision.objects.exists())
    approval = pending(started(task(SendTask, send, review=review).s("Hi")))
    page, item = root.open(url(approval)), f"{approval.pk}:{approval.digest}"

    for _ in range(2):
        if action == "bulk":
            assert "Approved 1 of 1." in root.post(inbox_url("bulk"), item=item, follow=True).text
        else:
            assert root.press(page, approval, action, **NOTE).status == 200
    assert len(decided()) == 1


@pytest.mark.parametrize("is_in_admin", [True, False])
@pytest.mark.parametrize("first", ["Hi", "Hello"])
@on_sqlite
def test_a_decision_with_other_edits_is_no_repeat(root, task, first, is_in_admin):
    review = Review(lambda user, run: not Decision.objects.exists(), editable=["text"])
    approval = pending(started(task(SendTask, send, review=review).s("Hi")))
    address = url(approval, "approve") if is_in_admin else f"/durable/approvals/{approval.pk}/"

    def approve(text):
        return root.post(address, digest=approval.digest, decision="approve", **{"edit:text": text})

    assert {approve(first).status, approve(first).status} <= {302, 303}
    other = approve("Good day")
    assert (other.status, "Good day" in other.text) == (403, True)


@on_sqlite
def test_a_child_that_is_resumed_with_its_parent_is_reported_as_resumed(root, task, provider):
    def fan_out():
        return parallel([main_job()])

    provider.before("draft", Refused())
    started(task(WorkflowTask, fan_out).s())
    assert "Resumed 2 runs" in confirm(root, choose(root, list_url(Run), "resume")).text


@on_sqlite
def test_a_report_that_a_cookie_cannot_hold_is_shown_whole(settings, admin_user):
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.signed_cookies"
    user = Visitor(Client(), admin_user)

    def report_on(so_many):
        """Runs that were pruned after the confirmation showed them."""
        request = user.open(list_url(Run)).response.wsgi_request
        shown = pack(request, "resume", [[str(uuid4())] for _ in range(so_many)])
        page = user.post(f"{list_url(Run)}resume-many/?confirm=resume", shown=shown, follow=True)
        assert page.html.count("It is no longer failed") == so_many
        assert page.response.context["back"] == list_url(Run)
        assert len(user.client.cookies["sessionid"].output()) < 4096
        return page.response.wsgi_request.method

    assert [report_on(so_many) for so_many in (50, 50, 50, 150)] == ["GET", "GET", "GET", "POST"]


@on_sqlite
def test_reloading_the_bulk_page_adds_no_approval_that_came_later(root):
    page = confirmation(root, [asked()], select_across=1)
    asked()
    again = Page(root.client.get(page.response.wsgi_request.get_full_path()))
    assert (len(items(again)), items(again)) == (1, items(page))
