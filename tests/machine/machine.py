"""The rules. Each is one event, after which time may pass and the workers meet their mishap."""

import sys
from contextlib import ExitStack

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import durable_agent
from durable_agent import Found
from tests.machine import depth, promises
from tests.machine.chance import SETTLED, either, jumps, mishaps, sequels
from tests.machine.people import AMOUNTS
from tests.machine.workers import Mishap
from tests.machine.world import World
from tests.support.clock import Clock


def when(condition):
    return precondition(lambda self: not self.is_over and condition(self))


class Refunds(RuleBasedStateMachine):
    def __init__(self, site, contract, opening, tally):
        super().__init__()
        self.opening, self.tally = opening, tally
        self.steps, self.is_over = 0, False
        self.world = World(site, contract, Clock())
        self.people = self.world.people
        self.exits = ExitStack()
        self.exits.enter_context(self.world.clock.in_the_database())
        self.exits.enter_context(self.world.clock.in_the_workers())
        self.exits.callback(self.world.kill_the_frozen)

    @initialize(
        amounts=st.sampled_from([(10, 10), (10, 50), (50, 50)]),
        names_effects=st.booleans(),
        calm=st.sampled_from([0, 3]),
    )
    def start(self, amounts, names_effects, calm):
        """For `calm` steps nobody stops anything, or few examples would get as far as a repeat."""
        self.world.start(amounts, names_effects=names_effects)
        self.go_on(0, Mishap() if self.world.is_reviewed else None)  # Or it would be over at once.
        self.the_promises_hold()
        self.opening(self)
        self.calm_until = self.steps + calm

    # Time and workers

    @when(lambda self: True)
    @rule(seconds=jumps, mishap=mishaps)
    def time_passes(self, seconds, mishap):
        self.go_on(seconds, mishap)

    @when(lambda self: self.world.frozen)
    @rule(which=either, then=sequels)
    def a_frozen_worker_wakes(self, which, then):
        self.world.frozen.pop(which).thaw()
        self.go_on(*then)

    @when(lambda self: self.world.bank.refunds and self.is_restless)
    @rule(then=sequels)
    def the_provider_reports_its_effect(self, then):
        refund = self.world.bank.refunds[0]
        durable_agent.observe(refund.request.key, Found(refund.id, refund.id))
        self.go_on(*then)

    # Reviewers

    @when(lambda self: self.pending)
    @rule(then=sequels)
    def approve(self, then):
        self.people.approve(self.pending[0])
        self.go_on(*then)

    @when(lambda self: self.pending)
    @rule(amount=st.sampled_from(AMOUNTS), then=sequels)
    def edit(self, amount, then):
        self.people.edit(self.pending[0], amount)
        self.go_on(*then)

    @when(lambda self: len(self.world.approvals) > 1)
    @rule(of_the_newest=st.sampled_from([True, True, False]), then=sequels)
    def approve_from_a_stale_page(self, of_the_newest, then):
        *_, stale, newest = self.world.approvals
        self.people.approve(newest if of_the_newest else stale, having_seen=stale)
        self.world.reached.add("a stale digest was quoted")
        self.go_on(*then)

    @when(lambda self: self.pending and self.is_restless)
    @rule(then=sequels)
    def reject(self, then):
        self.people.reject(self.pending[0])
        self.go_on(*then)

    # Operators

    @when(lambda self: self.world.unresolved)
    @rule(give_up=st.sampled_from([False, False, False, True]), then=sequels)
    def resolve(self, give_up, then):
        self.people.resolve(self.world.unresolved[0], give_up=give_up)
        self.go_on(*then)

    @when(lambda self: self.runs("failed", "blocked"))
    @rule(which=either, then=sequels)
    def resume(self, which, then):
        self.people.resume(self.runs("failed", "blocked")[which])
        self.go_on(*then)

    @when(lambda self: self.out_of_budget)
    @rule(then=sequels)
    def raise_a_budget(self, then):
        self.people.allow_another_paid_call(self.out_of_budget[0])
        self.go_on(*then)

    @when(lambda self: self.unfinished and self.is_restless)
    @rule(which=either, then=sequels)
    def cancel(self, which, then):
        self.people.cancel(self.unfinished[which])
        self.go_on(*then)

    @when(lambda self: self.unfinished and self.is_restless and self.people.flag_is_open)
    @rule(then=sequels)
    def pause_or_unpause(self, then):
        self.people.set_paused(not self.people.has_paused)
        self.go_on(*then)

    @when(lambda self: self.unfinished and self.is_restless and not self.people.has_paused)
    @rule(then=sequels)
    def flip_the_flag(self, then):
        self.world.set_flag(not self.people.flag_is_open)
        self.go_on(*then)

    @precondition(lambda self: self.is_over)
    @rule()
    def rest(self):
        """Hypothesis needs a rule that it can always take."""

    @invariant()
    def the_promises_hold(self):
        promises.at_most_one_effect(self.world)
        promises.nothing_leaves_without_permission(self.world)
        promises.the_ledger_agrees_with_the_provider(self.world)
        promises.a_completed_run_has_the_effect_it_asked_for(self.world)

    def teardown(self):
        with self.exits:
            if self.steps and sys.exception() is None:
                self.tally.update([*self.world.reached, "examples"], steps=self.steps)
                self.finish()

    def finish(self):
        """With no more faults, and with people doing what is asked of them, every run ends."""
        world, people = self.world, self.people
        while world.frozen:
            world.frozen.pop().thaw()
        world.set_flag(True)
        people.set_paused(False)
        for _ in range(8):
            self.go_on(SETTLED, Mishap())
            self.the_promises_hold()
            if not self.unfinished and not self.world.unresolved:
                break
            self.do_what_is_asked()
        assert not self.unfinished, [(run.reason, run.detail) for run in self.unfinished]
        in_doubt = [one for one in world.operations if one.state in ("in_flight", "unknown")]
        assert not in_doubt, [(one.kind, one.state) for one in in_doubt]
        promises.receipts_verify(world)

    def do_what_is_asked(self):
        for approval in self.pending:
            self.people.approve(approval)
        for operation in self.world.unresolved:
            # With no business key to pass it on, no run would repeat a cancelled run's call.
            is_left = operation.run_id in self.people.stopped and not operation.held_key
            has_effect = self.world.bank.refunds_of(operation)
            self.people.resolve(operation, give_up=is_left and not has_effect)
        for run in self.world.runs:
            if run.state == "failed" or run.reason == "crash_loop":
                self.people.resume(run)
            elif run.reason == "budget":
                self.people.allow_another_paid_call(run)
            elif run.reason == "key_conflict" and not self.world.unresolved:
                self.people.cancel(run)

    def go_on(self, seconds, mishap):
        world = self.world
        world.wait(seconds)
        if mishap:
            world.work(mishap)
        world.look()
        if mishap:
            promises.every_wait_has_its_cause(world)
        self.steps += 1
        world.reached.update(depth.states_of(world))
        is_busy = self.unfinished or self.world.unresolved or world.frozen or world.bank.on_the_wire
        self.is_over = not is_busy and not self.runs("failed")

    def runs(self, *states):
        return [run for run in self.world.runs if run.state in states]

    @property
    def unfinished(self):
        return [run for run in self.world.runs if not run.has_ended]

    @property
    def out_of_budget(self):
        return [run for run in self.world.runs if run.reason == "budget"]

    @property
    def pending(self):
        return [one for one in self.world.approvals if one.state == "pending"]

    @property
    def is_restless(self):
        return self.steps >= self.calm_until
