"""A line about a run that stops names the task, the step and the error's class, and no value."""

import pytest

from durable_agent import Backoff, SendTask, StepTask, WorkflowTask, notify, wait_for
from tests.conftest import on_postgresql
from tests.support.provider import Crash
from tests.support.world import advance, drain, started

pytestmark = [on_postgresql, pytest.mark.usefixtures("database")]

PERSONAL = "ada@example.com"


class Hiccup(Exception):
    pass


def deliver(address: str) -> None:
    raise Hiccup(address)


@pytest.fixture
def line_about(task, caplog):
    def run_in_a_workflow(body):
        def job(address: str):
            body(address)

        caplog.set_level("DEBUG", "durable_agent")
        run = started(task(WorkflowTask, job).s(PERSONAL))
        assert PERSONAL not in caplog.text
        [line] = [one for one in caplog.records if str(run.id) in one.getMessage()]
        return line.levelname, line.getMessage().removeprefix(f"Run {run.id} of test.job ")

    return run_in_a_workflow


@pytest.mark.parametrize(
    ("base", "options", "level", "what"),
    [
        (SendTask, {"review": None}, "WARNING", "is blocked (unknown_outcome)"),
        (StepTask, {}, "INFO", "is waiting (retry)"),
        (StepTask, {"retries": Backoff(attempts=1)}, "WARNING", "failed"),
    ],
)
def test_a_step_that_raises(task, line_about, base, options, level, what):
    said = line_about(task(base, deliver, **options).named("reply"))
    assert said == (level, f"{what} at step reply in task test.deliver, after Hiccup.")


def test_a_step_whose_input_has_changed(task, caplog):
    def greet(address: str) -> None:
        pass

    def deploy(address):
        def job():
            step.named("hello")(address)
            wait_for("go")

        return task(WorkflowTask, job)

    step = task(StepTask, greet)
    run = started(deploy("bo@example.com").s())
    deploy(PERSONAL)
    notify(run, "go")
    drain()

    where = "at step hello in task test.greet"
    assert caplog.messages[-1] == f"Run {run.id} of test.job is blocked (input_changed) {where}."


def test_a_workflow_that_raises(line_about):
    assert line_about(deliver) == ("WARNING", "failed at step test.job, after Hiccup.")


def test_the_name_of_an_event_may_be_a_users_value(line_about):
    assert line_about(wait_for) == ("INFO", "is waiting (event).")


def test_a_run_that_the_sweeper_blocks(task, provider, caplog):
    def post() -> None:
        provider.call("post")

    provider.after("post", Crash())
    run = started(task(SendTask, post, review=None).s())
    advance(3600)

    line = f"Run {run.id} of test.post is blocked (unknown_outcome) at step test.post."
    assert line in caplog.messages


def test_the_name_of_an_event_that_times_out_stays_out(task, caplog):
    def job(address: str):
        wait_for(f"reply:{address}", timeout=5)

    started(task(WorkflowTask, job).s(PERSONAL))
    advance(6)

    assert ("at step wait_for," in caplog.text, PERSONAL in caplog.text) == (True, False)
