"""An option that nothing would read is refused where the task is defined."""

import pytest
from celery import Celery
from django.core.exceptions import ImproperlyConfigured

from durable_agent import Backoff, PaidTask, Review, SendTask, StepTask, WorkflowTask
from durable_agent.senders import EmailTask
from tests.canvas.rows import TASK, refused
from tests.site import app as site

TWO = Review(quorum=2)


def body():
    pass


@pytest.fixture
def annotated():
    """Defines a task in an app of its own, which has these `task_annotations`."""

    def define(annotations, base, **options):
        app = Celery(set_as_current=False, task_annotations=annotations)
        return app.task(body, name="work", base=base, shared=False, lazy=False, **options)

    return define


@refused(TASK, "An option that no class declares")
@pytest.mark.parametrize(
    ("base", "name", "value", "advice"),
    [
        (SendTask, "reviews", TWO, "Did you mean review="),
        (SendTask, "approval", TWO, "Did you mean review="),
        (SendTask, "precondtion", body, "Did you mean precondition="),
        (EmailTask, "verfy", body, "Did you mean verify="),
        (PaidTask, "timout", 5, "Did you mean timeout="),
        (StepTask, "auto_retry_for", [OSError], "Did you mean autoretry_for="),
        (StepTask, "on_failur", body, "Did you mean on_failure="),
        (WorkflowTask, "dead_line", 5, "Did you mean deadline="),
        (SendTask, "xyzzy", 1, "Remove it"),
    ],
)
def test_an_unknown_keyword_is_refused_with_the_nearest(task, base, name, value, advice):
    with pytest.raises(ImproperlyConfigured, match=f"test.body sets {name}=, .*{advice}"):
        task(base, body, **{name: value})


def test_a_keyword_that_a_base_class_or_a_mixin_declares_is_accepted(task):
    class Owned:
        team: str

    class Once(Owned, StepTask):
        once = None

    step = task(Once, body, once={"graceful": True}, team="billing")
    assert (step.once, step.team) == ({"graceful": True}, "billing")


@pytest.mark.parametrize(
    ("name", "value", "meant"),
    [
        ("reviews", TWO, "review"),
        ("approval", TWO, "review"),
        ("backoff", Backoff(attempts=1), "retries"),
        ("reveiw", staticmethod(body), "review"),
        ("precondtion", lambda self: True, "precondition"),
        ("preconditions", [body], "precondition"),
        ("timout", 5, "timeout"),
        ("max_retires", 0, "max_retries"),
        ("soft_timelimit", 5, "soft_time_limit"),
    ],
)
def test_a_misspelt_attribute_of_a_base_class_is_refused(task, name, value, meant):
    misspelt = type("Refund", (SendTask,), {name: value})
    with pytest.raises(ImproperlyConfigured, match=f"Refund, .* sets {name}, .* mean {meant}\\?"):
        task(type("Urgent", (misspelt,), {}), body)


def test_a_class_keeps_attributes_of_its_own(task):
    class Refund(SendTask):
        STRICT = TWO
        keys = ["live", "test"]
        timeouts = {"connect": 1}
        channel_id = "C1"
        store = dict
        error = ValueError
        scorer = None
        retries = Backoff(attempts=2)
        patient = Backoff(attempts=9)

        def reviewer(self):
            return "ada"

    assert task(Refund, body).reviewer() == "ada"


def test_a_class_based_task_is_checked_when_it_is_registered():
    class Refund(SendTask):
        name = "test.refund"
        reviews = TWO

        def run(self):
            pass

    try:
        with pytest.raises(ImproperlyConfigured, match="Did you mean review"):
            site.register_task(Refund())
    finally:
        del site.tasks[Refund.name]


def test_one_with_no_name_is_checked_when_it_is_bound():
    class Refund(SendTask):
        reviews = TWO

        def run(self):
            pass

    with pytest.raises(ImproperlyConfigured, match="Did you mean review"):
        Refund.bind(site)


def test_an_option_that_is_set_on_the_instance_is_refused(task):
    class Refund(SendTask):
        def __init__(self):
            self.key = "an API key, which could be no option"
            self.review = TWO

    with pytest.raises(ImproperlyConfigured, match=r"sets self\.review, but"):
        task(Refund, body)


@pytest.mark.parametrize("target", ["work", "*"])
def test_a_misspelt_annotation_is_refused(annotated, target):
    with pytest.raises(ImproperlyConfigured, match="Did you mean review"):
        annotated({target: {"reviews": TWO}}, SendTask)


def test_an_annotation_for_every_task_may_be_meant_for_others(annotated):
    for_all = {"team": "billing", "max_retries": 7, "retry_kwargs": {"countdown": 1}}
    assert annotated({"*": for_all}, WorkflowTask).team == "billing"
    with pytest.raises(ImproperlyConfigured, match="sets team="):
        annotated({"work": for_all}, WorkflowTask)
