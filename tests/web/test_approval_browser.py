"""The approval page in Chromium, on a phone and with the session ending in between."""

from django.contrib.sessions.models import Session
from playwright.sync_api import expect

from tests.admin.browser import PHONE, fits
from tests.admin.conftest import browse, site  # noqa: F401  Fixtures.
from tests.admin.reviews import asked, decided
from tests.admin.test_drafts_browser import STORED, answer
from tests.support.world import drain


def test_what_was_typed_outlasts_the_session(browse, reviewer, provider):  # noqa: F811
    approval = asked("Hello\u202e " + "x" * 300)
    page = browse(reviewer, f"/durable/approvals/{approval.pk}/", width=PHONE, dark=True)
    assert fits(page)
    assert page.locator(".da-hidden").inner_text() == "U+202E"
    assert page.evaluate("getComputedStyle(document.body).color") == "rgb(255, 255, 255)"

    page.get_by_text("Edit before approving").click()
    page.get_by_label("body").fill("Good day,\nAda")
    page.get_by_label("Note").fill("Checked.")
    reject = page.get_by_role("button", name="Reject").click
    assert "drops your changes" in answer(page, agree=False, to=reject)
    answer(page, agree=True, to=page.reload)
    expect(page.get_by_label("body")).to_be_visible()
    Session.objects.all().delete()
    page.get_by_role("button", name="Approve").click()

    with page.context.expect_page() as opened:
        page.get_by_role("link", name="Sign in").click()
    opened.value.get_by_label("Username").fill("reviewer")
    opened.value.get_by_label("Password").fill("password")
    opened.value.get_by_role("button", name="Log in").click()
    opened.value.wait_for_url(page.url)
    page.get_by_role("button", name="Continue").click()
    assert (page.get_by_label("Note").input_value(), decided()) == ("Checked.", [])

    page.get_by_role("button", name="Approve").click()
    page.get_by_text("Approved.").wait_for()
    page.wait_for_function(f"{STORED} === null")
    drain()
    assert "Good day,\nAda" in page.locator(".da-content").inner_text()
    assert (decided(), provider.count("deliver")) == (["reviewer edit", "reviewer approve"], 1)
