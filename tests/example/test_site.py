"""The support desk itself: its defaults, its drafter and its broker."""

import stat

import pytest

ANSWER_ONE = """
import durable_agent
from durable_agent.runs.runner import run_here
from project.desk.schemas import Message
from project.desk.tasks import answer as chain
run = durable_agent.start(chain(Message(text="Where is my card?", name="Ada")))
run_here(run.pk)
run.refresh_from_db()
answer = {
    "run": [run.state, run.reason, run.detail],
    "attempts": [one.result for one in Attempt.objects.all()],
    "drafts": [{**one.content["email"], "careful": one.careful} for one in Approval.objects.all()],
}
"""

START_EACH = """
from django.core.management import call_command
from durable_agent.runs.runner import run_here
call_command("durable", "start", "gather", "draft", "send_email", "--each", {path!r})
for run in Run.objects.order_by("pk"):
    run_here(run.pk)
answer = [one.content["email"]["to"] for one in Approval.objects.order_by("pk")]
"""

JUNK_IN_THE_QUEUE = """
from django.conf import settings
from project import celery_app
with celery_app.connection() as broker, broker.SimpleQueue("q") as queue:
    queue.put("first")
    folder = settings.STATE / "broker" / "q.queue"
    for name, junk in {"0.msg": b"", "00.msg": b"\\xff{", "01.msg": b"{}", "02.part": b"{"}.items():
        (folder / name).write_bytes(junk)
    (folder / "03.msg").mkdir()
    queue.put("second")
    answer = [queue.get(timeout=60).payload for _ in range(2)]
"""


def test_by_default_sending_is_closed_and_the_secret_is_the_sites_own(site, tmp_path):
    read = (
        "from django.conf import settings as s; answer = [s.DURABLE_AGENT, s.DEBUG, s.SECRET_KEY]"
    )

    durable_agent, debug, secret = site.ask(read)

    assert (durable_agent["SEND_ENABLED"], debug) == (False, False)
    assert site.ask(read)[2] == secret
    assert stat.S_IMODE((site.state / "secret_key").stat().st_mode) == 0o600
    site.environment["DESK_STATE"] = str(tmp_path / "other")
    assert site.ask(read)[2] != secret


def test_the_site_passes_its_checks_and_lacks_no_migration(site):
    site.install_sdks()
    assert "no issues" in site.run("-Wa", "manage.py", "check", "--fail-level", "WARNING")
    apps = ["agent", "chat", "desk", "refunds"]
    assert "No changes" in site.run("manage.py", "makemigrations", *apps, "--check")


def test_start_each_takes_any_file_with_a_text_column(site):
    path = site.file("TEXT,EMail,mood\nHelp,ada@example.com,calm\nHelp,,cross\nHelp,,cross\n")

    assert site.ask(START_EACH.format(path=str(path))) == [
        ["ada@example.com"],
        ["ticket-2@customers.example"],
        ["ticket-3@customers.example"],
    ]


def test_with_no_endpoint_the_draft_says_that_it_is_a_template(site):
    [draft] = site.ask(ANSWER_ONE)["drafts"]

    assert "comes from a template" in draft["body"]
    assert (draft["confidence"], draft["careful"]) == (None, False)


def test_the_drafter_makes_one_request_to_the_endpoint(site, model):
    [draft] = site.ask(ANSWER_ONE)["drafts"]

    [(path, authorization, request)] = model.requests
    assert (path, authorization) == ("/v1/chat/completions", "Bearer key-for-tests")
    assert request["model"] == "small"
    assert "Where is my card?" in request["messages"][-1]["content"]
    assert (draft["body"], draft["confidence"]) == ("We are on it.\n\n> Where is my card?\n", None)


@pytest.mark.parametrize(
    ("status", "reply", "outcome"),
    [(401, "", "refused"), (429, "", "not_sent"), (307, "", "unknown"), (200, None, "unknown")],
)
def test_a_failing_endpoint_gets_one_request_and_no_draft(site, model, status, reply, outcome):
    model.status, model.reply = status, reply

    seen = site.ask(ANSWER_ONE)

    assert (seen["attempts"], seen["drafts"], len(model.requests)) == ([outcome], [], 1)


def test_an_endpoint_with_no_model_names_the_fix(site, model):
    del site.environment["OPENAI_MODEL"]

    state, _, detail = site.ask(ANSWER_ONE)["run"]

    assert (state, model.requests) == ("failed", [])
    assert "OPENAI_MODEL" in detail


def test_the_broker_keeps_order_and_passes_over_junk(site):
    assert site.ask(JUNK_IN_THE_QUEUE) == ["first", "second"]
