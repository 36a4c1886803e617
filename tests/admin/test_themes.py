"""The console on a phone, and under an admin theme."""

import subprocess
import sys

import pytest
from playwright.sync_api import expect

from durable_agent.models import Approval, Run
from tests.admin.browser import CHROMIUM, PHONE, fits
from tests.admin.pages import MODELS, list_url
from tests.admin.reviews import asked
from tests.support.world import approved


def test_on_a_phone_the_filters_are_folded_above_each_list(browse, admin_user):
    approved(asked().run, admin_user)
    asked(labels={"team": "cards"})
    page = browse(admin_user, width=PHONE)
    fold, filters = page.locator(".da-filters > summary"), page.locator("#changelist-filter")

    for model in MODELS:
        page.goto(list_url(model))
        expect(filters).to_be_hidden()
        expect(fold).to_be_in_viewport()
        expect(fold).to_have_text("Filters State: pending" if model is Approval else "Filters")
        assert fold.bounding_box()["y"] < page.locator("#result_list").bounding_box()["y"]
        assert fits(page)

    page.goto(list_url(Run))
    fold.click()
    filters.get_by_role("link", name="waiting", exact=True).click()
    expect(fold).to_have_text("Filters State: waiting")
    fold.click()
    page.get_by_role("combobox", name="Filter by label").fill("team=cards")
    page.keyboard.press("Enter")
    expect(fold).to_have_text("Filters State: waiting Label: team=cards")
    expect(page.locator("#result_list tbody tr")).to_have_count(1)

    page.set_viewport_size({"width": 1280, "height": 800})
    expect(fold).to_be_hidden()
    expect(filters.get_by_role("link", name="waiting", exact=True)).to_be_visible()
    assert filters.bounding_box()["x"] > page.locator("#result_list").bounding_box()["x"]


@pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")
@pytest.mark.slow
def test_the_console_works_under_django_unfold():
    tour = [
        "--ds=tests.admin.themed.settings",
        "--no-migrations",
        "-q",
        "tests/admin/themed/tour.py",
    ]
    done = subprocess.run([sys.executable, "-m", "pytest", *tour], capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout + done.stderr
