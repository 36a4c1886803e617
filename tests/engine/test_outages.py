"""A channel's circuit breaker. `Service` counts what reaches the provider, and when."""

from collections import Counter
from datetime import timedelta
from functools import partial
from io import StringIO
from itertools import pairwise

import pytest
from django.core.management import call_command

import durable_agent
from durable_agent import (
    Backoff,
    Found,
    NotSent,
    PaidTask,
    ProviderKey,
    Refused,
    SendTask,
    current,
)
from durable_agent.models import Attempt, Channel, Operation, Run
from durable_agent.sends import outages
from durable_agent.store import claims, starts
from durable_agent.sweeper import sweeps
from durable_agent.testing import clock
from tests.conftest import on_postgresql
from tests.support import races
from tests.support.clock import Clock
from tests.support.provider import Crash, provider
from tests.support.world import advance, drain, fresh, started

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("database")]

KEY = ProviderKey("account", retention=timedelta(hours=24))
# What each kind of call raises in an outage, and what its task declares.
KINDS = {
    "never connected": (NotSent, {}),
    "keyed": (TimeoutError, {"provider_key": KEY}),
    "paid again": (TimeoutError, {"base": PaidTask, "repeat_unknown": 1}),
    "no contract": (TimeoutError, {}),
}


class Service:
    def __init__(self, task):
        self._task, self.now = task, 0.0
        self.fails = lambda name: True
        self.requests, self.effects = [], Counter()  # Each request is its time and its name.

    def start(self, kind, names, **options):
        error, declared = KINDS[kind]

        def call(name):
            self.requests.append((self.now, name))
            if self.fails(name):
                raise error
            self.effects[name] += 1

        options = {"channel": "cards", **declared, **options}
        base = options.pop("base", SendTask)
        task = self._task(
            base, call, kind, **options, **{"review": None} if base is SendTask else {}
        )
        runs = [durable_agent.start(task.s(name)) for name in names]
        drain()
        return runs

    def wait(self, seconds):
        """As a sweeper would, which looks once a second, but leaping over the idle ones."""
        end = self.now + seconds
        while self.now < end:
            retry = clock.until(Run.objects.filter(reason="retry"), "due_at")
            leap = min(max(min(outages.seconds_until_release(), retry), 1), end - self.now)
            self.now += leap
            advance(leap)

    def come_back(self):
        self.fails = lambda name: False

    @property
    def probes(self):
        return [round(at) for at, _ in self.requests[5:]]


@pytest.fixture
def service(task, database, monkeypatch):
    """Time passes only in `wait`. Real seconds would add to it, the more so on a busy machine."""
    monkeypatch.setattr(starts, "PREPARE_AT", None)  # A prepared start would keep its first time.
    stopped = Clock()
    with stopped.in_the_database(), stopped.in_the_workers():
        yield Service(task)


def states():
    return Counter(f"{run.state} {run.reason}".strip() for run in Run.objects.all())


def paused():
    return dict(Channel.objects.exclude(paused_at=None).values_list("name", "by_outage"))


@on_postgresql
@pytest.mark.parametrize("kind", ["never connected", "keyed", "paid again"])
def test_an_outage_needs_nobody_where_a_probe_is_safe(service, kind):
    service.start(kind, range(12))
    service.wait(600 if kind == "keyed" else 10)
    service.start(kind, range(12, 20))
    service.wait(60)

    assert states() == {"waiting paused": 20}
    assert (
        max(later - earlier for earlier, later in pairwise([0, *service.probes, service.now])) < 30
    )
    assert len(service.probes) < 15 + service.now / 20

    service.come_back()
    service.wait(40)
    assert (states(), paused()) == ({"completed": 20}, {})
    assert service.effects == dict.fromkeys(range(20), 1)


@on_postgresql
def test_with_no_contract_the_gap_doubles_and_the_rest_go_out_by_themselves(service):
    service.start("no contract", range(20))
    service.wait(600)
    assert service.probes == pytest.approx([15, 45, 105, 225, 465], abs=5)

    service.come_back()
    service.wait(400)
    assert (states(), paused()) == ({"blocked unknown_outcome": 10, "completed": 10}, {})
    assert set(Counter(name for _, name in service.requests).values()) == {1}


def test_it_reopens_on_the_times_that_the_database_wrote(service):
    """Letting time pass in a test writes them anew, which on SQLite changes their digits."""
    first, *_ = service.start("no contract", range(5))
    durable_agent.observe(first.operations.get().id, Found("charge-1"))

    assert paused() == {}


@on_postgresql
class TestProbes:
    def test_held_calls_keep_their_tries(self, service):
        service.start("never connected", range(15), retries=Backoff(attempts=2))
        service.wait(20)
        service.come_back()
        service.wait(40)

        assert states() == {"completed": 15}

    def test_a_call_with_a_key_goes_before_one_that_would_end_in_doubt(self, service):
        service.start("keyed", "abcdefghijklmn")
        service.start("no contract", range(5))
        service.wait(25)

        assert all(isinstance(name, str) for _, name in service.requests)

    def test_but_not_for_ever_if_only_those_with_a_key_fail(self, service):
        service.fails = lambda name: isinstance(name, str)
        service.start("keyed", "abcde")
        service.start("no contract", [1])
        service.wait(17)

        assert service.effects == {1: 1}

    def test_an_old_call_is_not_kept_behind_newer_ones_that_fail(self, service):
        service.fails = lambda name: name != 5
        service.start("never connected", range(15))
        service.wait(9)

        assert service.effects == {5: 1}

    def test_lost_answers_that_may_be_bought_again_do_not_lengthen_the_gap(self, service):
        service.start("paid again", range(9))
        service.wait(12)
        service.come_back()
        service.wait(25)

        assert states() == {"completed": 9}

    @pytest.mark.parametrize("patience", [0, 600])
    def test_a_call_with_a_deadline_uses_its_tries_at_their_pace(self, service, patience):
        service.start("never connected", range(7), retries=Backoff(deadline=3, patience=patience))
        assert len(service.requests) == 7
        service.wait(5)

        assert states() == {"failed": 7}

    def test_unless_that_causes_doubt_and_then_its_hold_ends_at_the_deadline(self, service):
        service.start("paid again", range(7), retries=Backoff(deadline=8))
        assert len(service.requests) == 5
        service.wait(9)

        assert (len(service.requests) < 12, states()["blocked unknown_outcome"]) == (True, 5)

    def test_a_provider_that_stops_refusing_and_hangs_is_probed_warily_again(self, service):
        service.start("never connected", "abcde", retries=Backoff(attempts=1))
        service.start("no contract", range(20))
        service.wait(100)

        assert service.probes == pytest.approx([2, 32, 92], abs=3)

    def test_calls_that_always_fail_do_not_keep_the_others_out(self, service):
        service.fails = lambda name: isinstance(name, str)
        service.start("keyed", "abcdef")
        service.wait(10)
        service.start("keyed", [1])
        service.wait(8)
        assert service.effects == {1: 1}

        service.wait(20)  # Their repeats do not shut the channel again.
        assert paused() == {}

    def test_a_provider_that_fails_each_call_once_is_found_to_be_there(self, service):
        service.start("never connected", range(20))
        service.wait(3)
        service.fails = lambda name: [seen for _, seen in service.requests].count(name) == 1
        service.wait(4)

        assert service.effects

    def test_a_failed_probe_is_ready_to_be_the_next_however_long_it_has_failed(self, service):
        service.start("keyed", range(5))
        advance(7200)

        assert (len(service.requests), states()) == (6, {"waiting paused": 5})

    def test_the_providers_own_wait_is_kept(self, task):
        def call(number):
            provider.call("call", number)
            raise NotSent(retry_after=120)

        send = task(SendTask, call, review=None)
        for number in range(5):
            started(send.s(number))
        advance(100)

        assert provider.count("call") == 5

    def test_a_new_call_is_the_probe_once_one_is_due(self, service):
        service.start("no contract", range(5))
        service.come_back()
        service.wait(20)
        [run] = service.start("no contract", [5])

        assert (fresh(run).state, paused()) == ("completed", {})


@on_postgresql
class TestReopening:
    def test_it_is_gradual(self, service):
        service.start("keyed", range(40))
        service.come_back()
        sent = []
        for _ in range(7):
            service.wait(1)
            sent.append(len(service.effects))

        assert sent[-1] == 40
        assert all(later <= 3 * earlier + 4 for earlier, later in pairwise([0, *sent]))

    def test_a_provider_that_fails_again_is_held_again(self, service):
        service.fails = lambda name: len(service.requests) != 6
        service.start("no contract", range(40))
        service.wait(25)

        assert (len(service.requests), paused()) == (11, {"cards": True})

    def test_word_of_an_effect_reopens_it(self, service):
        first, *_, last = service.start("no contract", range(6))
        service.come_back()
        durable_agent.observe(first.operations.get().id, Found("charge-1"))
        advance(0)

        assert fresh(last).state == "completed"

    def test_a_person_may_reopen_it_at_once(self, service):
        service.start("never connected", range(30))
        service.come_back()
        durable_agent.unpause("cards")
        drain()

        assert len(service.effects) >= 26  # The first four wait out their own first second.

    def test_a_probe_that_answers_after_its_deadline_reopens_it(self, service):
        service.start("no contract", range(6))
        service.fails = lambda name: advance(61)
        service.wait(16)

        assert (service.effects, paused()) == ({5: 1}, {})


@on_postgresql
class TestAPersonsPause:
    @pytest.mark.parametrize("name", ["cards", "*"])
    def test_it_stops_the_probes_and_never_lifts_by_itself(self, service, name):
        first, *_ = service.start("keyed", range(8))
        durable_agent.pause(name)
        service.come_back()
        durable_agent.observe(first.operations.get().id, Found("charge-1"))
        service.wait(3600)
        assert (len(service.requests), paused()[name]) == (5, False)

        durable_agent.unpause(name)
        service.wait(20)
        assert states() == {"completed": 8}

    def test_failures_of_calls_in_flight_do_not_make_it_an_outages(self, service):
        service.fails = lambda name: name < 4 or not durable_agent.pause("cards")
        service.start("never connected", range(6))
        service.wait(60)

        assert (len(service.requests), paused()) == (5, {"cards": False})

    def test_an_outage_elsewhere_does_not_stir_the_runs_that_it_holds(self, service):
        durable_agent.pause("mail")
        [run] = service.start("no contract", ["mail"], channel="mail")
        since = fresh(run).queued_at
        service.start("keyed", range(6))
        sweeps.sweep()

        assert (paused()["cards"], fresh(run).queued_at) == (True, since)


@on_postgresql
class TestWhatCounts:
    @pytest.fixture
    def send(self, task):
        def pay():
            return provider.call("pay")

        return task(SendTask, pay, review=None)

    def test_slow_answers_do_not(self, send):
        def slowly(depth):
            started(send.s()) if depth < 5 else advance(61)

        provider.after("pay", *[partial(slowly, depth) for depth in range(1, 6)])
        started(send.s())

        assert Attempt.objects.exclude(lost_at=None).count() == 5
        assert (states(), paused(), Channel.objects.count()) == ({"completed": 5}, {}, 1)

    def test_calls_that_a_deploy_has_killed_do_not(self, send):
        provider.after("pay", *[Crash()] * 5, TimeoutError())
        for _ in range(6):
            started(send.s())
            advance(31)

        assert (started(send.s()).state, Operation.objects.unknown().count()) == ("completed", 6)

    def test_one_calls_own_repeats_do_not(self, service):
        service.start("keyed", [1])
        service.wait(40)

        assert (len(service.requests) > 5, paused()) == (True, {})

    @pytest.mark.parametrize("between", [None, Refused()])
    def test_an_answer_breaks_the_row(self, send, between):
        provider.after("pay", *[TimeoutError()] * 4, between, *[TimeoutError()] * 4)
        for _ in range(9):
            started(send.s())

        assert (provider.count("pay"), paused()) == (9, {})

    @pytest.mark.parametrize("lose_lease", ["deadline", "cancel"])
    def test_a_timeout_does_though_its_run_was_taken_from_the_worker(self, send, lose_lease):
        def time_out():
            advance(61) if lose_lease == "deadline" else durable_agent.cancel(current().run_id)
            raise TimeoutError

        provider.after("pay", *[time_out] * 5)
        runs = [started(send.s()) for _ in range(6)]

        assert (runs[-1].reason, provider.count("pay")) == ("paused", 5)


@on_postgresql
def test_nobody_is_called_for_doubts_that_a_key_will_settle(service, admin_client):
    def shown():
        overview = admin_client.get("/admin/durable_agent/").text
        listed = admin_client.get("/admin/durable_agent/operation/?needs=person")
        return "Check with the provider" in overview, len(listed.context["cl"].result_list)

    service.start("keyed", range(6))
    assert (Operation.objects.unknown().count(), shown()) == (5, (False, 0))
    call_command("durable", "status", stdout=StringIO())  # It raises if a person is needed.

    service.start("no contract", [6], channel="mail")
    assert shown() == (True, 1)


@on_postgresql
def test_the_log_leaves_out_a_channels_name_which_may_be_personal(service, caplog):
    service.start("no contract", range(5), channel="sms:+15550100")

    assert ("holds its calls" in caplog.text, "5550100" in caplog.text) == (True, False)


@pytest.mark.parametrize("winner", [0, 1])
def test_two_workers_cannot_take_the_same_turn(task, winner):
    service = Service(task)  # On the real clock, since that is what other threads read.
    held = service.start("no contract", range(7))[5:]
    clock.shift(16)
    for run in held:
        durable_agent.resume(run)
    leases = [claims.claim(run_id=run.pk) for run in held]

    first, second = races.race(
        partial(races.work, leases[winner]),
        partial(races.work_elsewhere, leases[1 - winner]),
        after="INSERT durable_agent_attempt",
    )

    assert (first.result(), second.result()) == (None, None)
    assert [name for _, name in service.requests[5:]] == [5 + winner]
    assert fresh(held[1 - winner]).reason == "paused"


@on_postgresql
def test_the_kits_clock_stops_for_probes(durable, task):
    is_away = True

    def call(number):
        provider.call("call", number)
        if is_away:
            raise NotSent

    send = task(SendTask, call, review=None)
    for number in range(8):
        durable_agent.start(send.s(number))
    durable.advance(20)
    assert provider.count("call") > 5 + 5

    is_away = False
    durable.advance(60)
    assert states() == {"completed": 8}
