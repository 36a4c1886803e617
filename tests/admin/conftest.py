from itertools import count

import pytest
from django.test import Client

from tests.admin.browser import CHROMIUM, open_browser
from tests.admin.pages import Visitor
from tests.site.tasks import main_job
from tests.support.world import approved, started


@pytest.fixture
def visitor(staff):
    """Logs in a new staff user with these permissions."""
    numbers = count(1)

    def log_in(*codenames):
        return Visitor(Client(enforce_csrf_checks=True), staff(f"user{next(numbers)}", *codenames))

    return log_in


@pytest.fixture
def root(admin_user):
    return Visitor(Client(enforce_csrf_checks=True), admin_user)


@pytest.fixture
def in_doubt(provider, reviewer):
    """Makes a send that reached the provider, whose answer never came."""

    def make(**options):
        provider.after("deliver", TimeoutError("No answer."))
        run = approved(started(main_job(), **options), reviewer)
        return run.operations.get(state="unknown")

    return make


@pytest.fixture(scope="session")
def site(django_db_setup, live_server):
    """Started before the database file exists, the server's threads would share one connection."""
    return live_server.url


@pytest.fixture
def browse(site, transactional_db):
    """`browse(user, address)` is a Playwright page of Chromium, logged in as that user."""
    if CHROMIUM is None:
        pytest.skip("chromium is not on PATH")
    with open_browser(site) as visit:
        yield visit
