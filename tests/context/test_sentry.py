"""What the real sentry-sdk reports from a real worker."""

import json

from durable_agent import start
from durable_agent.models import Run
from tests.context import sentry_tasks as tasks
from tests.workers.conftest import broker, provider, provider_server, site
from tests.workers.harness.stacks import USUAL, runs_on
from tests.workers.harness.waiting import eventually, reaches

__all__ = ["broker", "provider", "provider_server", "site"]


def text_of(event):
    if "exception" in event:
        return event["exception"]["values"][-1]["value"]
    return event.get("message") or event["logentry"]["message"]


@runs_on(USUAL)
def test_each_final_error_is_filed_once_under_its_own_task(site, tmp_path):
    file = tmp_path / "sentry"
    site.settings["SENTRY_FILE"] = str(file)
    worker = site.worker(f"--include={tasks.__name__}")
    failing = [
        tasks.fails.s("for good"),
        tasks.fails.s("with headers").set(headers={"tenant": "north"}),
        tasks.fails_async.s("in async def"),
        tasks.expects.s("listed in throws"),
        tasks.recovers.s("a first try") | tasks.plain_fails.si("in a chain"),
        tasks.passes_on.s("not caught"),
        tasks.own_error.s("its own"),
        tasks.own_async_error.s("its own, in async def"),
        tasks.times_out.s("never"),
    ]

    runs = [start(one) for one in failing]
    for run in runs:
        reaches(run, "failed")
    reaches(start(tasks.unknown.s("no answer")), "blocked", "unknown_outcome")
    reaches(start(tasks.remarks.s("a remark") | tasks.waits.si()), "completed")
    tasks.flush.delay()
    eventually(lambda: '"message": "flushed"' in file.read_text(), "Sentry's last event")
    worker.kill()

    items = [json.loads(line) for line in file.read_text().split("\n")[:-1]]
    events = {text_of(one): one for kind, one in items if kind == "event"}
    assert len(events) == sum(kind == "event" for kind, _ in items)
    assert {text: one["transaction"] for text, one in events.items()} == {
        "for good": "fails",
        "with headers": "fails",
        "in async def": "fails_async",
        "in a chain": "plain_fails",
        "not caught": "fails",
        "caught": "fails",
        "its own": "own_error",
        "its own, in async def": "own_async_error",
        "No event named 'never' came within 0.01 s.": "times_out",
        "no answer": "unknown",
        "a remark": "remarks",
        "applied in a step": "plain_fails",
        "flushed": "flush",
    }
    for event in events.values():
        assert event["extra"]["celery-job"]["task_name"] == event["transaction"]
        assert ("set_by" in event["tags"]) == (event["transaction"] == "fails")
    tags = events["for good"]["tags"]
    assert Run.objects.get(pk=tags["durable.run_id"], result_id=tags["celery_task_id"]) == runs[0]
    spans = [span for kind, batch in items if kind == "span" for span in batch["items"]]
    assert {span["status"] for span in spans if span["name"] == "waits"} == {"ok"}
