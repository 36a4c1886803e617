"""System checks of the settings that production needs."""

from pathlib import Path

import pytest
from django.db.models import Q

from durable_agent.checks import check_deployment, check_settings
from durable_agent.rules.states import Reason
from tests.site import app


def everything(user):
    return Q()


@pytest.mark.parametrize(
    ("values", "code", "words"),
    [
        ({"VISIBLE": "nowhere.visible"}, "E010", "No module named 'nowhere'"),
        ({"VISIBLE": "math.pi"}, "E010", "not a callable"),
        ({"VISIBLE": lambda request, user: Q()}, "E010", "missing a required argument"),
        ({"ENCRYPTION_KEYS": ["k" * 32, "hunter2"]}, "E003", "at least 32"),
        ({"ENCRYPTION_KEYS": "hunter2"}, "E003", "is a str"),
        ({"METRICS_SECRET": "hunter2"}, "E003", "at least 16"),
        ({"ALERT_EMAILS": ["a@x.io, b@x.io"], "ADMIN_URL": "https://x.io"}, "E011", "not an addr"),
        ({"ALERT_EMAILS": ["a@x.io"]}, "W002", "no links"),
        ({"ADMIN_URL": "/admin/"}, "E003", "https://"),
    ],
)
def test_a_wrong_setting_is_named_and_no_secret_is(configure, values, code, words):
    configure(**values)
    [message] = check_settings()
    assert message.id == f"durable_agent.{code}"
    assert words in str(message)
    assert "hunter2" not in str(message)


def test_good_settings_pass(configure):
    configure(VISIBLE=f"{__name__}.everything", ENCRYPTION_KEYS=["k" * 32])
    configure(ALERT_EMAILS=["a@example.com"], ADMIN_URL="https://example.com/admin/")
    assert check_settings() == []


def test_deploy_warnings_follow_the_settings(configure, settings, monkeypatch):
    def codes():
        return [message.id.removeprefix("durable_agent.") for message in check_deployment()]

    monkeypatch.setattr("durable_agent.registry.all_tasks", list)  # Other tests leave some behind.
    assert codes() == ["W003", "W005"]
    configure(METRICS_SECRET=None)
    monkeypatch.setitem(app.conf.changes, "task_always_eager", True)
    assert codes() == ["W003", "W004", "W005", "W006"]
    configure(ALERT_EMAILS=["a@example.com"])
    assert codes() == ["W003", "W004", "W005", "W007"]
    settings.SERVER_EMAIL = "site@example.com"
    assert "W007" not in codes()
    configure(DATABASE="nowhere")
    assert codes() == []


def test_the_docs_cover_every_reason():
    troubles = (Path(__file__).parents[2] / "docs/how-to/troubleshooting.md").read_text()
    rows = " ".join(line.split("|")[1] for line in troubles.splitlines() if line.startswith("|"))
    assert [one for one in Reason if f"`{one}`" not in rows] == []
