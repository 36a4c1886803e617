import itertools
import time

import pytest
from celery import Task, signals
from django.db import connection, transaction

from durable_agent import (
    Absent,
    Found,
    NotSent,
    PaidTask,
    ProviderKey,
    SendTask,
    StepTask,
    current,
    notify,
    parallel,
    start,
    wait_for,
)
from durable_agent.models import Run
from tests.site.models import Note
from tests.site.tasks import draft, main_job
from tests.support.provider import provider


def fails(match):
    return pytest.raises(pytest.fail.Exception, match=f"(?s){match}")


def echo(value: int) -> int:
    return value


def post() -> str:
    provider.call("post", current().idempotency_key)
    return "post-1"


def honest():
    is_there = current().idempotency_key in provider.received["post"]
    return Found("post-1", "post-1") if is_there else Absent()


def count_up():
    note = Note.objects.get()
    Note.objects.update(text=int(note.text) + 1)


@pytest.mark.slow
def test_the_main_job_is_sound_and_its_unknowns_are_reported(durable, reviewer, configure):
    def scenario():
        durable.enable_sending()
        return durable.approve(start(main_job()), reviewer)

    configure(SEND_ENABLED=False)
    durable.stub(draft, [{"to": "ada@example.com", "body": "Hello"}])
    report = durable.check_crashes(
        scenario, effects=lambda: provider.count("deliver"), reset=provider.reset
    )
    bodies = {
        f"{side} the body of {step}"
        for side in ("before", "after")
        for step in ("gather", "draft", "deliver")
    }
    assert bodies < set(report.points)
    assert bodies - set(report.needed_a_person) == {one for one in bodies if "gather" in one}
    assert not Run.objects.exists()
    assert durable.approve(start(main_job()), reviewer).reason == "sending_closed"


@pytest.mark.slow
def test_a_stubs_list_stays_in_step_with_retries(durable, task):
    paid = task(PaidTask, echo)

    def scenario():
        start(paid.s(0))
        durable.advance(10)

    durable.stub(paid, [NotSent, 1])
    assert durable.check_crashes(scenario).points.count("after the body of test.echo") == 2


def test_an_async_workflow_with_an_event_and_a_child(durable, task, workflow):
    step = task(StepTask, echo)

    @workflow
    async def agent() -> list[int]:
        return await parallel([step.s(await wait_for("number"))])

    def scenario():
        notify(run := start(agent.s()), "number", 2)
        return run

    durable.stub(step, [3])
    report = durable.check_crashes(scenario)
    assert "after the body of test.echo" in report.points
    assert not report.needed_a_person


def test_an_atomic_counter_passes(anywhere, durable, task):
    Note.objects.using(anywhere).create(text="0")
    report = durable.check_crashes(task(StepTask, count_up, atomic=True).s())
    assert [point.partition(" (")[0] for point in report.points] == [
        "before the body of test.count_up",
        "after the body of test.count_up",
        *(f"{side} store write {n}" for n in (1, 2, 3) for side in ("before", "after")),
    ]
    assert Note.objects.get().text == "0"


def test_a_counter_that_is_not_atomic_is_caught(anywhere, durable, task):
    Note.objects.using(anywhere).create(text="0")
    signature = task(StepTask, count_up).s()
    with fails("after the body of test.count_up.*Note.text: has '2' in place of '1'.*only=2"):
        durable.check_crashes(signature)
    assert durable.check_crashes(signature, only=1).points == ["before the body of test.count_up"]


def test_an_effect_in_a_free_step_is_caught_by_the_users_count(durable, task):
    with fails(r"after the body of test.post.*effects\(\): 2, not 1"):
        durable.check_crashes(
            task(StepTask, post).s(), effects=lambda: provider.count("post"), reset=provider.reset
        )


def test_a_commit_hook_that_a_crash_loses_is_caught(durable, task):
    def hooked():
        transaction.on_commit(post)

    with fails(r"after store write 1.*effects\(\): 0, not 1"):
        durable.check_crashes(
            task(StepTask, hooked, atomic=True).s(),
            effects=lambda: provider.count("post"),
            reset=provider.reset,
        )


@pytest.mark.parametrize(
    ("base", "contract"),
    [
        (SendTask, {"review": None, "lookup": honest}),
        (SendTask, {"review": None, "provider_key": ProviderKey("posts", 86_400)}),
        (PaidTask, {"repeat_unknown": 1}),
    ],
)
def test_a_contract_needs_no_person(durable, task, base, contract):
    report = durable.check_crashes(task(base, post, **contract).s())
    assert "after the body of test.post" in report.points
    assert not report.needed_a_person


@pytest.mark.parametrize(
    ("answer", "finding"),
    [
        (Absent(), "after the body of test.post.*took effect 2 times: its lookup"),
        (Found("post-1", "post-1"), "operations that took effect: {}, not {'test.post': 1}"),
    ],
)
def test_a_lookup_that_lies_is_caught(durable, task, answer, finding):
    with fails(finding):
        durable.check_crashes(task(SendTask, post, review=None, lookup=lambda: answer).s())


def test_a_workflow_that_reads_the_clock_is_caught(durable, task, workflow):
    step = task(StepTask, echo)

    @workflow
    def hasty():
        step(time.time_ns())

    with fails(r"after store write 1.*blocked \(input_changed\).*another value for value"):
        durable.check_crashes(hasty.s())


def test_a_plain_task_in_a_chain_is_resumed_and_reported(durable, task):
    plain = task(Task, echo, name="test.plain")
    report = durable.check_crashes(task(StepTask, echo).s(1) | plain.s())
    assert "after the body of test.plain" in report.needed_a_person


def test_a_scenario_that_cannot_be_judged_is_refused(durable, task):
    numbers, step = itertools.count(), task(StepTask, echo)
    with fails("ends differently each time.*the result: 1, not 0"):
        durable.check_crashes(lambda: start(step.s(next(numbers))))
    with fails("nothing to do"):
        durable.check_crashes(lambda: None)
    with pytest.raises(ValueError, match="only=99 is not a crash point"):
        durable.check_crashes(step.s(1), only=99)


def test_a_failure_in_the_scenario_names_the_crash_point(durable, task):
    step = task(StepTask, echo)

    def scenario():
        start(step.s(1))
        durable.drain()
        assert len(durable.calls(step)) == 1

    with fails("after the body of test.echo.*the scenario raised AssertionError"):
        durable.check_crashes(scenario)


def test_each_commit_and_each_body_has_a_point_on_both_sides(durable, task):
    def note(execute, sql, *more):
        """A worker sets `last_commit` once in each of its commits."""
        commits[-1] += sql.startswith("UPDATE") and '"last_commit" =' in sql.split("WHERE")[0]
        return execute(sql, *more)

    commits = [0]
    chain = task(StepTask, echo).s(1) | task(PaidTask, echo, name="paid").s()
    with connection.execute_wrapper(note):
        points = durable.check_crashes(chain, reset=lambda: commits.append(0)).points
    before = [point.removeprefix("before ") for point in points[0::2]]
    assert before == [point.removeprefix("after ") for point in points[1::2]]
    bodies = [point for point in before if point.startswith("the body")]
    assert bodies == ["the body of test.echo", "the body of paid"]
    assert len(before) - len(bodies) >= commits[1] >= 2


def test_a_worker_sends_no_signal_wherever_it_dies(durable, task):
    def note(state, **_):
        states.append(state)

    states = []
    chain = task(StepTask, echo).s(1) | task(PaidTask, echo, name="paid").s()
    signals.task_postrun.connect(note)
    try:
        durable.check_crashes(chain)
    finally:
        signals.task_postrun.disconnect(note)
    assert set(states) == {"SUCCESS"}  # One that was cut short would have no state.


def test_a_durable_transaction_is_allowed_in_a_round(anywhere, durable, task):
    def write():
        with transaction.atomic(anywhere, durable=True):
            return 1

    def scenario():
        return start(step.s()), write()

    step = task(StepTask, write)
    assert durable.check_crashes(scenario, only=1).points
