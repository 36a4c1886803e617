"""Wrong settings and wrong task options are caught before the first run."""

import subprocess
import sys
from datetime import timedelta
from io import StringIO

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import connections

from durable_agent import Backoff, InvalidValue, PaidTask, Review, SendTask, StepTask, conf
from durable_agent.checks import check_settings


def test_the_public_names_import_with_no_django_project():
    code = "from durable_agent import *; from durable_agent.senders import send_email"
    code += "; from durable_agent.integrations import anthropic, model_calls, openai"
    assert subprocess.run([sys.executable, "-c", code], env={}, check=False).returncode == 0


@pytest.mark.django_db(databases="__all__")
def test_the_migrations_match_the_models():
    output = StringIO()
    call_command("makemigrations", "durable_agent", "--check", "--dry-run", stdout=output)
    assert "No changes" in output.getvalue()


def test_no_settings_at_all_pass(settings):
    del settings.DURABLE_AGENT
    assert check_settings() == []


@pytest.mark.parametrize(
    ("values", "code", "words"),
    [
        (["SEND_ENABLED"], "E001", "Make it a dict"),
        ({"SEND_ENABLE": True}, "E002", "Did you mean 'SEND_ENABLED'"),
        ({"SEND_ENABLED": "true"}, "E003", "is 'true'. Set it to True or False"),
        ({"SEND_ENABLED": 1}, "E003", "is 1"),
        ({"LEASE_SECONDS": 0}, "E003", "above 0"),
        ({"SWEEP_SECONDS": True}, "E003", "number of seconds"),
        ({"DATABASE": "nowhere"}, "E003", "aliases in DATABASES"),
        ({"TRUSTED_KEYS": "one key"}, "E003", "is a str"),
        ({"TRUSTED_KEYS": ["junk"]}, "E004", "public key"),
        ({"SIGNING_KEY": "junk"}, "E004", "openssl genpkey"),
    ],
)
def test_a_wrong_setting_is_an_error_that_names_the_fix(settings, values, code, words):
    settings.DURABLE_AGENT = values
    [error] = check_settings()
    assert (error.id, error.is_serious()) == (f"durable_agent.{code}", True)
    assert words in str(error)


@pytest.mark.parametrize(
    ("key", "value", "code"),
    [
        ("AUTOCOMMIT", False, "E006"),
        ("OPTIONS", {"isolation_level": "repeatable read"}, "E007"),
        ("OPTIONS", {}, "W001"),
    ],
)
def test_a_database_that_would_break_a_promise_is_reported(monkeypatch, key, value, code):
    monkeypatch.setitem(connections["default"].settings_dict, key, value)
    assert check_settings()[0].id == f"durable_agent.{code}"


def test_a_router_that_writes_elsewhere_is_reported(settings):
    class Elsewhere:
        def db_for_write(self, model, **hints):
            return "other"

    settings.DATABASE_ROUTERS = [Elsewhere()]
    assert check_settings()[0].id == "durable_agent.E008"


def body():
    pass


async def coroutine():
    pass


@pytest.mark.parametrize(
    ("base", "function", "options", "words"),
    [
        (StepTask, body, {"review": Review()}, "does nothing on a StepTask"),
        (PaidTask, body, {"atomic": True}, "make it a StepTask"),
        (SendTask, body, {"repeat_unknown": 1}, "does nothing on a SendTask"),
        (SendTask, body, {"review": False}, "None to waive review"),
        (SendTask, body, {"verify": coroutine}, "plain function"),
        (SendTask, body, {"ref": lambda self, result: result}, "takes self"),
        (SendTask, body, {"timeout": 0}, "no time"),
        (StepTask, body, {"retries": 3}, "Give a Backoff"),
        (StepTask, body, {"limit": 1}, "Give a Limit"),
        (SendTask, coroutine, {"autoretry_for": [OSError]}, "async"),
    ],
)
def test_a_wrong_option_is_refused_when_the_task_is_defined(task, base, function, options, words):
    with pytest.raises(ImproperlyConfigured, match=words):
        task(base, function, **options)


@pytest.mark.parametrize(
    ("policy", "values"),
    [
        (Backoff, {"attempts": 0}),
        (Backoff, {"first": -1}),
        (Review, {"quorum": 0}),
        (Review, {"editable": "body"}),
        (Review, {"who": "decide_approval"}),
    ],
)
def test_a_wrong_policy_is_refused(policy, values):
    with pytest.raises(InvalidValue, match=next(iter(values))):
        policy(**values)


def test_backoff_doubles_with_jitter_up_to_its_ceiling():
    backoff = Backoff(attempts=10_000, first=timedelta(seconds=2), max=10)
    for failures, ceiling in [(1, 2), (2, 4), (3, 8), (4, 10), (9_999, 10)]:
        delays = {backoff.wait(failures, elapsed=0, at_least=0) for _ in range(50)}
        assert len(delays) > 1
        assert ceiling / 2 <= min(delays) <= max(delays) <= ceiling


def test_a_setting_is_read_afresh_however_it_is_changed(settings, monkeypatch):
    assert conf.SEND_ENABLED()
    with monkeypatch.context() as patch:  # This sends no `setting_changed`.
        patch.setattr("django.conf.settings.DURABLE_AGENT", {"SEND_ENABLED": False})
        assert not conf.SEND_ENABLED()
    assert conf.SEND_ENABLED()
    del settings.DURABLE_AGENT
    assert not conf.SEND_ENABLED()
