"""`prune`, `erase` and `reencrypt` against everything that may touch a run, each side winning."""

import pytest

import durable_agent
from durable_agent import Found
from durable_agent.errors import Conflict
from durable_agent.models import Run
from durable_agent.retention import rekeying, removal
from durable_agent.retention.pruning import Terms
from durable_agent.runs import runner
from durable_agent.store import claims
from durable_agent.testing import clock
from tests.retention.conftest import NEW_KEY, SECRET, traces
from tests.support.provider import provider
from tests.support.races import race
from tests.support.world import drain, fresh, started

pytestmark = pytest.mark.usefixtures("database")

HAS_LOOKED = "SELECT durable_agent_run origin_id"
HAS_ERASED = "UPDATE durable_agent_run plan_json"
HAS_QUEUED = "UPDATE durable_agent_run due_at"

going_on = pytest.mark.parametrize("go_on", [durable_agent.resume, durable_agent.revise])


def prune(age=0):
    return sum(
        one.runs for one in removal.prune(Run.objects.all(), Terms(age, True), dry_run=False)
    )


@pytest.fixture
def failed(echo):
    provider.before("echo", KeyError())
    return started(echo.s(SECRET), key="kept as a tombstone")


@going_on
def test_a_run_that_goes_on_first_is_not_pruned(failed, go_on):
    going, pruning = race(lambda: go_on(failed), prune, after=HAS_QUEUED, loser_waits=False)
    going.result(), drain()
    assert (pruning.result(), fresh(failed).result) == (0, SECRET)


@going_on
def test_a_run_that_is_pruned_first_does_not_go_on(failed, go_on):
    pruning, going = race(prune, lambda: go_on(failed), after=HAS_LOOKED)
    assert (pruning.result(), type(going.exception())) == (1, Conflict)
    assert fresh(failed).state == "failed"


def test_a_run_that_goes_on_first_is_not_erased(failed):
    _, erasing = race(
        lambda: durable_agent.resume(failed), lambda: durable_agent.erase(failed), after=HAS_QUEUED
    )
    drain()
    assert (type(erasing.exception()), fresh(failed).result) == (Conflict, SECRET)


@pytest.mark.parametrize("moment", [HAS_ERASED, "UPDATE durable_agent_run pruned_at"])
def test_a_start_in_the_midst_of_pruning_finds_its_key(echo, moment):
    run = started(echo.s(1), key="row:1")
    with_key = lambda: durable_agent.start(echo.s(1), key="row:1")  # noqa: E731
    pruning, start = race(prune, with_key, after=moment, loser_waits=False)
    drain()
    assert (pruning.result(), start.result(), provider.count("echo")) == (1, run, 1)


@pytest.mark.parametrize("prune_is_first", [True, False])
def test_a_send_with_the_same_key_has_no_second_effect(refund, prune_is_first):
    started(refund.s(1))
    clock.shift(7_200)
    later = durable_agent.start(refund.s(1))
    lease = claims.claim(run_id=later.pk)
    sides = [lambda: prune(3_600), lambda: runner.drive(lease, lambda: False)]
    moment = HAS_ERASED if prune_is_first else "SELECT durable_agent_payload held_key"
    for side in race(*sides[:: 1 if prune_is_first else -1], after=moment, loser_waits=False):
        side.result()
    later = fresh(later)
    assert later.state == "completed" or "erased or pruned" in later.detail
    assert provider.count("refund") == 1


@pytest.mark.parametrize("prune_is_first", [True, False])
def test_late_evidence_is_never_lost(refund, manage, prune_is_first):
    operation = started(refund.s(1)).operations.get()
    observe = lambda: durable_agent.observe(operation.pk, Found("refund-2", SECRET))  # noqa: E731
    if prune_is_first:
        pruning, observing = race(prune, observe, after=HAS_LOOKED)
    else:
        moment = "INSERT durable_agent_observation"
        observing, pruning = race(observe, prune, after=moment, loser_waits=False)
    assert (observing.result().dispute, pruning.result()) == ("duplicate", int(prune_is_first))
    assert (manage("verify").code, traces()) == (0, set())


@pytest.mark.parametrize("rewrite_is_first", [True, False])
def test_reencrypting_never_undoes_another_write(failed, configure, rewrite_is_first):
    configure(ENCRYPTION_KEYS=[NEW_KEY])
    sides = [lambda: sum(rekeying.reencrypt()), lambda: durable_agent.revise(failed, input="new")]
    moment = "UPDATE durable_agent_run input_hash" if rewrite_is_first else HAS_QUEUED
    for side in race(*sides[:: 1 if rewrite_is_first else -1], after=moment):
        side.result()
    drain()
    assert fresh(failed).result == "new"
