"""An operator follows the pages' advice, on a phone, and finds it all in the log afterwards."""

import pytest
from django.core.mail.backends.locmem import EmailBackend
from django.utils import timezone
from playwright.sync_api import expect

import durable_agent
from durable_agent.models import Activity, Approval
from durable_agent.senders import send_email
from tests.admin.browser import PHONE, fits
from tests.admin.pages import list_url, url
from tests.support.world import advance, approved, drain, fresh, started

MAIL = {"to": "ada@example.com", "subject": "Hi", "body": "Hi."}


@pytest.mark.slow
def test_a_lost_mail_is_given_up_sent_again_and_found(
    browse, staff, reviewer, monkeypatch, settings
):
    settings.DEFAULT_FROM_EMAIL = "help@example.com"
    handed_over = []

    def lose_the_answer(backend, messages):
        handed_over.extend(messages)
        raise TimeoutError("No answer.")

    monkeypatch.setattr(EmailBackend, "send_messages", lose_the_answer)
    run = approved(started(send_email.s(MAIL), title="Ada's card"), reviewer)
    durable_agent.resolve(run.operations.get(), attempt=1, user=reviewer, note="No.", abandon=True)
    advance(1)
    acting = ("resume_run", "revise_run", "resolve_operation")
    looking = ("view_payload", "view_step", "view_activity", "view_approval")
    page = browse(staff("bo", *acting, *looking), url(run), width=PHONE)

    expect(page.locator(".da-status")).to_contain_text("revise the run and resend that step")
    expect(page.get_by_role("button", name="Resume")).to_have_count(0)
    page.get_by_role("link", name="Revise…").click()
    page.get_by_label("send_email").select_option("resend")
    page.get_by_label("Note").fill("It never arrived.")
    page.get_by_role("button", name="Revise the run").click()
    expect(page.locator(".da-status")).to_contain_text("queued")
    drain()

    page.goto(list_url(Approval))
    expect(page.get_by_role("link", name="send_email").first).to_be_visible()
    expect(page.get_by_role("button", name="Start reviewing")).to_have_count(0)
    page.goto(url(approved(run, reviewer)))
    page.get_by_role("link", name="Resolve the operation").click()
    message_id = handed_over[1].extra_headers["Message-ID"]
    expect(page.locator("#look-for")).to_contain_text(message_id)
    expect(page.locator("#look-for")).to_contain_text("ada@example.com")
    page.locator("summary", has_text="It happened.").click()
    assert fits(page)
    page.locator("#happened-note").fill("In the log.")
    page.get_by_role("button", name="Record that it happened").click()
    expect(page.locator(".da-status")).to_contain_text("Verdict: healthy")
    drain()
    assert (fresh(run).result.message_id, len(handed_over)) == (message_id, 2)

    page.goto(url(run))
    page.get_by_text("It failed before it succeeded").click()
    expect(page.locator("#timeline").get_by_text("No answer.").first).to_be_visible()
    page.goto(url(run.steps.last()))
    expect(page.locator(".da-card", has_text="Earlier error")).to_contain_text("No answer.")

    page.goto(list_url(Activity))
    page.get_by_label("Action").select_option("revise")
    page.get_by_label("From").fill(str(timezone.localdate(Activity.objects.get().created_at)))
    page.get_by_role("button", name="Search").click()
    expect(page.locator(".da-table tbody tr")).to_have_count(1)
    assert fits(page)
    page.get_by_role("link", name="Ada's card").click()
    expect(page).to_have_url(page.url.partition("/admin/")[0] + url(run))
