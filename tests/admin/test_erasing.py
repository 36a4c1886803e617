"""The page that erases a customer, and what erasing one run says of their others."""

import pytest
from django.contrib.sessions.models import Session
from django.db import connection
from django.test.utils import CaptureQueriesContext

import durable_agent
from durable_agent.models import Activity, Run
from tests.admin.pages import Page, everything_stored, list_url, url
from tests.conftest import on_sqlite
from tests.retention import conftest as retention
from tests.retention.conftest import ADA, BOB, SECRET, traces, unerased
from tests.support import tenants
from tests.support.world import drain, started

pytestmark = [on_sqlite, pytest.mark.usefixtures("database")]

echo, heard, receive = retention.echo, retention.heard, retention.receive

HERE = "/admin/durable_agent/run/erase-customer/"


@pytest.fixture
def officer(visitor):
    return visitor("erase_run", "view_payload")


def send(visitor, page, **typed):
    """The page's last form."""
    *_, address = page.forms
    return Page(visitor.client.post(address, {**page.forms[address], **typed}, follow=True))


def listed(visitor, *about):
    return send(visitor, visitor.open(HERE), about="\r\n".join(about))


def test_in_a_browser_from_one_run_to_the_whole_customer(browse, staff, echo, heard):
    first, _ = (started(echo.s(SECRET), about=[ADA, f"T-{n}"]) for n in (1, 2))
    started(echo.s(SECRET), about="T-2")
    bob = started(echo.s("bob's"), about=BOB)
    durable_agent.start(echo.s(SECRET), about=ADA, title="Still open")
    page = browse(staff("officer", "erase_run", "view_payload"), url(first))
    addresses = []
    page.on("request", lambda request: addresses.append(request.url))

    page.get_by_text("Erase its payloads").click()
    assert "2 other runs are about the same customer" in page.inner_text("#erase")
    page.get_by_role("button", name="Yes, erase them").click()
    page.locator(".messagelist").get_by_role("link", name="Erase the customer").click()
    page.get_by_label(ADA).check()
    page.get_by_role("button", name="See what would be erased").click()
    page.get_by_label("T-2").check()
    page.get_by_role("button", name="Add them to the list").click()
    page.get_by_role("link", name="Still open").click()
    page.go_back()
    assert "It has not ended" in page.inner_text("#staying")

    page.get_by_role("button", name="Erase 2 runs").dblclick()
    page.wait_for_selector("#report")
    page.reload()
    assert "Erased 2 runs, but the customer is not erased yet." in page.inner_text("#report")

    drain(), page.reload()
    page.get_by_role("button", name="Erase 1 run").click()
    page.get_by_text("Erased 1 run. The site has cleared its own rows").wait_for()
    assert (unerased(), traces(), heard[-1]) == ({bob}, set(), ([], ("T-2", ADA)))
    assert not any(SECRET in one for one in addresses)
    assert not any(SECRET in str(one.get_decoded()) for one in Session.objects.all())


def test_the_list_changes_nothing_and_a_second_click_reports_the_same(officer, echo, heard):
    started(echo.s(1), about=[ADA, "<b>bob</b>"]), started(echo.s(2), about=ADA)
    assert HERE in officer.open(list_url(Run)).links
    before = everything_stored()
    page = listed(officer, ADA.upper())
    assert (everything_stored(), heard) == (before, [])
    assert ("Also about <b>bob</b>" in page.text, "b" in page.tags) == (True, False)
    assert "also about other people" in page.text
    for _ in range(2):
        assert "Erased 2 runs. The site has cleared" in send(officer, page).text


def test_only_the_runs_that_were_shown_go(officer, echo, heard, settings):
    settings.DURABLE_AGENT = {**settings.DURABLE_AGENT, "BULK_LIMIT": 2}
    started(echo.s(1), about=ADA)
    page = listed(officer, ADA)
    later = {started(echo.s(n), about=ADA) for n in range(3)}
    page = send(officer, page)
    assert ("Erased 1 run, but" in page.text, unerased()) == (True, later)
    assert "up to the limit" in page.text
    page = send(officer, page)
    assert "Erased 2 runs, but" in page.text
    assert not any(about for _, about in heard)
    assert "Erased 1 run. The site has cleared" in send(officer, page).text


def test_a_failed_receiver_is_reported_and_can_be_tried_again(officer, echo, receive):
    started(echo.s(1), about=ADA)
    errors = [KeyError(ADA)]

    @receive
    def forget(about, **_):
        if about and errors:
            raise errors.pop()

    page = send(officer, listed(officer, ADA))
    assert "Erased 1 run, but the customer is not erased yet" in page.text
    assert ("raised KeyError" in page.text, "da-good" in page.html) == (True, False)
    assert "The site has cleared" in send(officer, page).text


def test_it_needs_both_permissions(visitor, echo):
    run, _ = (started(echo.s(n), about=ADA) for n in (1, 2))
    for one in (visitor("view_run", "view_payload"), eraser := visitor("erase_run")):
        assert (one.open(HERE).status, one.post(HERE, about=ADA).status) == (403, 403)
        assert HERE not in one.open(list_url(Run)).html + one.open(url(run)).html
    page = eraser.do(run, "erase")
    assert "1 other run is about the same customer" in page.text
    assert ("needs durable_agent.view_payload" in page.text, SECRET in page.html) == (True, False)


def test_another_tenants_runs_do_not_exist(visitor, staff, echo, settings):
    settings.DURABLE_AGENT = {**settings.DURABLE_AGENT, "VISIBLE": tenants.visible}
    officer = visitor()
    officer.client.force_login(staff("acme-dpo", "erase_run", "view_payload"))
    ours, theirs = (started(echo.s(1), about=ADA, labels={"tenant": n}) for n in ("acme", "zeta"))
    assert "other run is" not in officer.open(url(ours)).text
    assert ADA not in officer.open(HERE, run=theirs.pk).html
    assert "Erased 1 run." in send(officer, listed(officer, ADA)).text
    assert unerased() == {theirs}


def test_bad_input_ends_on_the_form(officer, root, echo):
    run = started(echo.s(1), about=ADA)
    for typed, said in [
        (" ", "No customer is named"),
        ("a\0", "NUL"),
        ("a" * 999 + "\nbc", "over"),
    ]:
        page = listed(officer, typed)
        assert (page.status, said in page.text) == (400, True)
    anothers = listed(root, ADA).response.context["shown"]
    for page in (officer.post(HERE, shown=anothers), officer.open(HERE, of="é")):
        assert "Name the customer again" in page.text
    assert (officer.open(HERE, run="x").status, unerased()) == (200, {run})


def test_the_list_makes_no_query_for_each_run(officer, echo):
    def queries(more):
        for n in range(more):
            started(echo.s(1), about=[ADA, f"{more}-{n}"])
        for _ in range(more):
            durable_agent.start(echo.s(1).set(countdown=99), about=ADA)
        address = listed(officer, ADA).response.redirect_chain[0][0]
        with CaptureQueriesContext(connection) as made:
            officer.client.get(address)
        return len(made)

    assert queries(1) == queries(4)


def test_a_failed_receiver_keeps_one_run_whole_and_says_so(officer, echo, receive):
    run = started(echo.s(1))
    receive(lambda **_: 1 / 0)
    assert "The site deletes its own rows of this run" in officer.open(url(run)).text
    page = officer.do(run, "erase")
    assert (page.status, "was not erased" in page.text, unerased()) == (503, True, {run})


def test_with_no_receiver_and_no_run_it_offers_nothing(officer):
    page = listed(officer, ADA)
    assert ("no receiver is connected" in page.text, "da-danger" in page.html) == (True, False)


def test_a_slow_erasure_stops_in_time_to_report(officer, echo, monkeypatch):
    monkeypatch.setattr("durable_agent.admin.erasing.MAX_SECONDS", 0)
    started(echo.s(1), about=ADA), started(echo.s(2), about=ADA)
    page = send(officer, listed(officer, ADA))
    assert ("Erased 1 run, but" in page.text, "1 run will be erased" in page.text) == (True, True)


def test_activity_says_that_a_customer_was_erased_but_not_which(root):
    durable_agent.erase_about(ADA, user=root.user)
    page = root.open(list_url(Activity))
    assert ("a customer" in page.text, SECRET in page.html) == (True, False)
