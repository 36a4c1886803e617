import pytest
from django.db import connections

import durable_agent
from durable_agent import Backoff, PaidTask, Rejected, Review, SendTask, StepTask, WorkflowTask, db
from durable_agent.evidence.hashes import sha256
from durable_agent.models import Run
from durable_agent.signals import erasing
from tests.commands import flows
from tests.commands.conftest import manage  # noqa: F401
from tests.evidence.conftest import offline, saved  # noqa: F401
from tests.support.provider import provider
from tests.support.world import approved, drain, fresh, pending, started

SECRET = "ada-lovelace-1815"
LARGE = SECRET * 7_000
ADA, BOB = f"{SECRET}@example.org", "bob@example.org"
OLD_KEY, NEW_KEY = "o" * 32, "n" * 32


def dump(*, ours_only=False):
    """Every row of every table, as the database holds it."""
    rows = []
    for connection in {connections["default"], db.connection()}:
        with connection.cursor() as cursor:
            for table in connection.introspection.table_names(cursor):
                if table.startswith("durable_agent" if ours_only else ("durable_agent", "django")):
                    cursor.execute(f"SELECT * FROM {connection.ops.quote_name(table)}")
                    rows += [f"{table} {row}" for row in cursor.fetchall()]
    return rows


def traces(*words, ours_only=False):
    """The tables that hold the secret, an unsalted hash of it, or one of these words."""
    words = (SECRET, sha256(f'"{SECRET}"')[:32], *words)
    return {row.split()[0] for row in dump(ours_only=ours_only) if any(one in row for one in words)}


@pytest.fixture
def files(tmp_path, settings):
    """Keeps large values in a folder, and lists that folder's files."""
    flows.keep_values_in(folder := tmp_path / "values", settings)
    return lambda: sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def refund(task):
    def refund(order: int, amount: int = 10) -> str:
        return f"refund-{provider.call('refund', order)}"

    return task(SendTask, refund, key=lambda order: f"refund:{order}", review=None, ref=str)


@pytest.fixture
def echo(task):
    def echo(value):
        provider.call("echo")
        return value

    return task(StepTask, echo, retries=Backoff(attempts=1))


@pytest.fixture
def fan_out(task, echo):
    def fan_out():
        return durable_agent.parallel([echo.s(1)])

    return task(WorkflowTask, fan_out)


@pytest.fixture
def starter(task, echo):
    """A step that starts a run, and does not wait for it."""

    def starter(value, countdown=None):
        echo.apply_async([value], countdown=countdown)

    return task(StepTask, starter)


@pytest.fixture
def busy_run(task, echo, reviewer):
    """Makes a completed run that has had the secret in every place where a value can be."""

    def think(text: str) -> str:
        return text

    def post(text: str) -> str:
        provider.call("post", text)
        return text

    def stumble(text):
        raise KeyError(text[:50])

    think, stumble = task(PaidTask, think), task(StepTask, stumble)
    post = task(
        SendTask, post, preview=lambda text: {"shown": text}, review=Review(editable=["text"])
    )

    def agent(text):
        durable_agent.parallel([echo.s(think(text)), echo.s(SECRET)])
        with pytest.raises(KeyError):
            stumble(text)
        with pytest.raises(Rejected):
            durable_agent.approval(text, title=f"Is {SECRET} right?")
        post(durable_agent.wait_for("reply"))
        return text

    agent = task(WorkflowTask, agent)

    def make(text=LARGE, **options):
        run = started(agent.s(text), **options)
        durable_agent.notify(run, "reply", text)
        durable_agent.notify(run, "unheard", SECRET)
        durable_agent.reject(pending(run), user=reviewer, note=f"Not {SECRET}.")
        drain()
        approved(run, reviewer, edits={"text": f"{text}!"}, note=f"Asked {SECRET}.")
        assert fresh(run).state == "completed"
        return fresh(run)

    return make


@pytest.fixture
def receive():
    connected = []

    def connect(function):
        connected.append(function)
        erasing.connect(function)
        return function

    yield connect
    for function in connected:
        erasing.disconnect(function)


@pytest.fixture
def heard(receive):
    """Of each signal, the runs' ids and the customer's identifiers."""
    found = []
    receive(lambda runs, about, **_: found.append(([run.pk for run in runs], about)))
    return found


def unerased():
    return set(Run.objects.filter(erased_at=None))
