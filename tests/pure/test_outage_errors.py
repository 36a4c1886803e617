"""Which errors say that a service is away. `test_http_errors` has the HTTP clients."""

import errno
import smtplib
import socket
import sqlite3

import psycopg
import pymysql
import pytest
import redis
from django.db import DatabaseError

from durable_agent import NotSent, Refused, db
from durable_agent.rules.outages import says_away


def raised(call, *args, **kwargs):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        call(*args, **kwargs)
    return caught.value


@pytest.fixture
def deaf_port():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield deaf.getsockname()[1]


def test_servers_that_refuse_connections(deaf_port):
    address = {"host": "127.0.0.1", "port": deaf_port}
    assert says_away(raised(psycopg.connect, **address))
    assert says_away(raised(pymysql.connect, **address))
    assert says_away(raised(redis.Redis(**address, retry=None).ping))
    assert says_away(raised(smtplib.SMTP, **address))


def test_a_wrong_query_is_no_outage(database):
    with pytest.raises(DatabaseError) as caught, db.connection().cursor() as cursor:
        cursor.execute("SELECT nothing FROM durable_agent_run")

    assert not says_away(caught.value)


def test_a_locked_sqlite_is_one(tmp_path):
    first, second = (sqlite3.connect(tmp_path / "db", timeout=0) for _ in range(2))
    first.execute("BEGIN EXCLUSIVE")

    assert says_away(raised(second.execute, "BEGIN EXCLUSIVE"))


def caused_by(cause):
    error = RuntimeError()
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "is_away"),
    [
        (NotSent(), True),
        (OSError(errno.ENETUNREACH, ""), True),
        (socket.gaierror(), True),
        (caused_by(TimeoutError()), True),
        (ExceptionGroup("", [TimeoutError(), NotSent()]), True),
        (smtplib.SMTPServerDisconnected(), True),
        (smtplib.SMTPDataError(451, b""), True),
        (smtplib.SMTPDataError(550, b""), False),
        (ExceptionGroup("", [TimeoutError(), ValueError()]), False),
        (FileNotFoundError(errno.ENOENT, ""), False),
        (Refused(), False),
        (ValueError("503 timeout"), False),
    ],
    ids=repr,
)
def test_other_errors(error, is_away):
    assert says_away(error) is is_away
