"""Chromium, on the live server and nowhere else."""

import asyncio
import atexit
import os
import shutil
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch

from django.conf import settings
from django.db import connections
from django.test import Client
from playwright.sync_api import expect, sync_playwright

# The shell draws no window around its pages, which halves what a test costs.
CHROMIUM = shutil.which("chromium-headless-shell") or shutil.which("chromium")
PHONE = 375
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    # Refusing other hosts with Playwright's `route` would turn the browser's cache off.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
]
# In milliseconds, and only there so that a failure ends. A busy machine exceeds Playwright's own.
PATIENCE = 60_000
expect.set_options(timeout=PATIENCE)


@cache
def _launched():
    playwright = sync_playwright().start()
    loop = asyncio.get_running_loop()

    @atexit.register
    def stop():
        asyncio._set_running_loop(loop)
        playwright.stop()

    return playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE), loop


@contextmanager
def chromium():
    """This process's one browser. The contexts that a test opens in it end with the test."""
    browser, loop = _launched()
    # Playwright's event loop counts as running in this thread, where other tests must run theirs.
    asyncio._set_running_loop(loop)
    with ExitStack() as afterwards:
        afterwards.callback(asyncio._set_running_loop, None)
        # Django takes that loop for asynchronous code, and would refuse every query.
        afterwards.enter_context(patch.dict(os.environ, DJANGO_ALLOW_ASYNC_UNSAFE="1"))
        afterwards.callback(connections.close_all)  # Those that were opened under that loop.
        afterwards.callback(lambda: [context.close() for context in browser.contexts])
        yield browser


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
        context.set_default_timeout(PATIENCE)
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

    with chromium() as browser:
        yield visit
    assert faults == []


def fits(page):
    """Whether the page needs no scrolling sideways."""
    return page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")
