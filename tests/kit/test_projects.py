"""The plugin, as other projects meet it. Each runs pytest in a folder of its own."""

import os
import subprocess
import sys

import pytest

SETTINGS = """
from celery import Celery

SECRET_KEY = "for tests only"
USE_TZ = True
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "durable_agent"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
CELERY_BROKER_URL = CELERY_RESULT_BACKEND = "redis+socket://%s"
CELERY_TASK_ALWAYS_EAGER = %s

app = Celery("shop")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.set_default()
"""

TESTS = """
import socket

import pytest
from celery import chord, shared_task

from durable_agent import SendTask, start


@shared_task
def add(numbers):
    return sum(numbers)


@shared_task(base=SendTask)
def send(number: int) -> int:
    return -number


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It used the network."))


@pytest.mark.parametrize("_", [0, pytest.param(1, marks=pytest.mark.django_db(transaction=True))])
def test_plain_and_durable_tasks(durable, admin_user, _):
    durable.enable_sending()
    sent = (add.s([1, 2]) | send.s()).delay()
    total = chord([add.s([1]), add.s([2, 3])], add.s()).delay()
    add.delay([9]).revoke()
    durable.approve(sent, admin_user)
    assert (sent.get(), total.get()) == (-3, 6)
    assert ([9],) not in durable.calls(add)


def test_crashes(durable, admin_user):
    durable.enable_sending()
    report = durable.check_crashes(lambda: durable.approve(start(send.s(1)), admin_user))
    assert report.needed_a_person
"""


def run_pytest(folder, *options):
    ours = ("DJANGO_", "CELERY_", "PYTEST_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    command = [sys.executable, "-m", "pytest", "-q", *options]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.mark.parametrize("is_eager", [False, True])
@pytest.mark.slow
def test_a_project_needs_no_broker_or_backend(tmp_path, is_eager):
    (tmp_path / "shop.py").write_text(SETTINGS % (tmp_path / "redis.sock", is_eager))
    (tmp_path / "test_shop.py").write_text(TESTS)
    options = ["--ds=shop"]
    if is_eager:  # This one also does without the entry point.
        (tmp_path / "conftest.py").write_text("from durable_agent.testing import durable")
        options += ["-p", "no:durable_agent"]
    assert "3 passed" in (output := run_pytest(tmp_path, *options)), output


def test_it_is_harmless_without_django_settings_and_pytest_django(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test_other():\n"
        "    assert 'durable_agent.testing' in sys.modules\n"
        "    assert 'durable_agent.testing.kit' not in sys.modules\n"
    )
    assert "1 passed" in (output := run_pytest(tmp_path, "-p", "no:django")), output
