"""Making code behave as in production inside a test's transaction, which never commits."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from django.db import DatabaseError, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

# Django's private mark on the transaction around a test. It has no public way to set one, and
# without it a user's `atomic(durable=True)` would raise inside the rounds of a crash check.
_TEST_MARK = "_from_testcase"


def is_at_the_top(connection: Any) -> bool:
    """Whether the only transactions that are open are the test's own."""
    blocks = connection.atomic_blocks
    return bool(blocks) and all(map(_is_the_tests, blocks))


def _is_the_tests(block: Any) -> bool:
    return bool(getattr(block, _TEST_MARK))


@contextmanager
def running_hooks() -> Iterator[None]:
    """`on_commit` hooks run when they would in production."""
    register, leave = BaseDatabaseWrapper.on_commit, transaction.Atomic.__exit__

    def on_commit(connection: BaseDatabaseWrapper, *args: Any, **kwargs: Any) -> None:
        register(connection, *args, **kwargs)
        _run_hooks(connection)

    def __exit__(block: Any, kind: Any, error: Any, trace: Any) -> None:
        leave(block, kind, error, trace)
        if kind is None and not _is_the_tests(block):
            _run_hooks(transaction.get_connection(block.using))

    with (
        patch.object(BaseDatabaseWrapper, "on_commit", on_commit),
        patch.object(transaction.Atomic, "__exit__", __exit__),
    ):
        yield


def _run_hooks(connection: Any) -> None:
    if is_at_the_top(connection) and connection.run_on_commit and not connection.needs_rollback:
        hooks, connection.run_on_commit = connection.run_on_commit, []
        for _, hook, is_robust in hooks:
            try:
                hook()
            except Exception:
                if not is_robust:
                    raise


@contextmanager
def surviving_errors() -> Iterator[None]:
    """Use savepoints, so that a body's failed query does not break the test's transaction."""
    marks = [(one, one.savepoint()) for one in connections.all() if is_at_the_top(one)]
    try:
        yield
    except DatabaseError:
        for connection, mark in marks:
            connection.needs_rollback = False
            connection.savepoint_rollback(str(mark))
        raise
    for connection, mark in marks:
        connection.savepoint_commit(str(mark))


def usable() -> list[BaseDatabaseWrapper]:
    """The databases that this test may use."""
    found = []
    for connection in connections.all():
        try:
            connection.cursor().close()
        except AssertionError:  # Django's guard against those that the test did not name.
            continue
        found.append(connection)
    return found


@contextmanager
def rolled_back() -> Iterator[None]:
    """Undo what this block writes. Code inside it sees no open transaction, as in a test."""
    with ExitStack() as stack:
        for connection in usable():
            block: Any = transaction.atomic(connection.alias)
            setattr(block, _TEST_MARK, True)
            stack.enter_context(block)
            stack.callback(transaction.set_rollback, True, connection.alias)
        yield
