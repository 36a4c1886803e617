"""Starting runs: transactions, keys, delays and shapes."""

from datetime import timedelta

import pytest
from celery import Celery, chain, group
from celery.exceptions import TaskRevokedError
from django.db import transaction
from django.utils import timezone

import durable_agent
from durable_agent import Backoff, Conflict, InvalidValue, StepTask, Unsupported
from durable_agent.models import Run
from tests.conftest import on_postgresql
from tests.site.tasks import draft, gather, main_job
from tests.support.provider import Crash, provider
from tests.support.world import advance, approved, drain, fresh, started

pytestmark = pytest.mark.usefixtures("database")


def test_a_rollback_leaves_no_run(database):
    with transaction.atomic(database):
        main_job().delay()
        transaction.set_rollback(True, database)
    assert not Run.objects.exists()


def test_the_same_key_and_input_give_the_same_run():
    first = durable_agent.start(main_job("a"), key="ticket:a")
    assert durable_agent.start(main_job("a"), key="ticket:a") == first
    assert durable_agent.start(main_job("a"), key="TICKET:A") != first
    with pytest.raises(Conflict, match="ticket:a"):
        durable_agent.start(main_job("b"), key="ticket:a")
    assert Run.objects.count() == 2


@on_postgresql
def test_one_chain_object_delayed_twice_is_two_runs():
    job = gather.s("a") | draft.s()
    job.delay()
    job.delay()
    drain()
    assert provider.count("draft") == 2


def test_a_run_knows_its_starter_labels_and_time(reviewer):
    run = durable_agent.start(main_job(), by=reviewer, labels={"tenant": "acme"})
    assert abs(run.created_at - timezone.now()) < timedelta(minutes=1)
    assert Run.objects.get(labels__tenant="acme", started_by=reviewer) == run


@on_postgresql
@pytest.mark.parametrize("options", [{"key": ""}, {"key": 7}, {"labels": {"a": "\0"}}])
def test_a_bad_key_or_label_is_refused(options):
    with pytest.raises(InvalidValue):
        durable_agent.start(main_job(), **options)


@pytest.mark.parametrize("mishap", [Crash(), OSError()])
def test_a_step_that_runs_again_does_not_start_its_runs_again(task, mishap):
    def delegate():
        draft.delay({"text": "a"})
        draft.delay({"text": "a"})
        provider.call("delegated")

    provider.after("delegated", mishap)
    started(task(StepTask, delegate, retries=Backoff(first=0)).s(), labels={"tenant": "acme"})
    advance(31)
    assert (provider.count("delegated"), provider.count("draft")) == (2, 2)
    assert Run.objects.filter(labels__tenant="acme").count() == 3


@on_postgresql
def test_a_retry_that_has_less_left_to_start_starts_the_rest(task):
    left = ["a", "b", "c"]

    def delegate():
        while left:
            draft.delay({"text": left[0]})
            provider.call("delegated", left.pop(0))

    provider.after("delegated", OSError())
    assert started(task(StepTask, delegate, retries=Backoff(first=0)).s()).state == "completed"
    assert sorted(one["text"] for one in provider.received["draft"]) == ["a", "b", "c"]


@on_postgresql
def test_a_task_of_another_celery_app_is_refused():
    def stray():
        pass

    other = Celery("other", set_as_current=False, fixups=[])
    with pytest.raises(Unsupported, match="belongs to the Celery app 'other'"):
        other.task(stray, base=StepTask, shared=False).delay()


def test_a_router_that_reads_from_a_replica_is_ignored(settings, reviewer):
    class Replicas:
        def db_for_read(self, model, **hints):
            return "default"  # Which has the tables but, beside a server, none of the rows.

    settings.DATABASE_ROUTERS = [Replicas()]
    assert approved(started(main_job()), reviewer).state == "completed"


@on_postgresql
def test_nested_chains_and_a_chains_own_arguments_are_flattened():
    job = chain(chain(gather.s(), draft.s()))
    job.args = ("hi",)
    assert started(job).result.body == "Re: hi"


def test_delays_are_kept_in_the_database_for_each_step():
    eta = timezone.now() + timedelta(seconds=100)
    run = started(gather.s("a").set(eta=eta) | draft.s().set(countdown=50))
    assert (run.reason, provider.count("gather")) == ("timer", 0)
    advance(101)
    assert (fresh(run).reason, provider.count("gather")) == ("timer", 1)
    advance(49)
    assert provider.count("draft") == 0
    advance(2)
    assert fresh(run).state == "completed"


def test_a_start_that_has_expired_is_revoked():
    result = gather.apply_async(["a"], expires=timezone.now() - timedelta(seconds=1))
    drain()
    with pytest.raises(TaskRevokedError):
        result.get(timeout=1)
    assert provider.count("gather") == 0


@on_postgresql
def test_the_members_of_a_leading_group_are_runs():
    result = group(gather.s("a"), gather.s("b")).delay()
    drain()
    assert result.get(timeout=1) == [{"text": "a"}, {"text": "b"}]


@on_postgresql
def test_a_later_step_that_cannot_take_its_arguments_raises_at_the_start():
    with pytest.raises(InvalidValue, match="draft cannot take these arguments"):
        (gather.s("a") | draft.s("extra")).delay()
