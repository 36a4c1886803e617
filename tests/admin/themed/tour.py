"""Opens every page under the theme, and then does an operator's work in a browser."""

import pytest
from playwright.sync_api import expect

import durable_agent
from durable_agent.models import Approval, Run
from tests.admin import walking
from tests.admin.browser import PHONE, fits
from tests.admin.pages import app_index, list_url, url
from tests.admin.reviews import asked
from tests.support.world import drain

BANNER = "The channel mail is paused."
LUMINANCE = """element => {
    const pen = document.createElement("canvas").getContext("2d");
    pen.fillStyle = getComputedStyle(element).color;
    pen.fillRect(0, 0, 1, 1);
    return pen.getImageData(0, 0, 1, 1).data[1];
}"""


@pytest.fixture
def rows(site, transactional_db, task, reviewer, admin_user, monkeypatch):
    """Made before the browser starts, since a workflow needs the thread's event loop."""
    monkeypatch.setattr("durable_agent.admin.base.ReadOnlyAdmin.list_per_page", 2)
    walking.fill(task, "acme", reviewer)
    durable_agent.pause("mail", user=admin_user)


def test_the_console_under_the_theme(rows, browse, admin_user, admin_client, provider):
    for request in walking.Walk("acme", admin_user, admin_user).requests():
        if request.method == "get" and not request.fields and request.view != "index":
            answer = request.by(admin_client)
            if answer.status_code == 200 and answer["Content-Type"].startswith("text/html"):
                assert BANNER in answer.text, request.view
    assert admin_client.get(list_url(Run), {"since": "never"}).status_code == 400
    first, *others = [asked("Hello. " * 20, labels={"team": "cards"}) for _ in range(4)]

    page = browse(admin_user, url(first), dark=True)
    assert page.locator("link[href*=unfold]").count()
    expect(page.get_by_role("heading", name=f"Approval {first.pk}")).to_be_visible()
    expect(page.locator(".da-banner")).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    assert page.locator(".da-content .da-text").first.evaluate(LUMINANCE) > 150
    page.keyboard.press("e")
    page.get_by_label("body").fill("Edited.")
    expect(page.get_by_role("button", name="Approve with changes")).to_be_enabled()
    for key in ("Escape", "a", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_text("with your changes")).to_be_visible()

    page.set_viewport_size({"width": PHONE, "height": 800})
    page.goto(list_url(Approval))
    expect(page.get_by_text("State: pending")).to_be_visible()
    page.locator(".da-filters > a").click()
    page.get_by_role("combobox", name="Filter by label").fill("team=cards")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Label: team=cards")).to_be_visible()
    expect(page.locator("h1").first).not_to_contain_text("results")  # The count is only a cap.
    cells = page.locator("#result_list tbody :is(th, td)")
    assert cells.evaluate_all("all => all.every(one => one.scrollHeight <= one.clientHeight)")
    assert fits(page)
    page.get_by_role("link", name="Next", exact=True).click()
    expect(page.locator("input.action-select")).to_have_count(1)

    page.set_viewport_size({"width": 1280, "height": 800})
    expect(page.get_by_text("Label: team=cards")).to_be_visible()

    page.goto(list_url(Run))
    page.locator("#searchbar").fill("team=cards")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    page.locator("#action-toggle").check()
    page.get_by_role("button", name="Select all").click()
    page.locator("select[name=action]").select_option("cancel")
    page.get_by_role("button", name="Go", exact=True).click()
    expect(page.get_by_role("heading", name="Cancel 4 runs")).to_be_visible()

    page.goto(list_url(Run) + f"?q={others[0].run_id}")
    page.locator("input.action-select").check()
    page.locator("select[name=action]").select_option("cancel")
    page.get_by_role("button", name="Go", exact=True).click()
    page.get_by_role("button", name="Cancel 1 run").click()
    expect(page.get_by_text("Cancelled 1 run").first).to_be_visible()

    page.goto(app_index())
    page.get_by_role("button", name="Unpause mail").click()
    expect(page.locator(".da-banner")).to_have_count(0)
    drain()
    assert [reply.body for reply in provider.received["deliver"]][1:] == ["Edited."]
