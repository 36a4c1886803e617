"""The demo at a terminal: a whole conversation in Chromium, with its real worker and web server."""

import os
import pty
import re
import signal
import sqlite3
from contextlib import closing, contextmanager
from urllib.parse import urljoin

import pytest
from playwright.sync_api import expect

from tests.admin.browser import CHROMIUM, PATIENCE, PHONE, chromium, fits
from tests.example.test_demo import groups_led_by_children_of, wait_until_gone

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH"),
]

# The demo, with a model that stops after six words for as long as there is a file named `hold`.
DEMO = """
import os, pathlib, re, runpy, time
from project.demo.stand_ins import Model
def words(self, text):
    for number, word in enumerate(re.findall(r"\\S+\\s*", text)):
        while number == 6 and pathlib.Path(os.environ["DESK_STATE"], "hold").exists():
            time.sleep(0.02)
        yield word
Model.words = words
runpy.run_module("project.demo", run_name="__main__")
"""
MARKUP = "<img src=x onerror=alert(1)> Hello"
INTRODUCTION = re.compile(r"^I am a stand-in for a model, [^I]+ I will ask [^I]+ latest order\.$")
LOOKING = "Let me look up your orders."


class Terminal:
    def __init__(self, descriptor):
        self.descriptor, self.said = descriptor, ""

    def read_until(self, pattern):
        while not (found := re.search(pattern, self.said)):
            self.said += os.read(self.descriptor, 4096).decode(errors="replace")
        return found

    def press_enter(self):
        os.write(self.descriptor, b"\n")


@contextmanager
def demo_at_a_terminal(site):
    """Afterwards, Ctrl-C has stopped all of it."""
    ours, theirs = pty.openpty()
    site.environment["TERM"] = "dumb"
    with site.start("-c", DEMO, site.file("text\nOne\n"), stdin=theirs, stdout=theirs) as demo:
        os.close(theirs)
        try:
            yield (terminal := Terminal(ours))
            groups = groups_led_by_children_of(demo)
        finally:
            demo.send_signal(signal.SIGINT)
        terminal.read_until("now cancelled")
        assert demo.wait() == 0
    os.close(ours)
    wait_until_gone(groups)


@pytest.fixture
def browser():
    """One person's browser. No script in it raises, and none opens a dialog."""
    faults = []
    with chromium() as shared:
        context = shared.new_context(viewport={"width": PHONE, "height": 700})
        context.set_default_timeout(PATIENCE)
        context.on("weberror", faults.append)
        context.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        yield context
    assert faults == []


def log_in(context, url, username, password):
    (page := context.new_page()).goto(url)
    page.get_by_label("Username").fill(username)
    page.get_by_label("Password").fill(password)
    page.get_by_role("button", name="Log in").click()
    page.wait_for_url(url)
    return page


def add_customer(site, username):
    """With the password of the demo's own. A shell would take seconds to start."""
    same = "password, is_superuser, is_staff, is_active, date_joined, first_name, last_name"
    with closing(sqlite3.connect(site.state / "db.sqlite3", timeout=60)) as database, database:
        database.execute(
            f"INSERT INTO auth_user (username, email, {same}) "
            f"SELECT ?, '', {same} FROM auth_user WHERE username = 'ada'",
            [username],
        )


def write(page, text):
    page.get_by_label("Your message").fill(text)
    with page.expect_navigation():
        page.get_by_role("button", name="Send").click()


def shows(page, *lines, status):
    """The whole conversation is these lines, and no others."""
    expect(page.locator("#log p")).to_have_text(list(lines))
    expect(page.get_by_role("status")).to_have_text(re.compile(status))


def test_a_conversation_outlasts_a_reload_and_a_kill_and_refunds_once(site, browser):
    site.install_openai()
    hold = site.state / "hold"
    with demo_at_a_terminal(site) as terminal:
        terminal.read_until("Ctrl-C")
        assert "a stand-in model, and refunds go to a stand-in for Stripe" in terminal.said
        customer, manager = re.findall(r"as (\S+) with the password (\S+)", terminal.said)
        chat, *admin_pages = re.findall(r"http://\S+", terminal.said)
        page = log_in(browser, chat, *customer)

        # A reload in mid-answer.
        hold.touch()
        write(page, MARKUP)
        shows(page, MARKUP, "I am a stand-in for a", status="Answering")
        page.reload()
        shows(page, MARKUP, "I am a stand-in for a", status="Answering")
        hold.unlink()
        shows(page, *(log := [MARKUP, INTRODUCTION]), status="^$")

        # The customer confirms, and writes again while the manager has yet to decide.
        write(page, "Please refund 12.50")
        log += ["Please refund 12.50", LOOKING]
        refund = "Refund 12.50 EUR of the charge ch_teapot."
        shows(page, *log, refund, status="Please confirm")
        assert fits(page)
        page.get_by_role("button", name="Confirm").click()
        log += [f"You confirmed: {refund}"]
        shows(page, *log, status="Waiting for a manager")
        write(page, "Any news?")
        log += ["Any news?"]
        shows(page, *log, status="Waiting for a manager")

        # Another customer gets neither this conversation, nor its feed, nor its confirmation.
        add_customer(site, "mallory")
        stranger = log_in(browser.browser.new_context(), chat, "mallory", customer[1])
        shows(stranger, status="Hello mallory")
        feed = re.search(r"/durable/runs/[\w-]+/events", page.content())[0]
        for path in (feed, "/durable/approvals/2/"):
            assert page.request.head(urljoin(chat, path)).ok
            assert stranger.goto(urljoin(chat, path)).status == 404

        # The manager follows the link in their mail, in the same browser.
        link = terminal.read_until(r"(http://\S+/durable/approvals/\d+/)\s")[1]
        assert "for demo@example.com" in terminal.said
        assert page.request.get(link.replace("127.0.0.1", "localhost")).status == 404
        review = log_in(browser, link, *manager)
        for url in admin_pages:
            assert review.request.get(url, max_redirects=0).status == 200
        assert "Refunded by" not in terminal.said
        hold.touch()
        review.get_by_role("button", name="Approve").click()
        log += ["Refunded 12.50 EUR."]

        # The worker and the web server are killed in mid-answer, and the page is left alone.
        shows(page, *log, "Your refund is on its way.", status="Answering")
        terminal.press_enter()
        terminal.read_until("Killed the worker and the web server")
        hold.unlink()
        log += ["Your refund is on its way. Is there anything else that I can do for you?"]
        log += [INTRODUCTION]
        shows(page, *log, status="^$")

        # The conversation goes on, and the customer declines.
        write(page, "And refund 5")
        page.get_by_role("button", name="Decline").click()
        log += ["And refund 5", LOOKING, "The refund was not confirmed."]
        shows(page, *log, "I am sorry. The refund was not confirmed.", status="^$")

    assert re.findall(r"stand-in for Stripe: (.*EUR)", terminal.said) == ["12.50 EUR"]
