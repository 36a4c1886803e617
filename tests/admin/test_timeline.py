"""A run's timeline: its order, its bars, and its cost."""

import re
from datetime import timedelta

import pytest
from django.db import connections
from django.test.utils import CaptureQueriesContext

import durable_agent
from durable_agent import Found, WorkflowTask, api
from durable_agent.models import Run, Step
from durable_agent.templatetags.durable_timeline import duration
from tests.admin.pages import url
from tests.commands import flows
from tests.conftest import on_sqlite
from tests.site.tasks import gather, main_job
from tests.support.world import advance, approved, drain, started

pytestmark = pytest.mark.usefixtures("database")


def told(page):
    return page.text.partition("Timeline")[2]


def test_everything_that_happened_stands_in_time_order(root, reviewer, provider):
    provider.before("deliver", TimeoutError("No answer."))
    provider.after("deliver", TimeoutError("No answer."))
    run = started(main_job())
    advance(7_500)
    operation = approved(run, reviewer, note="Reads well.").operations.get(kind="send")
    advance(200)
    root.do(operation, "resend", note="Not in their log.")
    advance(5)
    durable_agent.observe(operation.pk, Found("m-7", "m-7"))
    advance(5)

    text = told(root.open(url(run)))

    story = [
        "The run started",
        "gather completed 1 attempt",
        "draft completed 1 attempt · paid call",
        "Review of deliver approved score 0.90 2 h 5 min",
        "reviewer approved deliver Reads well.",
        "deliver, attempt 1 unknown TimeoutError",
        "admin let deliver be sent again Not in their log.",
        "deliver, attempt 2 unknown",
        "The provider reported the effect m-7 of deliver",
        "deliver completed",
        "The run ended as completed",
    ]
    assert sorted(story, key=text.index) == story
    assert "draft, attempt" not in text


@on_sqlite
def test_bars_share_one_scale_in_any_locale(root, settings):
    settings.LANGUAGE_CODE = "de"
    run = started(flows.doze.s([1_000, 3_000]))
    advance(1_000)
    advance(3_000)

    page = root.open(url(run))

    bars = re.findall(r'<rect x="([\d.]+)%" width="([\d.]+)%"', page.html)
    assert [(round(float(x)), round(float(width))) for x, width in bars] == [(0, 25), (25, 75)]
    assert "50 min" in page.text


def test_a_start_step_and_its_run_link_to_each_other(root, task):
    def hand_over():
        durable_agent.start(gather.s("Hi"))

    run = started(task(WorkflowTask, hand_over).s())
    other = Run.objects.get(origin_id=run.pk)

    assert url(other) in root.open(url(run)).links
    assert url(other) in root.open(url(run.steps.get())).links
    assert url(run) in root.open(url(other)).links


@on_sqlite
def test_parts_with_permissions_of_their_own_are_left_out(visitor, in_doubt):
    run = in_doubt().run

    text = told(visitor("view_run").open(url(run)))

    assert "deliver unknown" in text
    assert not any(part in text for part in ("Review of", "reviewer", "attempt 1", "Receipts"))


def grow(run, steps, children):
    """Copies of its first step and of its first child."""
    step, child = run.steps.first(), run.children.get(place=0)
    made = run.steps.count()

    def copy(row, **fields):
        same = {f.attname: getattr(row, f.attname) for f in row._meta.fields if not f.primary_key}
        return type(row)(**{**same, **fields})

    def turn(n):
        at = step.updated_at - timedelta(seconds=n)
        return copy(step, position=n, name=f"turn#{n}", updated_at=at)

    Step.objects.bulk_create(map(turn, range(made, made + steps)))
    Run.objects.bulk_create(copy(child, place=9, key_hash=None) for _ in range(children))


def test_a_long_and_wide_run_is_paged_at_a_fixed_cost(root, database, task):
    def job():
        flows.think(0)
        durable_agent.parallel([flows.think.s(1), flows.listen.s()])

    run, costs = started(task(WorkflowTask, job).s()), []
    for steps, children in ((98, 20), (900, 580)):
        grow(run, steps, children)
        with CaptureQueriesContext(connections[database]) as queries:
            page = root.open(url(run))
        costs.append(len(queries))

    assert costs[0] == costs[1]
    assert "The latest 50 of 1,000." in page.text
    assert "parallel pending fan-out to child runs" in page.text
    assert "601 completed 1 waiting 2. listen waiting event" in page.text
    assert "The run started" not in page.text
    earliest = told(root.open(url(run), timeline="9" * 30))
    assert ("turn#999 " in earliest, "The run started" in earliest) == (True, True)
    assert "The latest 50" in root.open(url(run), timeline="nonsense").text


@on_sqlite
def test_what_happens_after_the_end_follows_it(root):
    run = started(gather.s("Hi"))
    advance(60)
    api.erase(run, user=root.user)
    drain()

    text = told(root.open(url(run)))

    assert text.index("The run ended") < text.index("admin erased the run's payloads")


@on_sqlite
def test_lengths_of_time_are_short_to_read():
    seconds = [0, 0.0124, 0.9996, 59.96, 61, 3_600, 3_601, 7_500, 90_000]
    shown = ["0 ms", "12 ms", "1.0 s", "1 min", "1 min 1 s", "1 h", "1 h", "2 h 5 min", "1 d 1 h"]
    assert list(map(duration, seconds)) == shown
