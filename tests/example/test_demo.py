"""The demo, as a newcomer runs it."""

import re
import signal
import subprocess
import time

import pytest

from tests.example.conftest import counts
from tests.support import services

DEMO = ("-m", "project.demo")

# A run of the site's own, approved, that only the closed flag holds back.
HELD_RUN = """
import durable_agent
from durable_agent.runs.runner import run_here
from project.desk.schemas import Message
from project.desk.tasks import answer as chain
user = User.objects.create_superuser("demo", password="theirs")
for text in ("Approved", "Not decided"):
    run_here(durable_agent.start(chain(Message(text=text)), labels={"theirs": 1}).pk)
approval = Approval.objects.earliest("pk")
durable_agent.approve(approval, user=user, digest=approval.digest)
run_here(approval.run_id)
answer = sorted(Run.objects.values_list("reason", flat=True))
"""
THEIR_ROWS = """
theirs = Operation.objects.filter(run__labels__theirs=1, kind="send").order_by("pk")
answer = {
    "sends": [[one.state, one.attempt_count, one.approvals.get().state] for one in theirs],
    "users": [[one.username, one.check_password("theirs")] for one in User.objects.all()],
}
"""


def check(output, arrivals=5):
    found = counts(output)
    assert found["Messages at the mail server"] == arrivals
    assert (found["Arrived more than once"], found["Blocked as unknown"]) == (0, 1)
    assert found["Signed receipts checked"] > found["Runs whose receipts do not verify"] == 0


def processes():
    """The id, parent, group and state of each."""
    listing = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,pgid=,stat="], text=True)
    return [line.split() for line in listing.splitlines()]


def groups_led_by_children_of(process):
    return {
        pid for pid, parent, group, _ in processes() if int(parent) == process.pid and pid == group
    }


def wait_until_gone(groups):
    assert groups
    while any(group in groups and state[0] != "Z" for _, _, group, state in processes()):
        time.sleep(0.1)


def test_it_runs_with_no_server_and_no_key(new_site):
    (site := new_site).install_sdks()  # The other tests do without.
    output = site.run(*DEMO)

    check(output)
    assert "16 drafts waiting" in output
    assert "from a template" in output
    assert site.ask("answer = Ticket.objects.exclude(answered_at=None).count()") == 4
    assert "all verify" in site.run("manage.py", "durable", "verify")


@pytest.mark.slow
@services.needs("postgresql", "redis")
def test_it_runs_twice_on_postgresql_and_redis_and_leaves_other_rows_alone(site, postgresql_url):
    site.environment["DATABASE_URL"] = postgresql_url
    site.run("manage.py", "migrate")
    assert site.ask(HELD_RUN) == ["approval", "sending_closed"]
    site.environment["CELERY_BROKER_URL"] = services.url("redis")

    for _ in range(2):
        check(output := site.run(*DEMO))

    assert "in PostgreSQL, by a Celery worker with Redis" in output
    assert site.ask(THEIR_ROWS) == {
        "sends": [["pending", 0, "approved"], ["pending", 0, "pending"]],
        "users": [["demo", True]],
    }


@pytest.mark.slow
@services.needs("rabbitmq")
def test_it_runs_on_rabbitmq_with_a_model_and_part_of_a_large_file(site, model):
    site.environment["CELERY_BROKER_URL"] = services.url("rabbitmq")

    output = site.run(*DEMO, site.file("Text\n" + "The same words\n" * 5000))

    check(output)
    assert "RabbitMQ" in output
    assert "the first 24 of 5,000 messages" in output
    assert len(model.requests) == 24


@pytest.mark.slow
def test_one_row_is_enough_and_the_environments_mail_server_is_not_used(site):
    site.environment |= {"EMAIL_HOST": "127.0.0.1", "EMAIL_PORT": "not even a port"}

    check(site.run(*DEMO, site.file("text\n[/bold] \x1b[2J Hello\n")), arrivals=1)


@pytest.mark.parametrize(
    ("content", "finding"),
    [
        ("subject,body\nHi,There\n", "text"),
        ("text,email\n" + "Hi,ada@example.com\n" * 40 + "Hi,nobody\n", "line 42"),
    ],
    ids=["no text column", "a bad address past the limit"],
)
@pytest.mark.slow
def test_a_bad_file_gets_the_readers_message(site, content, finding):
    output = site.run(*DEMO, site.file(content), status=1)

    assert output.startswith("Nothing was started")
    assert finding in output


@pytest.mark.slow
def test_an_outage_at_the_model_ends_the_demo_with_the_reason(site, model):
    model.status = 500

    output = site.run(*DEMO, site.file("text\n" + "Hi\n" * 24), status=1)

    assert "desk.draft holds its calls until its provider answers" in output


@pytest.mark.slow
def test_a_wrong_count_is_a_failure(site):
    forgetful = (
        "import runpy; from project.demo.mailserver import MailServer as M;"
        "real = M.copies; M.copies = lambda self: real(self) + real(self);"
        "runpy.run_module('project.demo', run_name='__main__')"
    )

    output = site.run("-c", forgetful, site.file("text\nHello\n"), status=1)

    assert re.search(r"Arrived more than once +1 +WRONG", output)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_an_interrupted_demo_leaves_no_process(site, number):
    with site.start("-u", *DEMO, "--limit", 3) as demo:
        assert any("drafts waiting" in line for line in demo.stdout)
        groups = groups_led_by_children_of(demo)
        demo.send_signal(number)

    assert demo.returncode != 0
    wait_until_gone(groups)
