"""The pages on running a site."""

import shlex
import sys
from configparser import ConfigParser
from types import ModuleType, SimpleNamespace
from unittest.mock import Mock

import pytest
import yaml
from django.core.management import call_command
from django.db import connection

from durable_agent import Conflict, PaidTask, SendTask, cancel, erase_about, start
from durable_agent.models import Activity
from durable_agent.signals import erasing
from tests.docs import markdown
from tests.docs.conftest import Context, Reply
from tests.docs.pages import follows


def module(name, **names):
    vars(made := ModuleType(name)).update(names)
    return made


@follows("tenants.md")
def test_tenants(page, drained, staff, monkeypatch):
    ours, theirs = staff("ours"), staff("theirs", "cancel_run")
    ours.tenant_id, theirs.tenant_id = "acme", "other"
    page.given(user=ours)
    page.run("def visible")
    monkeypatch.setitem(sys.modules, "support.access", module("access", visible=page.visible))
    page.run("VISIBLE")

    page.run("start(")
    run = drained()
    assert run.labels == {"tenant": "acme"}
    with pytest.raises(Conflict, match="No run has the id"):
        cancel(run, user=theirs)


@follows("permissions.md")
def test_permissions(page, durable, drained, staff):
    durable.stub(page.gather, [KeyError, KeyError, Context(text="At last")])
    start(page.gather.s(42))
    page.given(run=drained(), request=SimpleNamespace(user=staff("ours", "resume_run")))

    _, *states = [drained().state for _ in page.statements("resume(")]
    assert states == ["failed", "completed"]
    assert [entry.username for entry in Activity.objects.order_by("id")] == ["ours", ""]


@follows("admin.md")
def test_admin(page, drained, admin_client, settings):
    run = drained(start(page.gather.s(42)))
    page.run("AdminSite")
    settings.ROOT_URLCONF = module("urls", urlpatterns=page.urlpatterns)
    assert str(run.pk) in admin_client.get("/operations/durable_agent/run/").text


@follows("monitoring.md")
def test_monitoring(page, durable, client, settings, monkeypatch, mailoutbox):
    monkeypatch.setenv("METRICS_SECRET", secret := "a token for these tests")
    page.given(urlpatterns=[])
    page.run("urlpatterns")
    page.run("DURABLE_AGENT")
    settings.ROOT_URLCONF = module("urls", urlpatterns=page.urlpatterns)
    assert client.get("/durable/health").json() == {"ok": False}
    assert client.get("/durable/metrics").status_code == 401
    metrics = client.get("/durable/metrics", headers={"Authorization": f"Bearer {secret}"})
    assert "durable_workers 0" in metrics.text

    start(page.deliver.s(Reply(body="Hello")))
    durable.drain()
    [digest] = mailoutbox
    assert digest.to == ["oncall@example.com"]
    assert "https://example.com/admin/durable_agent/approval/" in digest.body


@follows("retention.md")
def test_retention(page, drained, monkeypatch, request):
    monkeypatch.setenv("DURABLE_ENCRYPTION_KEY", "a key for these tests, and for no other")
    page.run("ENCRYPTION_KEYS")
    run = drained(start(page.gather.s(42)))
    assert run.result == Context(text="Ticket 42")
    with connection.cursor() as cursor:
        assert "Ticket 42" not in str(
            cursor.execute(f"SELECT * FROM {run._meta.db_table}").fetchall()
        )

    page.given(Ticket=Mock())
    page.run("def forget")
    request.addfinalizer(lambda: erasing.disconnect(page.forget))
    run = drained(start(page.gather.s(43), about=1001))
    erasure = erase_about(["ada@example.org", 1001], user=page.user)
    assert (erasure.is_complete, erasure.erased) == (True, [run.pk])
    page.Ticket.objects.filter.assert_any_call(run_id__in=[run.pk])
    page.Ticket.objects.filter.assert_any_call(email__iexact="ada@example.org")
    erase_about("bo@example.org", labels={"tenant": 7})
    page.Ticket.objects.filter.assert_called_with(email__iexact="bo@example.org", tenant=7)


def deployed(language):
    blocks = markdown.named("deploying.md").blocks
    [text] = [one.text for one in blocks if one.language == language]
    return text


@pytest.mark.django_db
def test_deploying_outlasts_a_call_and_starts_while_no_worker_is_alive():
    unit = ConfigParser()
    unit.read_string(deployed("ini"))
    service = unit["Service"]
    pod = yaml.safe_load(deployed("yaml"))["spec"]["template"]["spec"]

    grace = min(service.getint("TimeoutStopSec"), pod["terminationGracePeriodSeconds"])
    assert grace > max(PaidTask.timeout, SendTask.timeout)
    for command in shlex.split(service["ExecStartPre"]), pod["initContainers"][0]["command"]:
        call_command(*command[2:])  # It raises if a check fails.
