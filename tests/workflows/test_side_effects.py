"""A worker refuses a side effect in a workflow's own function, and holds the run for a deploy."""

import asyncio
import inspect
import logging
import smtplib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from urllib.error import HTTPError
from urllib.request import urlopen

import aiohttp
import django_tasks
import httpx
import pytest
import requests
from celery import Task
from celery.result import AsyncResult
from django.core import mail
from django.core.management import CommandError, call_command
from django.db import connection, connections
from openai import AsyncOpenAI, OpenAI

from durable_agent import Conflict, StepTask, approval, approve, notify, sleep, wait_for
from tests.conftest import on_postgresql
from tests.integrations.conftest import server
from tests.senders.server import Server
from tests.site.models import Note
from tests.support.provider import provider
from tests.support.world import advance, drain, fresh, pending, started

__all__ = ["server"]

pytestmark = pytest.mark.usefixtures("database")

QUESTION = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]}


@django_tasks.task
def index(document: int) -> None:
    provider.call("index", document)


def marked_line(function):
    """The place of the line that ends in `# Here.`, as a refusal gives it."""
    lines, first = inspect.getsourcelines(function)
    offset = next(n for n, line in enumerate(lines) if line.rstrip().endswith("# Here."))
    return f"at {inspect.getsourcefile(function)}:{first + offset}."


def assert_held(run, what, function=None):
    assert (run.state, run.reason) == ("waiting", "held"), run.detail
    assert f"tried to {what} outside a step" in run.detail
    assert function is None or marked_line(function) in run.detail


def texts():
    return list(Note.objects.values_list("text", flat=True))


def test_no_write_of_the_orm_is_made_and_every_read_is(workflow):
    Note.objects.create(text="old")
    writes = [
        lambda: Note.objects.create(text="new"),
        lambda: Note.objects.bulk_create([Note(text="new")]),
        lambda: Note.objects.update(text="new"),
        lambda: Note.objects.all().delete(),
        lambda: Note.objects.get_or_create(text="new"),
    ]

    @workflow
    def edit(which: int):
        Note.objects.get_or_create(text="old")
        provider.call("read")
        writes[which]()

    for which in range(len(writes)):
        assert_held(started(edit.s(which)), "write to the table site_note")
    assert (texts(), provider.count("read")) == (["old"], len(writes))


@on_postgresql
@pytest.mark.parametrize(
    ("sql", "is_write"),
    [
        ("/* traced */ -- and noted\n update site_note set text = 'new'", True),
        ("WITH a AS (SELECT 'new') INSERT INTO site_note (text) SELECT * FROM a", True),
        ("WITH a AS (SELECT '(DELETE FROM it; DROP TABLE it') SELECT * FROM a", False),
        ("SELECT REPLACE(text, 'a', 'b') FROM site_note", False),
    ],
)
def test_raw_sql_is_told_apart(workflow, sql, is_write):
    @workflow
    def raw():
        connection.cursor().execute(sql)

    assert started(raw.s()).state == ("waiting" if is_write else "completed")


@on_postgresql
def test_the_function_is_watched_while_one_of_its_steps_runs(workflow, task):
    begun, tried = asyncio.Event(), asyncio.Event()

    async def slow():
        begun.set()
        await tried.wait()

    step = task(StepTask, slow)

    async def write():
        await begun.wait()
        try:
            mail.send_mail("Hello", "", None, ["ada@example.com"])  # Here.
        finally:
            tried.set()

    @workflow
    async def both():
        await asyncio.gather(step(), write())

    assert_held(started(both.s()), "send mail", write)
    assert not mail.outbox


@on_postgresql
@pytest.mark.parametrize("carries_context", [True, False])
def test_a_pools_thread_is_watched(workflow, carries_context):
    def tool():
        try:
            Note.objects.create(text="new")  # Here.
        finally:
            connections.close_all()

    @workflow
    def graph():
        with ThreadPoolExecutor() as pool:  # Nobody looks at the job's result.
            pool.submit(*[copy_context().run] * carries_context, tool)

    assert_held(started(graph.s()), "write to the table site_note", tool)
    assert not texts()


@on_postgresql
def test_a_refusal_cannot_be_swallowed(workflow, post_at_once):
    @workflow
    def stubborn():
        for _ in range(3):
            with suppress(Exception):
                provider.call("try")
                Note.objects.create(text="new")

    @workflow
    def deaf():
        with suppress(BaseException):
            Note.objects.create(text="new")  # Here.
        with suppress(BaseException):
            post_at_once("Saved.")

    assert_held(started(stubborn.s()), "write to the table site_note")
    assert_held(started(deaf.s()), "write to the table site_note", deaf.run)
    assert (provider.count("try"), provider.count("post")) == (1, 0)


@on_postgresql
def test_nothing_is_enqueued(workflow, task):
    plain = task(Task, texts)

    @workflow
    def enqueues():
        index.enqueue(1)  # Here.

    @workflow
    async def enqueues_async():
        await index.aenqueue(1)  # Here.

    @workflow
    def delays():
        plain.delay()  # Here.

    for one in (enqueues, enqueues_async):
        assert_held(started(one.s()), f"enqueue {__name__}.index", one.run)
    assert_held(started(delays.s()), "enqueue test.texts", delays.run)
    assert provider.count("index") == 0


@on_postgresql
def test_no_mail_is_sent(workflow):
    @workflow
    def through_django():
        mail.send_mail("Hello", "", None, ["ada@example.com"], fail_silently=True)  # Here.

    @workflow
    def through_smtplib():
        with smtplib.SMTP("127.0.0.1", inbox.port, local_hostname="test") as smtp:
            smtp.sendmail("us@example.com", ["ada@example.com"], "Hello")  # Here.

    inbox = Server()
    inbox.start()
    try:
        for one in (through_django, through_smtplib):
            assert_held(started(one.s()), "send mail", one.run)
    finally:
        inbox.stop()
    assert (mail.outbox, inbox.stored) == ([], [])


@on_postgresql
def test_no_client_posts(workflow, server):
    url = f"{server.openai_url}/chat/completions"

    def with_openai():
        OpenAI(max_retries=5).chat.completions.create(**QUESTION)  # Here.

    async def with_async_openai():
        async with AsyncOpenAI(max_retries=5) as client:
            await client.chat.completions.create(**QUESTION)  # Here.

    def with_requests():
        requests.post(url, json=QUESTION)  # Here.

    def with_httpx():
        httpx.post(url, json=QUESTION)  # Here.

    async def with_async_httpx():
        async with httpx.AsyncClient() as client:
            await client.post(url, json=QUESTION)  # Here.

    async def with_aiohttp():
        async with aiohttp.ClientSession() as session:
            await session.post(url, json=QUESTION)  # Here.

    for function in (
        *(with_openai, with_async_openai, with_requests),
        *(with_httpx, with_async_httpx, with_aiohttp),
    ):
        run = started(workflow(function).s())
        assert_held(run, "send a POST request to 127.0.0.1", function)
    assert not server.requests


@on_postgresql
def test_a_request_that_only_reads_is_made(workflow, server):
    @workflow
    def reads():
        try:
            urlopen(server.openai_url)
        except HTTPError as answer:
            return answer.code

    assert started(reads.s()).result == 501


@on_postgresql
def test_progress_may_go_to_a_table(workflow):
    @workflow(bind=True)
    def long(self):
        self.update_state(state="PROGRESS")
        sleep(1)

    run = started(long.s())
    assert (run.reason, AsyncResult(run.result_id).state) == ("timer", "PROGRESS")


@on_postgresql
def test_a_run_in_flight_is_listed_and_held_and_goes_on_after_a_deploy(
    workflow, task, write, reviewer, caplog, capsys
):
    def save(text: str) -> None:
        Note.objects.create(text=text)

    def deploy(saves):
        @workflow
        def publish():
            saves(draft := write("Tides"))
            wait_for("go")
            return approval(draft, title="Publish")

        return publish

    run = started(deploy(len).s())
    deploy(save)
    with pytest.raises((CommandError, SystemExit)):
        call_command("durable", "check")
    assert "outside a step" in "".join(capsys.readouterr())

    notify(run, "go")
    drain()
    advance(16)
    assert_held(fresh(run), "write to the table site_note")
    assert [record.levelno for record in caplog.records].count(logging.ERROR) == 1

    deploy(task(StepTask, save))
    advance(16)
    assert (fresh(run).reason, texts(), provider.count("write")) == (
        "approval",
        ["Tides, draft 1"],
        1,
    )

    deploy(save)
    with pytest.raises(Conflict, match="outside a step"):
        approve(pending(run), user=reviewer, digest=pending(run).digest, edits={"content": "Other"})


@on_postgresql
def test_a_write_in_a_finally_block_does_not_shorten_a_wait(workflow):
    @workflow
    def tidy():
        try:
            sleep(100)
        finally:
            Note.objects.create(text="new")

    run = started(tidy.s())
    assert run.reason == "timer"
    advance(101)
    assert_held(fresh(run), "write to the table site_note")
    assert not texts()
