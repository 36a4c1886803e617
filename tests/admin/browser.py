"""Chromium, on the live server and nowhere else."""

import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

from django.conf import settings
from django.db import connections
from django.test import Client
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium")
PHONE = 375
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def open_browser(site):
    """Afterwards, no script has raised, and no page has asked for a missing or an outside file."""
    faults = []

    def check(answer):
        if answer.status == 404 and answer.url.startswith(site + settings.STATIC_URL):
            faults.append(answer.url)

    def note_if_outside(request):
        if request.url.startswith("http") and not request.url.startswith(f"{site}/"):
            faults.append(request.url)

    def visit(user, address="/admin/", *, width=1280, dark=False):
        context = browser.new_context(
            base_url=site,
            viewport={"width": width, "height": 800},
            color_scheme="dark" if dark else "light",
        )
        context.on("request", note_if_outside)
        if user:
            (client := Client()).force_login(user)
            name = settings.SESSION_COOKIE_NAME
            context.add_cookies([{"name": name, "value": client.cookies[name].value, "url": site}])
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("response", check)
        page.goto(address)
        return page

    with sync_playwright() as playwright:
        # Refusing other hosts with Playwright's `route` would turn the browser's cache off.
        rules = f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {urlsplit(site).hostname}"
        args = [*OFFLINE, "--no-proxy-server", rules]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=args)
        yield visit
        browser.close()
        connections.close_all()  # Those that were opened under Playwright's event loop.
    assert faults == []


def fits(page):
    """Whether the page needs no scrolling sideways."""
    return page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")
