"""Taking over a copy's runs, and going on after a restore from backup."""

import pytest

import durable_agent
from durable_agent import Absent, Found, ProviderKey, SendTask, current
from durable_agent.reports import verification
from durable_agent.runs import runner
from tests.conftest import on_postgresql
from tests.site.tasks import main_job
from tests.support.backups import backup
from tests.support.provider import provider
from tests.support.world import advance, approved, drain, fresh, pending, started

pytestmark = pytest.mark.usefixtures("database")


def test_an_adopted_run_goes_on_under_this_sites_key(settings):
    run = durable_agent.start(main_job())
    settings.SECRET_KEY = "the new site's key"
    drain()
    assert fresh(run).reason == "untrusted_key"
    durable_agent.adopt(run)
    drain()
    assert (fresh(run).reason, provider.count("draft")) == ("approval", 1)


def send(*_):
    provider.call("send", current().idempotency_key)


def lookup(*_):
    key = current().idempotency_key
    return Found(key) if key in provider.received["send"] else Absent()


@pytest.mark.parametrize("options", [{}, {"provider_key": ProviderKey("account", 86_400)}])
def test_after_a_restore_the_next_call_starts_as_unknown(task, options):
    run = durable_agent.start(task(SendTask, send, review=None, **options).s())
    restore = backup()
    drain()
    restore()
    durable_agent.adopt(run, restored=True)
    advance(3600)
    assert (fresh(run).reason, provider.count("send")) == ("unknown_outcome", 1)
    assert verification.problems(fresh(run)) == []


@on_postgresql
def test_doubt_lasts_until_a_call_is_shown_not_to_have_happened(task):
    step = task(SendTask, send, review=None, lookup=lookup, channel=lambda *_: "mail")
    run = durable_agent.start(step.s() | step.s() | step.s() | step.s())
    restore = backup()
    provider.after("send", None, durable_agent.pause)
    drain()
    restore()
    durable_agent.adopt(run, restored=True)
    drain()
    assert (fresh(run).reason, provider.count("send")) == ("unknown_outcome", 2)
    advance(61)
    assert fresh(run).state == "completed"
    assert len(set(provider.received["send"])) == provider.count("send") == 4


@on_postgresql
def test_a_lookup_cannot_clear_a_try_from_before_the_deploy(task):
    task(SendTask, send, review=None, lookup=lookup).apply_async(retries=1)
    drain()
    advance(3600)
    assert provider.count("send") == 0


@on_postgresql
def test_a_run_that_has_ended_is_left_alone(task):
    run = started(task(SendTask, send, review=None).s())
    assert durable_agent.adopt(run, restored=True).restored_at is None


def test_a_rejection_after_a_restore_does_not_free_a_key_that_was_used(task, reviewer):
    keyed = task(SendTask, send, key=lambda: "refund:1")
    run = started(keyed.s())
    restore = backup()
    approved(run, reviewer)
    restore()
    durable_agent.adopt(run, restored=True)
    durable_agent.reject(pending(run), user=reviewer, note="Paid already.")
    assert (started(keyed.s()).reason, provider.count("send")) == ("key_conflict", 1)


@on_postgresql
def test_after_a_restore_a_lookup_cannot_clear_what_another_run_may_have_sent(task):
    keyed = task(SendTask, send, key=lambda: "refund:1", review=None, lookup=lookup)
    runs = [durable_agent.start(keyed.s()) for _ in range(2)]
    restore = backup()
    runner.run_here(runs[1].pk)
    restore()
    for run in runs:
        durable_agent.adopt(run, restored=True)
    drain()
    advance(3600)
    assert (fresh(runs[0]).reason, provider.count("send")) == ("unknown_outcome", 1)
