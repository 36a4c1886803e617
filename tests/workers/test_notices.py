"""Real sweepers tell people, whatever happens to the process that tells."""

import pytest

from durable_agent import start
from durable_agent.models import Notice
from durable_agent.testing import clock
from tests.support import slack as stand_in
from tests.workers.harness.stacks import USUAL, runs_on
from tests.workers.harness.waiting import eventually, reaches
from tests.workers.slack_tasks import refund
from tests.workers.tasks import add_one, send, send_reviewed

pytestmark = pytest.mark.slow


@runs_on(USUAL)
def test_a_receiver_that_hangs_stalls_no_timer_and_its_death_loses_nothing(site, provider):
    site.configure(include=["tests.workers.notice_tasks"])
    telling = provider.hold("told")
    worker = site.worker()
    run = start(send_reviewed.s("Hello"))
    telling.reached()

    reaches(start(add_one.s(1).set(countdown=0.3)), "completed")
    worker.kill()
    clock.age(Notice.objects.all(), 301)
    site.worker()

    eventually(Notice.objects.filter(due_at=None).exists, "the notice to be told")
    assert provider.values("told") == [[str(run.pk), "approval"]] * 2


@runs_on(USUAL)
def test_a_receiver_beside_the_tasks_hears_of_a_run_that_the_sweeper_blocks(site, provider):
    site.configure(include=["tests.workers.notice_tasks"])
    run = start(send.s("Hello"))
    site.kill_during("send")

    eventually(lambda: provider.values("told"), "the receiver to be told")
    assert provider.values("told") == [[str(run.pk), "unknown_outcome"]]


@runs_on(USUAL)
def test_a_click_made_while_no_worker_lives_is_applied_by_the_next(
    site, provider, request, admin_user, client, configure, settings, tmp_path
):
    request.addfinalizer((slack := stand_in.Slack()).close)
    configure(**(durable := {"SITE_URL": "https://example.com", **slack.settings}))
    site.configure(include=["tests.workers.slack_tasks"])
    site.settings = {
        "ROOT_URLCONF": "tests.workers.slack_tasks",
        "TEMPLATES": [{**settings.TEMPLATES[0], "OPTIONS": {}}],
        "EMAIL_BACKEND": "django.core.mail.backends.filebased.EmailBackend",
        "EMAIL_FILE_PATH": str(mailbox := tmp_path / "mail"),
    }
    worker = site.worker(**durable)
    run = start(refund.s("A-17"))
    eventually(lambda: slack.messages and not Notice.objects.exists(), "everybody to be told")
    worker.kill()

    body = slack.click(slack.messages[0], "approve", slack.member(admin_user.email))
    form = "application/x-www-form-urlencoded"
    client.post("/durable/slack/", body, form, headers=stand_in.signed(body))
    site.worker(**durable)

    reaches(run, "completed")
    eventually(lambda: not stand_in.buttons(slack.messages[0]), "the buttons to go")
    [mail] = mailbox.iterdir()
    assert f"https://example.com/durable/approvals/{run.approvals.get().pk}/" in mail.read_text()
    assert (len(slack.messages), provider.values("send")) == (1, ["A-17"])
