"""`@StepTask.task` and its kin at run time. `sample.py` has what type checkers make of them."""

import asyncio
from functools import wraps

import pytest
from django.core.exceptions import ImproperlyConfigured
from pydantic import BaseModel

from durable_agent import (
    InvalidValue,
    PaidTask,
    SendTask,
    StepTask,
    TypedTask,
    Unsupported,
    WorkflowTask,
    aapproval,
    start,
    typed,
)
from durable_agent.celery.options.reading import _OPTIONS
from tests.canvas.rows import TASK
from tests.canvas.test_tables import documented
from tests.conftest import on_sqlite
from tests.site.models import Note
from tests.support.world import approved, started


class Billing(StepTask):
    team = "billing"


@StepTask.task
def double(number: int) -> int:
    return 2 * number


@Billing.task(bind=True, team="refunds")
async def label(self, number: int) -> str:
    return f"{self.team} {number}"


@on_sqlite
def test_both_spellings_make_durable_tasks(database):
    run = started(double.s("4") | label.s())

    assert (run.task, run.result) == (f"{__name__}.double", "refunds 8")
    assert isinstance(label, Billing)
    assert TypedTask[[int], str].__args__ == ((int,), str)


def test_what_is_no_option_is_refused():
    with pytest.raises(ImproperlyConfigured, match="StepTask is the base"):
        StepTask.task(base=SendTask)
    with pytest.raises(ImproperlyConfigured, match="Give options as keywords"):
        StepTask.task("desk.gather")


@pytest.mark.parametrize(
    ("base", "declared"),
    [
        (StepTask, typed.StepOptions),
        (PaidTask, typed.PaidOptions),
        (SendTask, typed.SendOptions),
        (WorkflowTask, typed.WorkflowOptions),
    ],
)
def test_type_checkers_know_the_durable_options_of_each_kind(base, declared):
    taken = {name for name, (kinds, _) in _OPTIONS.items() if base.step_kind in kinds}

    assert declared.__optional_keys__ & _OPTIONS.keys() == taken


def test_type_checkers_know_each_option_of_celerys_that_works():
    rows = {name for table, name, status in documented() if (table, status) == (TASK, "Works")}

    assert rows - typed.StepOptions.__optional_keys__ == {"base", "bind"}


@on_sqlite
def test_call_and_acall_take_the_steps_that_a_plain_call_does(database, task, reviewer):
    def plain():
        return [label.call(double.call(1)), label.named("again").call(number=3)]

    async def concurrent():
        with pytest.raises(Unsupported, match="Await acall"):
            double.call(1)
        both = await asyncio.gather(double.acall(1), label.named("again").acall(3))
        return await aapproval(both, title="Both")

    first = started(task(WorkflowTask, plain).s())
    second = approved(started(task(WorkflowTask, concurrent).s()), reviewer)

    assert (first.result, second.result) == (["refunds 2", "refunds 3"], [2, "refunds 3"])
    assert {step.name for step in first.steps.all()} >= {double.name, label.name, "again"}
    assert {step.name for step in second.steps.all()} >= {double.name, "again", "approval"}


def test_outside_a_workflow_they_call_a_free_step_and_refuse_a_send(task):
    def send():
        raise AssertionError

    assert (double.call(1), label.call(1)) == (2, "refunds 1")
    assert (asyncio.run(double.acall(1)), asyncio.run(label.acall(1))) == (2, "refunds 1")
    with pytest.raises(Unsupported, match="around the ledger"):
        asyncio.run(task(SendTask, send).acall())


class Customer(BaseModel):
    name: str


class Loading:
    def __call__(self, *args, **kwargs):
        note = Note.objects.get(pk=args[0])
        return super().__call__(note, *args[1:], **kwargs).pk


def loading(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(Note.objects.get(pk=args[0]), *args[1:], **kwargs).pk

    return wrapper


@on_sqlite
@pytest.mark.parametrize("base", [StepTask, PaidTask, WorkflowTask])
@pytest.mark.parametrize("wrapper", ["base class", "decorator"])
def test_a_wrapper_may_turn_ids_into_rows_and_back(database, task, base, wrapper):
    note, seen = Note.objects.create(text="Hello"), []

    def read(note: Note, customer: Customer) -> Note:
        seen.append((note, customer))
        return note

    if wrapper == "decorator":
        read = task(base, loading(read))
    else:
        read = task(type("Base", (Loading, base), {}), read)

    assert started(read.s(note.pk, {"name": "Ada"})).result == note.pk
    assert seen == [(note, Customer(name="Ada"))]
    with pytest.raises(InvalidValue, match="'customer'"):
        start(read.s(note.pk, "Ada"))


@on_sqlite
def test_a_wrappers_own_signature_says_what_callers_give(database, task):
    class WithCustomer(StepTask):
        def __call__(self, customer_id: int):
            return super().__call__(Customer(name=f"Number {customer_id}"))

    def greet(customer: Customer) -> str:
        return customer.name

    assert started(task(WithCustomer, greet).s("7")).result == "Number 7"
    with pytest.raises(InvalidValue, match="valid integer"):
        start(task(WithCustomer, greet).s("Ada"))
    with pytest.raises(InvalidValue, match="cannot take"):
        start(task(WithCustomer, greet).s(customer_id=7))
    assert started(task(WithCustomer, greet, typing=False).s(customer_id=7)).result == "Number 7"


@on_sqlite
def test_so_may_before_start_but_without_a_wrapper_an_id_is_no_row(database, task):
    class Loads(StepTask):
        def before_start(self, task_id, args, kwargs):
            kwargs["notes"] = list(Note.objects.filter(pk__in=kwargs["notes"]))

    def read(notes: list[Note]) -> str:
        return notes[0].text

    ids = [Note.objects.create(text="Hello").pk]

    assert started(task(Loads, read).s(notes=ids)).result == "Hello"
    with pytest.raises(InvalidValue, match="instance of Note"):
        start(task(StepTask, read).s(notes=ids))
