"""Pages and commands say what the workers have reported: who is alive, and their flag."""

import json
from contextlib import suppress
from io import StringIO
from uuid import uuid4

import pytest
from django.core.management import CommandError, call_command
from django.db import connections
from django.test.utils import CaptureQueriesContext
from playwright.sync_api import expect

import durable_agent
from durable_agent import SendTask, StepTask
from durable_agent.models import Operation, Run, Worker
from durable_agent.store import claims, pauses
from durable_agent.sweeper import workers
from durable_agent.testing import clock
from tests.admin.browser import PHONE, fits
from tests.admin.pages import app_index, list_url, url
from tests.admin.test_needs import ALL_CLEAR, a_worker, gauge
from tests.conftest import on_sqlite
from tests.site import app
from tests.site.tasks import gather, main_job
from tests.support.world import approved, started

NONE_ALIVE = "o worker is alive"


def said(*arguments):
    output = StringIO()
    with suppress(CommandError):
        call_command("durable", *map(str, arguments), stdout=output, stderr=output)
    return " ".join(output.getvalue().split())


@on_sqlite
@pytest.mark.parametrize(
    ("here", "there", "are_alive", "state", "is_enabled", "banner"),
    [
        (False, [True], True, "open", True, None),
        (
            True,
            ["true"],
            True,
            "closed",
            False,
            "is 'true', and only True opens it",
        ),
        (True, [True, False], True, "mixed", True, "is True on 1 of 2, and False on the rest"),
        (False, [True], False, "unknown", True, None),
        (True, [False], False, "unknown", False, "In the last one's settings, DURABLE_AGENT"),
        (False, [], False, "unknown", False, "No worker is alive to say whether sending is open"),
    ],
)
def test_the_flag_is_the_workers(
    database, root, configure, here, there, are_alive, state, is_enabled, banner
):
    for flag in there:
        configure(SEND_ENABLED=flag)
        a_worker()
    configure(SEND_ENABLED=here)
    clock.shift(0 if are_alive else 31)

    listing, status = root.open(list_url(Run)), json.loads(said("status", "--json"))

    assert banner in listing.text if banner else "da-banner" not in listing.html
    assert f"The flag {state}" in root.open(app_index()).text
    assert (status["sending"]["state"], status["sending_enabled"]) == (state, is_enabled)
    assert status["sending"]["detail"] in said("status")
    assert gauge("sending_enabled") == {(): is_enabled}
    assert gauge("closed_workers") == {(): int(state in ("closed", "mixed"))}


@on_sqlite
def test_a_worker_of_an_older_release_leaves_the_flag_unknown(database):
    a_worker()
    Worker.objects.update(send_enabled=None)
    assert "A worker is too old to say whether sending is open. In this process" in said("status")


@on_sqlite
def test_in_eager_mode_the_flag_is_local_and_no_timer_fires(database, root, configure, monkeypatch):
    run = started(gather.s("a").set(countdown=600))
    configure(SEND_ENABLED=False)
    monkeypatch.setitem(app.conf.changes, "task_always_eager", True)
    text = root.open(url(run)).text
    assert "Sending is closed" in text
    assert "But eager mode has no sweeper" in text
    assert NONE_ALIVE not in text

    assert ALL_CLEAR in root.open(app_index()).text
    Run.objects.update(reason="retry")
    assert ALL_CLEAR not in root.open(app_index()).text


@on_sqlite
def test_no_run_is_said_to_go_on_while_nothing_is_alive_to_move_it(database, root, task):
    def fetch():
        raise ConnectionError

    def pay() -> None: ...

    in_review = started(main_job())
    retrying = started(task(StepTask, fetch).s())
    held = started(task(SendTask, pay, review=None, verify=lambda: False).s())
    running, queued = durable_agent.start(gather.s("a")), durable_agent.start(gather.s("b"))
    claims.claim(run_id=running.pk)
    Run.objects.update(holder="on another host")
    halted = [retrying, held, running, queued]

    for run in halted:
        text = root.open(url(run)).text
        assert NONE_ALIVE in text, run
        assert "A worker is on it" not in text
        assert "by itself" not in text
        assert NONE_ALIVE in said("show", run.pk)
    assert NONE_ALIVE not in root.open(url(in_review)).text
    with CaptureQueriesContext(connections[database]) as queries:
        assert root.open(list_url(Run)).text.count(NONE_ALIVE) == len(halted)
        assert said("list").count(NONE_ALIVE) == len(halted)
    # The list, the banner and the command each ask once.
    assert sum("durable_agent_worker" in one["sql"] for one in queries) == 3

    assert NONE_ALIVE in root.open(url(held.operations.get())).text

    workers.report(uuid4(), "w@host", ["other"], is_sweeping=False)
    assert "But no live worker consumes its queue 'celery'" in root.open(url(queued)).text
    assert "But no sweeper is alive" in root.open(url(retrying)).text
    a_worker()
    assert "But no" not in root.open(list_url(Run)).text
    assert "A worker is on it." in root.open(url(running)).text
    assert "It looks again by itself" in root.open(url(held)).text

    clock.age(Run.objects.all(), 600)
    assert "Its worker died or hangs" in root.open(url(running)).text


@on_sqlite
@pytest.mark.parametrize("typed", ["Email", "emial", "email ", "send_email"])
def test_a_mistyped_pause_holds_and_names_the_nearest_channel(database, caplog, typed):
    warning = durable_agent.pause(typed)
    assert "Did you mean 'email'" in warning
    assert warning in caplog.messages
    assert list(pauses.paused()) == [typed]
    assert "Did you mean 'email'" in said("status")


@on_sqlite
def test_only_a_doubtful_name_gets_a_warning(database, root, task):
    def pay() -> None: ...

    started(task(SendTask, pay, channel=lambda: "http:api.stripe.com").s())
    assert durable_agent.pause("email") is None
    assert durable_agent.pause("http:api.stripe.com") is None
    assert "Did you mean 'http:api.stripe.com'?" in durable_agent.pause("stripe")
    assert durable_agent.pause("zzz").endswith("No task or operation uses 'zzz'.")
    assert (
        durable_agent.unpause("Email") == "'Email' had no pause of its own. Did you mean 'email'?"
    )
    assert durable_agent.unpause("email") is None

    assert "Did you mean 'email'?" in root.open(list_url(Operation), channel="Email").text
    assert "Did you mean 'email'?" in said("list", "operations", "--channel", "Email")
    assert "Did you mean" not in said("list", "operations", "--channel", "email")

    Operation.objects.update(channel="Email")
    assert "'Email' is another channel than 'email'." in durable_agent.pause("Email")


def test_an_operator_on_a_phone_finds_the_stuck_send_and_stops_everything(
    browse, admin_user, reviewer, configure
):
    page = browse(admin_user, width=PHONE)
    page.get_by_role("link", name="Overview").click()
    expect(page.get_by_role("heading", name="No runs yet")).to_be_visible()
    expect(page.get_by_text("Nothing needs a person.")).to_have_count(0)
    assert fits(page)

    configure(SEND_ENABLED=False)
    a_worker()
    approved(started(main_job()), reviewer)
    configure(SEND_ENABLED=True)
    page.reload()
    expect(page.locator(".da-banner")).to_contain_text("Sending is closed")
    page.get_by_role("link", name="1 stuck send").click()
    expect(page.locator("#result_list tbody tr")).to_have_count(1)
    expect(page.locator("#result_list tbody tr")).to_contain_text("Sending is closed")

    clock.shift(31)
    page.goto(app_index())
    expect(page.locator(".da-waits")).to_contain_text("But no worker is alive")
    page.get_by_text("Pause a channel that is not listed").click()
    page.get_by_label("The channel's name").fill("Email")
    page.get_by_role("button", name="Pause it").click()
    expect(page.locator(".messagelist .warning")).to_contain_text("Did you mean 'email'?")
    expect(page.locator(".messagelist .success")).to_have_count(0)

    expect(page.get_by_role("button", name="Pause all")).to_be_in_viewport(ratio=1)
    page.get_by_role("button", name="Pause all").click()
    expect(page.locator(".messagelist")).to_contain_text("Paused every channel.")
