"""What is typed outlasts the session, the network and the page, in a real browser."""

import pytest
from django.contrib.sessions.models import Session
from playwright.sync_api import expect

import durable_agent
from durable_agent import Budget, Refused
from durable_agent.models import Approval, Event, Run
from tests.admin.browser import PHONE, fits
from tests.admin.pages import list_url, url
from tests.admin.reviews import asked, decided
from tests.admin.test_browser import press, says
from tests.commands import flows
from tests.site.tasks import main_job
from tests.support.world import fresh, started

STORED = "sessionStorage.getItem('durable_agent_drafts')"


@pytest.fixture
def ada(staff):
    return staff("ada", "decide_approval", "notify_run", "resume_run")


@pytest.fixture
def run(transactional_db):
    """Ask for it before `browse`, as a workflow would take Playwright's event loop for its own."""
    return started(flows.listen.s())


def sign_in(page, name):
    page.get_by_label("Username").fill(name)
    page.get_by_label("Password").fill("password")
    press(page, "Log in")


def answer(page, *, agree, to):
    """Do `to`, and give the words of the question that it raises."""
    questions = []

    def reply(dialog):
        questions.append(dialog.message)
        dialog.accept() if agree else dialog.dismiss()

    with page.expect_event("dialog"):
        page.once("dialog", reply)
        to()
    return questions[0]


def choose_all(page, action):
    page.locator("#action-toggle").check()
    page.locator("select[name=action]").select_option(action)
    page.locator("button[name=index]").click()


def test_a_rewritten_reply_outlasts_every_mishap_and_is_approved_only_by_a_new_click(browse, ada):
    approval, _ = asked("Hello"), asked("The next")
    page = browse(ada, url(approval), width=PHONE)
    body, note = page.get_by_label("body"), page.get_by_label("Note")
    page.get_by_text("Edit before approving").click()
    body.fill("Good day,\n<b>Ada</b>")
    note.fill("Checked.")

    def is_all_back():
        expect(page.locator(".da-draft")).to_contain_text("are back")
        expect(body).to_be_visible()
        assert (body.input_value(), note.input_value()) == ("Good day,\n<b>Ada</b>", "Checked.")
        assert decided() == []

    Session.objects.all().delete()
    press(page, "Approve with changes")
    sign_in(page, "ada")
    says(page, "Nothing was done, because you were signed out")
    is_all_back()
    assert fits(page)

    page.context.clear_cookies(name="csrftoken")  # Signing in from another tab changes it.
    with page.expect_event("load"):
        press(page, "Approve with changes")
    says(page, "or signed in again")
    is_all_back()

    page.route("**/approve/", lambda route: route.abort(), times=1)
    with page.expect_event("load"):
        press(page, "Approve with changes")
    assert page.url.startswith("chrome-error:")
    page.goto(url(approval, "approve"))
    says(page, "Nothing was done by opening that address")
    is_all_back()

    def reject_by_keyboard():
        page.keyboard.press("r")
        page.keyboard.press("Enter")

    assert "drops your changes" in answer(page, agree=False, to=reject_by_keyboard)
    assert "Skipping saves nothing" in answer(page, agree=True, to=lambda: press(page, "Skip"))
    expect(page.locator(".da-content")).to_contain_text("The next")
    expect(note).to_have_value("")
    page.go_back()
    is_all_back()

    press(page, "Approve with changes")
    says(page, "with your changes")
    page.wait_for_function(f"{STORED} === null")
    assert decided() == ["ada edit", "ada approve"]


def test_a_draft_is_for_one_user_one_state_of_the_page_and_half_a_day(run, browse, ada, staff):
    staff("bob", "notify_run")
    page = browse(ada, url(run))
    data = page.locator("#data")

    def type_and_lose_the_session():
        page.get_by_text("Send the event…").click()
        data.fill('"Yes"')
        Session.objects.all().delete()
        press(page, "Send it")

    type_and_lose_the_session()
    sign_in(page, "bob")
    page.wait_for_function(f"{STORED} === null")
    assert (page.url.endswith(url(run)), data.input_value()) == (True, "")

    type_and_lose_the_session()
    sign_in(page, "bob")
    expect(data).to_be_visible()
    assert (data.input_value(), Event.objects.count()) == ('"Yes"', 0)

    data.fill("Yes")
    with page.expect_event("load"):
        press(page, "Send it")
    says(page, "not JSON")
    assert answer(page, agree=True, to=page.reload) == ""  # The browser has words of its own.
    says(page, "Nothing was done")
    expect(data).to_have_value("Yes")

    durable_agent.set_budget(run, Budget(calls=5))
    answer(page, agree=True, to=page.reload)
    expect(page.locator(".da-draft")).to_contain_text("not put back")
    expect(page.locator(".da-draft .da-text")).to_have_text("Yes")
    expect(data).to_have_value("")

    page.clock.set_fixed_time(page.evaluate("Date.now() / 1000") + 12 * 3600)
    page.reload()
    assert page.evaluate(STORED) is None


@pytest.mark.slow
def test_bulk_pages_keep_their_choices_and_reports_through_back_and_reload(browse, ada, provider):
    approvals = [asked() for _ in range(3)]
    provider.before("draft", Refused(), Refused())
    started(main_job()), started(main_job())
    page = browse(ada, list_url(Approval))
    choose_all(page, "approve_selected")
    doubtful, note = page.get_by_label(str(approvals[1])), page.get_by_label("Note")
    doubtful.uncheck()
    note.fill("Read them.")
    page.get_by_role("link", name="Open it").nth(1).click()
    page.wait_for_url(f"**{url(approvals[1])}")

    for come_back in (page.go_back, lambda: answer(page, agree=True, to=page.reload)):
        come_back()
        expect(doubtful).not_to_be_checked()
        expect(note).to_have_value("Read them.")
    press(page, "Approve those ticked")
    says(page, "Approved 2 of 2.")
    page.go_back()
    expect(doubtful).not_to_be_checked()
    assert [fresh(one).state for one in approvals] == ["approved", "pending", "approved"]

    page.goto(f"{list_url(Run)}?state__exact=failed&utm_source=mail")
    choose_all(page, "resume")
    page.get_by_role("button", name="Resume 2 runs").dblclick()
    page.wait_for_url("**report=*")
    page.reload()
    expect(page.locator("#content")).to_contain_text("Resumed 2 runs")
    expect(page.locator("#content")).to_contain_text("None was refused.")
    page.go_back()
    expect(page.locator("#content")).to_contain_text("None of the chosen runs is failed")
