import compileall
import gc
import os
from contextlib import contextmanager

import pytest
from django.contrib.auth.models import Permission
from django.core.management.commands import flush
from django.db import connections as djangos_connections

from durable_agent.store import connections
from tests.site import app
from tests.support import services
from tests.support.provider import provider as the_provider

# Their files take longest. Under xdist they come early, so that no process ends on one alone.
SLOW_FOLDERS = ["machine", "example", "upgrade"]

# By default Python looks for cycles after each 700 new objects, which costs 4% of these tests.
gc.set_threshold(10_000)


def on(name, *marks):
    """A value of the `database` fixture, for `parametrize("database", [...], indirect=True)`."""
    alias = "default" if name == "sqlite" else name
    marks = [*marks] if name == "sqlite" else [*marks, services.needs(name)]
    if name == "sqlite" or services.answers(name):
        marks.append(pytest.mark.django_db(transaction=True, databases={"default", alias}))
    return pytest.param(alias, marks=marks, id=name)


# A bare machine has no PostgreSQL. Where no test may be skipped, nothing stands in for it.
_FALLS_BACK = not services.answers("postgresql") and not os.environ.get("TEST_SKIPS_FAIL")
_FIRST = "sqlite" if _FALLS_BACK else "postgresql"
POSTGRESQL_IF_ANY = [on(_FIRST)]
_OTHERS = [one for one in ("postgresql", "sqlite", "mariadb") if one != _FIRST]

# For the engine's rules, which must be tested on the path that production takes.
on_postgresql = pytest.mark.parametrize("database", POSTGRESQL_IF_ANY, indirect=True)
# For what no other database has, such as its query plans.
only_on_postgresql = pytest.mark.parametrize("database", [on("postgresql")], indirect=True)
# For pages and commands, whose behaviour does not depend on the database.
on_sqlite = pytest.mark.parametrize("database", [on("sqlite")], indirect=True)


@pytest.fixture(params=[*POSTGRESQL_IF_ANY, *(on(one, pytest.mark.slow) for one in _OTHERS)])
def database(request, configure):
    """Runs the test with the runs in each database, all but the first in `make test-slow`.

    Commits are real.
    """
    configure(DATABASE=request.param)
    return request.param


@pytest.fixture(scope="session", autouse=True)
def _quick_flush():
    """Between tests, delete rows: PostgreSQL's TRUNCATE takes longer than most tests do.

    Permissions and content types stay, so Django need not create them again after each flush.
    """

    def sql_flush(self, style, tables, **_):
        constant = ("auth_permission", "django_content_type")
        deletes = [f"DELETE FROM {self.quote_name(one)}" for one in tables if one not in constant]
        if self.connection.vendor == "mysql":  # It checks foreign keys at once, not at the commit.
            return ["SET FOREIGN_KEY_CHECKS = 0", *deletes, "SET FOREIGN_KEY_CHECKS = 1"]
        return deletes

    with pytest.MonkeyPatch.context() as patch:
        for vendor in ("postgresql", "sqlite3", "mysql"):
            patch.setattr(
                f"django.db.backends.{vendor}.operations.DatabaseOperations.sql_flush", sql_flush
            )
        patch.setattr(flush, "emit_post_migrate_signal", lambda *_: None)
        yield


def pytest_sessionstart(session):
    """Compile once: under PYTHONDONTWRITEBYTECODE, every process that a test starts would do it."""
    if not hasattr(session.config, "workerinput"):
        for folder in ("durable_agent", "project", "benchmarks", "tests"):
            compileall.compile_dir(session.config.rootpath / folder, quiet=2)


def pytest_configure(config):
    # xdist would start with the files that have most tests, and end on the slowest: those with few.
    config.option.loadscopereorder = False


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Under xdist, keep the cores busy from the first file to the last.

    The tests of real workers mostly wait, and the others compute. So their files are spread evenly
    among those others, up to the last fifth, which leaves short files to end on.
    """
    if not hasattr(config, "workerinput"):
        return
    files = list(dict.fromkeys(item.path for item in items))
    slow = [path for folder in SLOW_FOLDERS for path in files if path.parent.name == folder]
    waiting = [path for path in files if path.parent.name == "workers"]
    # The longest of them has no database, so pytest-django has put it last.
    waiting.sort(key=lambda path: path.name != "test_chaos.py")
    rest = [path for path in files if path not in (*slow, *waiting)]
    turn = {
        path: reach * number / len(group)
        for group, reach in [(slow, 0.4), (waiting, 0.8), (rest, 1)]
        for number, path in enumerate(group)
    }
    items.sort(key=lambda item: (turn[item.path], item.path))


def pytest_collection_finish():
    """What is imported by now stays for good, so spare each full garbage collection its walk."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def configure(settings):
    """Change keys of DURABLE_AGENT for this test."""

    def change(**values):
        settings.DURABLE_AGENT = {**settings.DURABLE_AGENT, **values}

    return change


@pytest.fixture(autouse=True)
def provider():
    the_provider.reset()
    return the_provider


@pytest.fixture
def task():
    """Defines a task for this test alone, named after its function unless `name` is given."""
    names = []

    def define(base, function, name=None, **options):
        names.append(name := name or f"test.{function.__name__}")
        app.tasks.pop(name, None)  # Defining it again stands for a deploy.
        return app.task(function, name=name, base=base, shared=False, lazy=False, **options)

    yield define
    for name in names:
        app.tasks.pop(name, None)


@pytest.fixture
def staff(django_user_model):
    """Makes a staff user with these permissions of durable_agent."""

    def make(username, *codenames):
        user = django_user_model.objects.create_user(username, password="password", is_staff=True)
        ours = Permission.objects.filter(content_type__app_label="durable_agent")
        user.user_permissions.set(ours.get(codename=codename) for codename in codenames)
        return user

    return make


@pytest.fixture
def reviewer(staff):
    steering = ("compensate_operation", "revise_run", "cancel_run")
    return staff("reviewer", "decide_approval", "resolve_operation", *steering)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Where every server is meant to run, a skip would hide that one does not."""
    report = yield
    if report.skipped and os.environ.get("TEST_SKIPS_FAIL") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if "public data" not in reason:
            report.outcome, report.longrepr = "failed", f"No test may be skipped here. {reason}"
    return report


@pytest.fixture(autouse=True)
def _engines_connections(monkeypatch):
    """A test's `execute_wrapper` sees their queries too, and they are closed after it."""
    borrowed = connections.Pool.borrowed

    @contextmanager
    def watched(pool):
        with borrowed(pool) as ours:
            ours.execute_wrappers = djangos_connections[pool.alias].execute_wrappers
            yield ours

    monkeypatch.setattr(connections.Pool, "borrowed", watched)
    yield
    connections.close_idle()
