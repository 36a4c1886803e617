"""The admin says what keeps calls from leaving, and how many wait."""

from uuid import uuid4

import pytest

import durable_agent
from durable_agent import SendTask
from durable_agent.models import Approval, Operation, Run
from durable_agent.sweeper import workers
from tests.admin.pages import MODELS, app_index, list_url, url
from tests.conftest import on_sqlite
from tests.site.tasks import main_job
from tests.support.world import advance, approved, drain, fresh, pending, started


@on_sqlite
@pytest.mark.parametrize(
    ("flag", "found"),
    [
        ({"SEND_ENABLED": "false"}, "'false'"),
        ({"SEND_ENABLED": "true"}, "'true'"),
        ({"SEND_ENABLED": 1}, "1"),
        ({}, "not set"),
    ],
)
def test_scenario_17_approved_sends_wait_and_the_admin_says_why(
    database, root, settings, provider, flag, found
):
    settings.DURABLE_AGENT = flag
    run = started(main_job())
    root.do(pending(run), "approve")
    advance(60)
    workers.report(uuid4(), "w@host", ["celery"], is_sweeping=True)

    assert (fresh(run).reason, provider.count("deliver")) == ("sending_closed", 0)
    banner = (
        f"Sending is closed: DURABLE_AGENT['SEND_ENABLED'] is {found}, and only True opens it. "
        "1 send waits: 1 approved and held, 0 awaiting review."
    )
    pages = [url(model.objects.first()) for model in MODELS]
    for address in [app_index(), *map(list_url, MODELS), *pages]:
        assert banner in root.open(address).text, address


@pytest.mark.usefixtures("database")
def test_only_sends_that_still_wait_are_counted(root, reviewer, configure, task):
    def ping():
        return "pong"

    approved(started(main_job()), reviewer)
    configure(SEND_ENABLED=False)
    assert "No send waits." in root.open(app_index()).text

    approved(started(main_job()), reviewer, edits={"reply.body": "Edited"})
    durable_agent.cancel(approved(started(main_job()), reviewer))
    durable_agent.reject(pending(started(main_job())), user=reviewer, note="No.")
    started(main_job())
    started(main_job())
    started(task(SendTask, ping, review=None).s())

    counts = "4 sends wait: 1 approved and held, 2 awaiting review, 1 held with no review."
    assert counts in root.open(list_url(Approval)).text


@pytest.mark.usefixtures("database")
def test_each_paused_channel_has_its_own_count(root, reviewer):
    durable_agent.api.pause("mail")
    durable_agent.api.pause("Mail")
    approved(started(main_job()), reviewer)
    started(main_job())
    durable_agent.api.pause()
    started(main_job())

    text = root.open(list_url(Run)).text

    sends = "2 sends wait: 1 approved and held, 1 awaiting review."
    assert f"The channel mail is paused. {sends}" in text
    assert "The channel Mail is paused. No send waits." in text
    assert f"Every channel is paused. {sends} 1 paid call waits." in text


@on_sqlite
def test_there_is_no_banner_when_nothing_is_closed(database, root):
    durable_agent.api.pause("mail")
    assert "da-banner" in root.open(app_index()).html

    durable_agent.api.unpause("mail")
    drain()
    assert "da-banner" not in root.open(app_index()).html


@on_sqlite
def test_the_banner_stays_short_however_much_is_stopped(database, root, configure):
    configure(SEND_ENABLED=False)
    send = started(main_job()).operations.values().get(kind="send")
    del send["id"]
    Operation.objects.bulk_create(Operation(**send) for _ in range(100))
    for number in range(7):
        durable_agent.api.pause(f"sms{number}")

    text = root.open(list_url(Run)).text

    assert "only True opens it. 100+ sends wait." in text
    assert "sms4 is paused. No task or operation uses 'sms4'. 2 more channels are paused." in text
