"""What `celery/private.py` assumes of Celery and kombu, and that nothing else assumes as much."""

import ast
import re
import socket
from functools import partial
from inspect import signature
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from celery import Celery, Task, chain, current_app
from celery.apps import worker as workers_program
from celery.backends.redis import RedisBackend
from celery.concurrency import prefork
from celery.result import AsyncResult, denied_join_result
from celery.utils.dispatch import Signal
from celery.worker.control import Panel
from celery.worker.request import Request
from kombu.transport import redis, virtual

from durable_agent.celery import private

SOURCE = Path(private.__file__).parents[1]


@pytest.fixture
def app():
    with Celery(set_as_current=False, fixups=[]) as app:
        yield app


def define(app, **options):
    def add(a: int, b: int) -> int:
        return a + b

    return app.task(add, shared=False, lazy=False, **options)


def test_both_ways_to_write_a_chain_give_one_class(app):
    add = define(app)
    assert isinstance(add.s() | add.s(), private.Chain)
    assert isinstance(chain(add.s(), add.s()), private.Chain)


def test_an_app_is_current_for_a_block(app):
    with private.as_current_app(app):
        assert current_app.tasks is app.tasks
    assert current_app.tasks is not app.tasks


def test_a_pool_that_forbids_waiting_is_seen():
    assert not private.is_in_a_blocking_pool()
    with denied_join_result():
        assert private.is_in_a_blocking_pool()


def test_the_receivers_of_a_signal_are_those_of_its_sender():
    def receiver(**_): ...

    (signal := Signal(name="test")).connect(receiver, sender="one")
    assert private.receivers_of(signal, "one") == [receiver]
    assert private.receivers_of(signal, "other") == []


def test_a_task_is_looked_at_without_binding_it_or_finalizing_its_app(app):
    class Unbound(Task): ...

    add = define(app)
    assert (private.bound_app(Unbound()), private.bound_app(add)) == (None, app)
    assert private.registered_task(app, add.name) is add
    assert not app.finalized
    assert private.is_from_decorator(type(add))
    assert not private.is_from_decorator(Unbound)


@pytest.mark.parametrize("options", [{}, {"autoretry_for": [OSError]}])
def test_the_body_is_the_function_that_celery_calls(app, options):
    add = define(app, **options)
    name = private.body_attribute(add)
    assert not hasattr(getattr(add, name), "__wrapped__")
    setattr(add, name, lambda a, b: "replaced")
    assert add(1, 2) == "replaced"


def test_the_argument_checker_has_the_parameters_and_is_a_partial_if_bound(app):
    assert list(signature(private.argument_checker(define(app))).parameters) == ["a", "b"]
    assert isinstance(private.argument_checker(define(app, name="bound", bind=True)), partial)


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ({}, None),
        ({"pydantic_strict": True}, "strict"),
        ({"pydantic_context": {"a": 1}}, "context"),
        ({"pydantic_dump_kwargs": {"by_alias": True}}, "dump_kwargs"),
    ],
)
def test_pydantic_options_are_found(app, options, changed):
    assert private.changed_pydantic_option(define(app, pydantic=True, **options).run) == changed


def test_a_setting_is_spelled_with_its_namespace(app):
    app.config_from_object({"CELERY_TASK_ALWAYS_EAGER": True}, namespace="CELERY")
    assert app.conf.task_always_eager
    app.conf.changes.update(dict.fromkeys(private.spellings_of(app, "task_always_eager"), False))
    assert not app.conf.task_always_eager


def test_an_error_of_a_router_names_its_task(app):
    app.conf.task_routes = [lambda *_, **__: 1 / 0]
    with pytest.raises(ZeroDivisionError) as raised:
        app.amqp.router.route({}, "lost")
    assert private.unrouted_task(raised.value) == "lost"
    assert private.unrouted_task(ZeroDivisionError()) is None


@pytest.mark.parametrize("ordered", [True, False])
def test_only_redis_with_ordered_chords_ignores_a_repeated_part(app, ordered):
    app.conf.result_backend_transport_options = {"result_chord_ordered": ordered}
    assert private.ignores_repeated_chord_parts(RedisBackend(app=app)) is ordered
    assert not private.ignores_repeated_chord_parts(app.backend)


@pytest.mark.filterwarnings("error")
def test_a_read_only_backend_needs_one_method_even_in_eager_mode(app):
    class Answers(private.ReadOnlyBackend):
        def read(self, task_id):
            return {"task_id": task_id, "status": "SUCCESS", "result": 42, "traceback": None}

    app.conf.task_always_eager = True
    result = AsyncResult("id", backend=Answers(app), app=app)
    assert result.get(timeout=1) == 42
    result.forget()


def test_kombu_reads_a_redis_queue_through_the_wrapped_function(app, monkeypatch):
    monkeypatch.setattr(redis.Channel, "client", SimpleNamespace(ping=lambda: None))
    transport = app.connection_for_read("redis://").transport
    channel, reads = transport.create_channel(transport), []
    private.wrap_redis_reader(channel, lambda read: lambda: reads.append(read))
    monkeypatch.setattr(virtual.QoS, "can_consume", lambda _: True)
    transport.cycle._fd_to_chan[0] = channel, "BRPOP"
    transport.cycle.on_readable(0)
    assert len(reads) == 1


def test_one_redis_channel_says_when_it_is_about_to_close_a_socket(app, monkeypatch):
    monkeypatch.setattr(redis.Channel, "client", SimpleNamespace(ping=lambda: None))
    transport, were_open = app.connection_for_read("redis://").transport, []
    channels = [transport.create_channel(transport) for _ in range(2)]
    private.before_closing_a_redis_socket(channels[0], lambda it: were_open.append(it.fileno() > 0))
    for channel in channels:
        connection = channel.async_pool.make_connection()
        connection._sock = socket.socket()
        connection.disconnect()
    assert were_open == [True]

    inherited = channels[0].async_pool.make_connection()
    inherited._sock = socket.socket()
    monkeypatch.setattr(private, "os", SimpleNamespace(getpid=lambda: 0))  # As in a pool process.
    inherited.disconnect()
    assert were_open == [True]


def test_a_worker_calls_the_wrapped_revoke_command(app, monkeypatch):
    monkeypatch.setitem(Panel.data, "revoke", revoke := Panel.data["revoke"])
    private.wrap_revoke_command(lambda original: lambda state, task_id: (original, task_id))
    node = app.control.mailbox.Node("worker", handlers=Panel.data)
    assert node.handle("revoke", {"task_id": "id"}) == (revoke, "id")


@pytest.mark.parametrize("ending", [Request.terminate, Request.cancel], ids=["revoke", "shutdown"])
def test_a_child_is_ended_through_the_wrapped_method(ending):
    pool, events = prefork.TaskPool(), []
    pool.terminate_job = lambda pid, signal: events.append("signalled")
    private.before_terminating_a_child(pool, events.append)
    ending(Mock(worker_pid=42), pool)
    assert events == [42, "signalled"]


def test_a_cold_shutdown_begins_with_the_wrapped_wait(monkeypatch):
    monkeypatch.setattr(workers_program, "install_worker_term_hard_handler", Mock())
    worker = Mock()
    private.before_soft_shutdown(worker, Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        workers_program.on_cold_shutdown(worker)
    assert hasattr(workers_program.Worker, "wait_for_soft_shutdown")
    assert not worker.consumer.cancel_active_requests.called


# Django and namedtuple document these in spite of the underscore.
DOCUMENTED = {"_meta", "_state", "_db", "_default_manager", "_base_manager"}
DOCUMENTED |= {"_asdict", "_fields", "_field_defaults", "_make", "_replace"}
DOCUMENTED |= {"_exit"}  # Of `os`.
EXCEPTIONS = {
    "codec/encoding.py": {"_filename"},  # dateutil keeps a zone's name nowhere else.
    "steps/sentry.py": {"_register_control_flow_exception"},  # Used only if it is there.
    "runs/loops.py": {"_ready"},  # Without it, a fixed number of rounds is waited.
    # asyncio exports these for those who write event loops.
    "worker/greenlets.py": {"_get_running_loop", "_set_running_loop", "_enter_task", "_leave_task"},
}


def private_names(tree):
    """Those that a module imports, reads as attributes, or gives to `getattr`."""
    for node in ast.walk(tree):
        match node:
            case ast.Import() | ast.ImportFrom():
                for name in (getattr(node, "module", ""), *(one.name for one in node.names)):
                    yield from name.split(".")
            case ast.Attribute(attr=name, ctx=ast.Load()):
                yield name
            case ast.Call(
                func=ast.Name(id="getattr" | "hasattr"), args=[_, ast.Constant(name), *_]
            ):
                yield name


def own_names(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                yield name
            case ast.Name(id=name, ctx=ast.Store()) | ast.ClassDef(name=name):
                yield name
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store()):
                yield name


def test_no_other_module_uses_a_private_name_of_another_library():
    """The integrations are left out: each is pinned to its framework, and tested against it."""
    trees = {
        path.relative_to(SOURCE).as_posix(): ast.parse(path.read_text())
        for path in SOURCE.rglob("*.py")
        if path != Path(private.__file__) and "integrations" not in path.relative_to(SOURCE).parts
    }
    ours = {name for tree in trees.values() for name in own_names(tree)}
    found = {
        f"{file}: {name}"
        for file, tree in trees.items()
        for name in set(private_names(tree)) - ours - DOCUMENTED - EXCEPTIONS.get(file, set())
        if re.fullmatch(r"_[a-z]\w*", name)
    }
    assert not found, sorted(found)
