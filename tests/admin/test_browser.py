"""A reviewer's work, in a real browser."""

import pytest
from playwright.sync_api import expect

from durable_agent import Review, SendTask
from durable_agent.models import Approval
from durable_agent.senders import send_email
from tests.admin.browser import PHONE, fits
from tests.admin.pages import list_url, url
from tests.admin.reviews import asked, decided, send
from tests.site.tasks import Reply, main_job
from tests.support.world import drain, fresh, pending, started


@pytest.fixture
def ada(staff):
    return staff("ada", "decide_approval")


@pytest.fixture
def bob(staff):
    return staff("bob", "decide_approval")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def says(page, words):
    expect(page.locator(".messagelist")).to_contain_text(words)


def test_a_reviewer_logs_in_and_approves_a_reply_which_is_sent_once(browse, ada, provider):
    run = started(main_job("Where is <b>my</b> card?"))
    page = browse(None, width=PHONE)
    page.get_by_label("Username").fill("ada")
    page.get_by_label("Password").fill("password")
    press(page, "Log in")
    page.get_by_role("link", name="Approvals").click()
    press(page, "Start reviewing")

    expect(page.locator(".da-content")).to_contain_text("Re: Where is <b>my</b> card?")
    assert fits(page)
    press(page, "Approve")
    says(page, "Approved approval")
    drain()

    sent = Reply(to="ada@example.com", body="Re: Where is <b>my</b> card?")
    assert (fresh(run).state, provider.received["deliver"]) == ("completed", [sent])


def test_what_passes_through_the_form_untouched_is_no_edit(browse, ada):
    bodies = ["\n Leading\r\nmixed\n</textarea>&amp; ", "lone\rreturn\0\ud800", "\u2028\x85\t"]
    first, *_ = [asked(body) for body in bodies]
    page = browse(ada, url(first))

    for number in range(len(bodies)):
        press(page, "Approve")
        says(page, f"Approved approval {first.pk + number}.")

    assert decided() == ["ada approve"] * len(bodies)


def test_an_edit_is_corrected_and_then_sent(browse, ada, task, provider):
    def pay(cents: int, message: str) -> int:
        return provider.call("pay", (cents, message))

    paying = task(SendTask, pay, review=Review(editable=["cents", "message"]))
    page = browse(ada, url(pending(started(paying.s(500, "Sorry")))))
    page.keyboard.press("e")
    page.get_by_label("message").fill("So sorry.\nAda")
    page.get_by_label("cents").fill("lots")
    press(page, "Approve with changes")

    expect(page.get_by_label("cents")).to_have_accessible_description("Enter a whole number.")
    page.get_by_label("cents").fill("450")
    expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    page.get_by_label("cents").press("Enter")
    page.get_by_label("cents").fill("400")
    press(page, "Approve with changes")
    says(page, "with your changes")
    drain()

    assert provider.received["pay"] == [(400, "So sorry.\nAda")]


def test_the_keyboard_rejects_and_approves_but_never_by_accident(browse, ada):
    first, second = asked(), asked()
    page = browse(ada)
    page.clock.install(time=0)
    page.clock.pause_at(3600)  # The page's time passes only when the test says so.
    page.goto(url(first))
    approve = page.get_by_role("button", name="Approve")

    def let_it_settle(approval):
        page.wait_for_url(f"**{url(approval)}")
        expect(approve).to_be_disabled()
        page.clock.run_for(1000)
        expect(approve).to_be_enabled()

    let_it_settle(first)
    for stray in ("a ", "a.", "Maya"):
        page.keyboard.type(stray)
        page.keyboard.press("Enter")
        page.clock.run_for(1000)
    page.keyboard.press("r")
    page.keyboard.type("A rash answer.")
    for key in ("Escape", "r", "Enter"):
        page.keyboard.press(key)
    says(page, "Rejected approval")
    let_it_settle(second)
    for key in ("a", "Enter"):
        page.keyboard.press(key)
    says(page, "Approved approval")

    assert (first.decisions.get().note, fresh(second).state) == ("A rash answer.", "approved")
    assert decided() == ["ada reject", "ada approve"]


def test_a_stale_page_says_what_changed_and_approves_nothing(browse, ada, bob, provider):
    approval = asked("Refund 10 pounds")
    stale, other = browse(ada, url(approval)), browse(bob, url(approval))
    other.get_by_text("Edit before approving").click()
    other.get_by_label("body").fill("Refund 20 pounds")
    press(other, "Approve with changes")
    says(other, "Approved")

    press(stale, "Approve")

    says(stale, "bob edited the content. Nothing changed.")
    expect(stale.locator("ins")).to_have_text("20")
    expect(stale.get_by_role("button", name="Approve")).to_have_count(0)
    drain()
    assert [reply.body for reply in provider.received["deliver"]] == ["Refund 20 pounds"]
    assert decided() == ["bob edit", "bob approve"]


def test_a_quorum_of_two_sends_after_the_second(browse, ada, bob, task, provider):
    started(task(SendTask, send, review=Review(quorum=2)).s("Hi"))

    for user, words, sent in [(ada, "It waits for 1 more", 0), (bob, "Approved approval", 1)]:
        page = browse(user, list_url(Approval))
        press(page, "Start reviewing")
        press(page, "Approve")
        says(page, words)
        drain()
        assert provider.count("send") == sent


def test_many_are_read_and_approved_but_for_one_that_is_unticked(browse, ada):
    approvals = [asked() for _ in range(3)]
    page = browse(ada, list_url(Approval))
    page.locator("#action-toggle").check()
    page.locator("select[name=action]").select_option("approve_selected")
    page.locator("button[name=index]").click()
    page.get_by_label(str(approvals[1])).uncheck()
    press(page, "Approve those ticked")

    says(page, "Approved 2 of 2.")
    assert [fresh(one).state for one in approvals] == ["approved", "pending", "approved"]


def test_an_html_body_runs_and_loads_nothing(browse, ada):
    html = (
        '<script>window.ran = 1</script><img src="/loaded" onerror="window.ran = 1">'
        '<link rel="stylesheet" href="/loaded"><style>@import "/loaded"</style>'
        '</div></section><iframe src="/loaded"></iframe><p hidden>Small print</p>'
    )
    email = {"to": "a@example.com", "subject": "Hi", "body": "Hi", "html": html}

    page = browse(ada, url(pending(started(send_email.s(email)))))

    expect(page.locator(".da-outline").get_by_text("Small print")).to_be_visible()
    loaded = page.evaluate("performance.getEntriesByType('resource').map(one => one.name)")
    assert (page.evaluate("window.ran"), [one for one in loaded if "loaded" in one]) == (None, [])
