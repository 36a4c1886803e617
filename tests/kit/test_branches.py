"""Steps that run at once share the test's connection, and are crashed like any others."""

import asyncio

import pytest
from asgiref.sync import sync_to_async
from django.db import IntegrityError, transaction

from durable_agent import (
    Backoff,
    PaidTask,
    Rejected,
    SendTask,
    StepTask,
    WorkflowTask,
    approval,
    start,
)
from tests.site.models import Note
from tests.support.provider import provider


def test_bodies_overlap_and_see_the_tests_rows_and_keep_their_transactions_apart(durable, task):
    first, meet = Note.objects.create(text="first"), asyncio.Barrier(4)

    def write(number):
        with transaction.atomic():
            Note.objects.create(text=number)
            if number == 2:
                Note.objects.create(pk=first.pk)

    async def work(number: int) -> str:
        text = (await Note.objects.aget(pk=first.pk)).text
        await asyncio.wait_for(meet.wait(), 10)
        await sync_to_async(write)(number)
        return text

    work = task(StepTask, work, retries=Backoff(attempts=1))

    async def four():
        results = await asyncio.gather(*map(work, range(4)), return_exceptions=True)
        return [isinstance(one, IntegrityError) or one for one in results]

    run = start(task(WorkflowTask, four).s())
    durable.drain()
    run.refresh_from_db()
    assert run.result == ["first", "first", True, "first"]
    assert sorted(Note.objects.values_list("text", flat=True)) == ["0", "1", "3", "first"]


def test_a_stubs_results_go_to_the_calls_in_their_order(durable, task):
    async def ask(text: str) -> int: ...

    ask = task(PaidTask, ask)

    async def many():
        return await asyncio.gather(*map(ask, "abcdefgh"))

    durable.stub(ask, list(range(8)))
    run = start(task(WorkflowTask, many).s())
    durable.drain()
    run.refresh_from_db()
    assert run.result == list(range(8))


@pytest.mark.parametrize("kind", [SendTask, StepTask])
@pytest.mark.slow
def test_check_crashes_passes_for_branches_unless_an_effect_is_outside_the_ledger(
    durable, task, kind
):
    async def ask(text: str) -> str:
        provider.call("ask", text)
        await asyncio.sleep(0.02 if text == "a" else 0)
        return text.upper()

    async def mail(text: str) -> str:
        provider.call("mail", text)
        await asyncio.sleep(0.01)
        return f"mail-{text}"

    ask = task(PaidTask, ask)
    mail = task(kind, mail, **({"review": None} if kind is SendTask else {}))

    async def both():
        async def branch(name):
            return await mail(await ask(name))

        return await asyncio.gather(branch("a"), branch("b"))

    both = task(WorkflowTask, both)

    def check():
        return durable.check_crashes(
            lambda: start(both.s()),
            effects=lambda: [sorted(provider.received[name]) for name in ("ask", "mail")],
            reset=provider.reset,
        )

    if kind is SendTask:
        assert check().needed_a_person
    else:
        with pytest.raises(pytest.fail.Exception, match="changes the outcome"):
            check()


def test_open_approvals_are_answered_in_any_order(durable, task, admin_user):
    async def three():
        asked = (approval(name, title=name) for name in "abc")
        answers = await asyncio.gather(*asked, return_exceptions=True)
        return [isinstance(one, Rejected) or one for one in answers]

    run = start(task(WorkflowTask, three).s())
    durable.drain()
    durable.reject(run.approvals.get(title="b"), admin_user)
    durable.approve(run.approvals.get(title="c"), admin_user)
    assert durable.approve(run, admin_user).result == ["a", True, "c"]
