"""The kit fails on a side effect in a workflow's own function, and on nothing that is harmless."""

import asyncio
import logging
import socket
import threading
from contextlib import suppress
from logging.handlers import SysLogHandler

import httpx
import pytest
import sentry_sdk
import uvicorn
from agents import RunConfig, Runner
from agents.mcp import MCPServerStreamableHttp
from celery import Task, signals
from django.core import mail
from django.db import connections
from django.utils.log import AdminEmailHandler
from fastmcp import FastMCP
from openai import OpenAI
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter
from pydantic_ai import Agent
from pydantic_ai.mcp import MCPToolset

from durable_agent import PaidTask, StepTask, WorkflowTask, sleep, start
from durable_agent.integrations import openai_agents
from durable_agent.integrations.pydantic_ai import durable as wrap
from tests.conftest import on_sqlite
from tests.integrations.conftest import server
from tests.integrations.openai_agents.desk import clerk
from tests.integrations.pydantic_ai.script import calling
from tests.site.models import Note
from tests.support.model_server import Reply
from tests.workflows.test_side_effects import QUESTION, index, marked_line, texts

__all__ = ["server"]


@pytest.fixture
def finish(durable, task):
    def finish(function, base=WorkflowTask):
        run = start(task(base, function).s())
        durable.advance(10)
        run.refresh_from_db()
        return run

    return finish


@pytest.fixture
def refused(finish):
    def refused(function, what):
        with pytest.raises(pytest.fail.Exception, match=f"tried to {what}") as failure:
            finish(function)
        assert marked_line(function) in str(failure.value)

    return refused


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


def test_a_write_or_an_enqueue_fails_the_test(refused, task):
    plain = task(Task, texts)
    Note.objects.create(text="old")

    def deletes():
        with suppress(BaseException):
            Note.objects.all().delete()  # Here.

    async def creates():
        await Note.objects.acreate(text="new")  # Here.

    def enqueues():
        index.enqueue(1)  # Here.

    def delays():
        plain.delay()  # Here.

    refused(deletes, "write to the table site_note")
    refused(creates, "write to the table site_note")
    refused(enqueues, "enqueue")
    refused(delays, "enqueue test.texts")
    assert texts() == ["old"]


def test_any_connection_fails_the_test_before_it_is_made(refused, listener):
    address = listener.getsockname()

    def connects():
        socket.create_connection(address)  # Here.

    async def connects_async():
        await asyncio.open_connection(*address)  # Here.

    async def gets():
        async with httpx.AsyncClient() as client:
            await client.get(f"http://127.0.0.1:{address[1]}")  # Here.

    for function in (connects, connects_async, gets):
        refused(function, f"connect to 127.0.0.1:{address[1]}")
    with pytest.raises(BlockingIOError):
        listener.accept()


def test_a_connection_that_was_kept_alive_fails_the_test(refused, listener):
    def reuses():
        kept.sendall(b"INCR visits")  # Here.

    with socket.create_connection(listener.getsockname()) as kept:
        refused(reuses, "use a connection to 127.0.0.1")
    with listener.accept()[0] as peer:
        assert peer.recv(20) == b""


def test_a_client_that_a_step_has_used_is_refused_outside_it(refused, task, server):
    server.script = lambda request: Reply("Hi.", headers={"Connection": None})
    client = OpenAI()

    def ask() -> None:
        client.chat.completions.create(**QUESTION)

    paid = task(PaidTask, ask)

    def twice():
        paid()
        client.chat.completions.create(**QUESTION)  # Here.

    refused(twice, "send a POST request")
    assert len(server.requests) == 1


@pytest.mark.parametrize("is_async", [False, True])
def test_an_agent_that_is_not_wrapped_pays_nothing(refused, server, is_async):
    agent = Agent("openai-chat:gpt-4o")

    def converse():
        agent.run_sync("Hello")  # Here.

    async def converse_async():
        await agent.run("Hello")  # Here.

    refused(converse_async if is_async else converse, "send a POST request")
    assert not server.requests


def test_a_read_may_have_to_connect(anywhere, finish):
    def count():
        try:
            return Note.objects.count()
        finally:
            connections.close_all()

    async def reads():
        return await asyncio.to_thread(count)  # It also wakes the loop through its own socket.

    assert finish(reads).result == 0


def test_handlers_receivers_and_a_base_class_may_write(finish):
    def note(text):
        Note.objects.create(text=text)

    class Audited(WorkflowTask):
        def __call__(self):
            note("call")
            return super().__call__()

        def before_start(self, *_):
            note("before_start")

        def on_success(self, *_):
            note("on_success")

    def receiver(signal, **_):
        note(signal.name)

    def waits():
        sleep(1)

    def writes():
        note("own")

    for signal in (signals.task_prerun, signals.task_postrun):
        signal.connect(receiver)
    try:
        assert finish(waits, Audited).state == "completed"
    finally:
        for signal in (signals.task_prerun, signals.task_postrun):
            signal.disconnect(receiver)
    assert set(texts()) == {"call", "before_start", "on_success", "task_prerun", "task_postrun"}
    with pytest.raises(pytest.fail.Exception, match="outside a step"):
        finish(writes, Audited)


def test_logs_and_traces_are_exported(finish, listener, settings):
    settings.ADMINS = [("Ada", "ada@example.com")]
    log = logging.Logger("shop")
    tracing = TracerProvider(shutdown_on_exit=False)

    class ToTheDatabase(SpanExporter):
        def export(self, spans):
            Note.objects.create(text=spans[0].name)

    class AtOnce(sentry_sdk.transport.Transport):
        def capture_envelope(self, envelope):
            Note.objects.create(text="sentry")

    def reports():
        with tracing.get_tracer("shop").start_as_current_span("span"):
            log.error("Out of stock.")
        sentry.capture_event({"message": "Out of stock."})

    sentry = sentry_sdk.Client("http://k@127.0.0.1/1", transport=AtOnce, default_integrations=False)
    tracing.add_span_processor(SimpleSpanProcessor(ToTheDatabase()))
    log.addHandler(AdminEmailHandler())
    log.addHandler(syslog := SysLogHandler(listener.getsockname(), socktype=socket.SOCK_STREAM))
    assert finish(reports).state == "completed"
    syslog.close()
    with listener.accept()[0] as peer:
        assert b"Out of stock." in peer.recv(100)
    assert (len(mail.outbox), texts()) == (1, ["span", "sentry"])


def save() -> str:
    try:
        return Note.objects.create(text="saved").text
    finally:
        connections.close_all()


@pytest.fixture
def shop(server, listener):
    """The URL of an MCP server, whose tool the model calls."""
    server.script = calling(("save", {}))
    web = uvicorn.Server(uvicorn.Config(FastMCP("shop", tools=[save]).http_app(), log_config=None))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    thread = threading.Thread(target=web.run, args=[[listener]])
    thread.start()
    yield url
    web.should_exit = True
    thread.join()


@on_sqlite
@pytest.mark.parametrize("over_http", [False, True])
def test_pydantic_ai_may_open_an_mcp_session(database, finish, shop, over_http):
    toolset = MCPToolset(shop if over_http else FastMCP("shop", tools=[save]))
    agent = Agent("openai-chat:gpt-4o", name="clerk", toolsets=[toolset])
    agent = wrap(agent, tools={"save": StepTask})

    async def converse():
        output = (await agent.run("Save it.")).output
        await sleep(1)
        return output

    assert (finish(converse).result, texts()) == ("saved", ["saved"])


@on_sqlite
def test_the_agents_sdk_may_open_an_mcp_session(database, finish, shop):
    async def converse():
        async with MCPServerStreamableHttp({"url": shop}) as session:
            agent = openai_agents.durable(clerk(mcp_servers=[session]), tools={"save": StepTask})
            config = RunConfig(tracing_disabled=True)
            await Runner.run(agent, "Save it.", run_config=config)
        await sleep(1)

    assert (finish(converse).state, texts()) == ("completed", ["saved"])
