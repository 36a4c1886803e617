"""A workflow that goes through a stored set, whatever order its stored steps are in."""

import copy
import pickle
import random
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from unittest.mock import patch

import pytest
from pydantic import BaseModel

import durable_agent
from durable_agent import Backoff, StepTask, parallel, wait_for
from durable_agent.codec.sets import SetOrder
from durable_agent.reports import verification
from durable_agent.runs import dry_replay, set_orders
from tests.conftest import on_postgresql
from tests.support.provider import Crash, provider
from tests.support.world import advance, approved, drain, fresh, started

pytestmark = [pytest.mark.usefixtures("database"), on_postgresql]

NAMES = ["ann", "bob", "cy", "dee", "eve", "joanna", "kim", "lou", "max", "ned"]


class Team(BaseModel):
    members: set[str]
    by_role: dict[str, frozenset[str]] = {}


@dataclass(frozen=True)
class Box:
    days: tuple[set[date], ...]


@pytest.fixture
def names(task):
    def names(count: int = len(NAMES)) -> set[str]:
        return set(NAMES[:count])

    return task(StepTask, names)


@pytest.fixture
def shout(task):
    def shout(text: str) -> str:
        provider.call("shout", text)
        return text.upper()

    return task(StepTask, shout)


@pytest.fixture
def ticket(task):
    """It stores nothing but a hash of its input, and gives another result each time."""

    def ticket(*args) -> int:
        return provider.call("ticket", args)

    return task(StepTask, ticket)


@contextmanager
def another_process(seed=1):
    """As in version 0.1.0, each set has an order that no later pass can reproduce."""

    def shuffled(order, members):
        members = SetOrder().arrange(members)
        return random.Random(f"{seed}{members}").sample(members, len(members))

    with patch.object(set_orders.Order, "arrange", shuffled):
        yield


def notified(run, name="go", data=None):
    durable_agent.notify(run, name, data)
    drain()
    return fresh(run)


def test_sets_are_sorted_wherever_they_are_and_equal_what_went_in(workflow, task):
    days = {date(2030, 1, day) for day in range(1, 10)}
    team = Team(members=set(NAMES), by_role={"all": frozenset(NAMES)})
    seen = {}

    def load() -> tuple[Team, Box]:
        return team, Box((days,))

    def fail() -> None:
        raise LookupError(set(NAMES))

    load, fail = task(StepTask, load), task(StepTask, fail, retries=Backoff(attempts=1))

    @workflow
    def look(given: set[str], listed: list[str], plain) -> dict:
        loaded, box = load()
        assert (given, loaded, box) == (set(NAMES), team, Box((days,)))
        try:
            fail()
        except LookupError as error:
            seen["error"] = error.args[0]
        frozen, grown = loaded.by_role["all"], given - {"ann"}
        grown |= {"ann"}
        rest = given.copy()
        seen.update(given=given, listed=listed, plain=plain["names"][0], model=loaded.members)
        seen.update(frozen=frozen, grown=grown, reflected=set(NAMES) & given)
        seen.update(union=frozen.union(NAMES), copied=copy.deepcopy(loaded).members)
        seen.update(popped=[rest.pop() for _ in NAMES], event=wait_for("go"))
        assert list(box.days[0]) == sorted(days)
        assert repr(given & {"ann", "bob"}) == "{'ann', 'bob'}"
        assert type(pickle.loads(pickle.dumps(frozen))) is frozenset
        return {"team": loaded.members - {"ann"}}

    run = started(look.s(set(NAMES), set(NAMES), {"names": [set(NAMES)]}))

    assert notified(run, data=set(NAMES)).result == {"team": set(NAMES[1:])}
    assert {name: list(value) for name, value in seen.items()} == dict.fromkeys(seen, NAMES)


def test_a_step_gets_the_plain_set_back(workflow, task):
    def kinds(members: frozenset[str], team: Team, plain) -> list[str]:
        return [type(one).__name__ for one in (members, team.members, team.by_role["a"], plain)]

    kinds = task(StepTask, kinds)

    @workflow
    def relay(team: Team) -> list[str]:
        return kinds(team.by_role["a"], team, team.members)

    run = started(relay.s(Team(members={"a", "b"}, by_role={"a": {"a", "b"}})))

    assert run.result == ["frozenset", "set", "frozenset", "set"]


LOOPS = {
    "each member": lambda s, step: {name: step(name) for name in s},
    "a list of it": lambda s, step: {name: step(name) for name in list(s)},
    "a difference": lambda s, step: {name: step(name) for name in s - {"cy"}},
    "changed members": lambda s, step: {name: step(f"{name[::-1]}!") for name in s},
    "some members": lambda s, step: {n: step(n[::-1]) for n in s if "e" not in n},
    "numbered": lambda s, step: {name: step(f"{i}{name[::-1]}") for i, name in enumerate(s)},
    "popped": lambda s, step: {(name := s.pop()): step(name) for _ in range(len(s))},
    "named steps": lambda s, step: {name: step.named(name)(name[::-1]) for name in s},
    "nested": lambda s, step: {
        f"{a} {b}": step(f"{a} {b}") for a in s - set(NAMES[3:]) for b in s - set(NAMES[:7])
    },
    "two loops": lambda s, step: {
        name + end: step(name[::-1] + end) for end in "12" for name in s - {*NAMES[4:], end}
    },
}


@pytest.mark.parametrize(
    ("loop", "kind"), [*((loop, "step") for loop in LOOPS), ("named steps", "send")]
)
@pytest.mark.slow
def test_a_run_in_flight_goes_on_in_the_order_that_it_began(
    workflow, task, names, post_at_once, loop, kind
):
    def numbered(text: str) -> str:
        return f"post-{provider.call('post', text)}"

    step = post_at_once if kind == "send" else task(StepTask, numbered)

    class Pausing:
        """Waits after the fourth call, and remembers what each call was given."""

        def __init__(self, call=step, given=None):
            self.call, self.given = call, {} if given is None else given

        def named(self, name):
            return Pausing(step.named(name), self.given)

        def __call__(self, text):
            self.given[text] = self.call(text)
            if len(self.given) == 4:
                wait_for("go")

    @workflow
    def each() -> dict:
        LOOPS[loop](names(), pausing := Pausing())
        wait_for("end")
        return pausing.given

    with another_process():
        run = started(each.s())
    assert dry_replay.obstacle(run) is None
    notified(run)
    run = notified(run, "end")

    received = provider.received["post"]
    assert run.result == {text: f"post-{number}" for number, text in enumerate(received, 1)}
    assert len(received) == len(set(received)) == len(LOOPS[loop](set(NAMES), Counting()))
    assert verification.problems(run) == []


class Counting:
    def named(self, name):
        return self

    def __call__(self, text):
        return text


def test_steps_with_no_input_stay_with_their_members(workflow, names, ticket, post_at_once):
    @workflow
    def ask() -> dict:
        replies = {}
        for name in names(4):
            number = ticket()
            post_at_once(name)
            replies[name] = [number, wait_for("go")]
        return replies

    with another_process():
        run = started(ask.s())
        for _ in range(2):
            notified(run, data=provider.received["post"][-1])
    for _ in range(2):
        run = notified(run, data=provider.received["post"][-1])

    asked = provider.received["post"]
    assert asked != sorted(asked) == NAMES[:4]
    assert run.result == {name: [number, name] for number, name in enumerate(asked, 1)}


def test_the_send_that_awaits_approval_is_the_one_that_goes(workflow, names, post, reviewer):
    @workflow
    def tell() -> None:
        for name in names(3):
            post(name)

    with another_process(seed=2):
        run = approved(started(tell.s()), reviewer)
    shown = run.approvals.get(state="pending").content["text"]
    approved(run, reviewer)

    assert provider.received["post"][1:] == [shown]
    assert approved(run, reviewer).state == "completed"
    assert provider.received["post"] != sorted(provider.received["post"]) == NAMES[:3]
    assert run.approvals.count() == 3


@pytest.mark.parametrize("call", ["fan-out", "text of a send", "list for a step"])
def test_one_call_with_all_the_members_is_found_again(
    workflow, names, shout, ticket, post_at_once, call
):
    @workflow
    def at_once() -> dict:
        members, shouted = names(5 if call == "list for a step" else 10), {}
        if call == "fan-out":
            shouted = dict(zip(members, parallel(shout.s(name) for name in members), strict=True))
        elif call == "text of a send":
            post_at_once("\n".join(members))
        else:
            ticket(list(members))
        wait_for("go")
        return shouted

    with another_process():
        run = started(at_once.s())
    calls = copy.deepcopy(provider.received)
    run = notified(run)

    assert run.result == {name: name.upper() for name in calls.get("shout", ())}
    assert provider.received == calls


def test_an_async_workflow_goes_on_after_a_crash(workflow, names, shout):
    @workflow
    async def each() -> dict:
        return {name: await shout(f"{name[::-1]}") for name in await names()}

    provider.before("shout", *[None] * 5, Crash())
    with another_process():
        run = started(each.s())
    advance(31)

    assert fresh(run).result == {name: name[::-1].upper() for name in NAMES}
    assert provider.count("shout") == len(NAMES)


def test_a_loop_that_ends_early_ends_where_it_did(workflow, names, task):
    def offer(name: str) -> None:
        provider.call("offer", name)

    offer = task(StepTask, offer)

    @workflow
    def until_ann() -> list:
        offered = []
        for name in names():
            if name == "ann":
                break
            offered.append(name)
            offer(name)
            if len(offered) == 2:
                wait_for("go")
        return offered

    with another_process():
        run = started(until_ann.s())

    assert notified(run).result == provider.received["offer"] != []


def test_a_site_with_a_fixed_hash_seed_keeps_its_order(workflow, names, ticket):
    @workflow
    def at_once() -> int:
        number = ticket(list(names() - {"cy"}))
        wait_for("go")
        return number

    with patch.object(SetOrder, "of", lambda order, plain: plain):
        run = started(at_once.s())

    assert (notified(run).result, provider.count("ticket")) == (1, 1)


def test_the_order_is_searched_for_once(workflow, names, shout):
    passes = []

    @workflow
    def each() -> None:
        passes.append(1)
        for name in names():
            shout(name)
        wait_for("go")
        wait_for("end")

    with another_process():
        run = started(each.s())
    notified(run)
    passes.clear()

    assert (notified(run, "end").state, len(passes)) == ("completed", 1)


def test_a_deploy_may_add_a_step_before_the_loop(workflow, names, post_at_once, ticket):
    def define(adds_a_step):
        @workflow
        def tell() -> None:
            members = names()
            if adds_a_step:
                ticket()
            for number, name in enumerate(members):
                post_at_once(name)
                if number == 3:
                    wait_for("go")

        return tell

    with another_process():
        run = started(define(False).s())
    define(True)

    assert notified(run).state == "completed"
    assert (sorted(provider.received["post"]), provider.count("ticket")) == (NAMES, 1)


@pytest.mark.parametrize(
    ("began", "change"),
    [("today", "one text"), ("today", "a member is dropped"), ("in another order", "every text")],
)
def test_input_that_has_really_changed_blocks_until_that_is_undone(
    workflow, names, post_at_once, began, change
):
    def define(change, first=None):
        @workflow
        def tell() -> None:
            members = names() - {first if change == "a member is dropped" else None}
            for number, name in enumerate(members):
                is_changed = change == "every text" or (change == "one text" and name == first)
                post_at_once(f"Hi {name}" if is_changed else f"Dear {name}")
                if number == 3:
                    wait_for("go")

        return tell

    if began == "today":
        run = started(define(None).s())
    else:
        with another_process():
            run = started(define(None).s())
    define(change, provider.received["post"][1].removeprefix("Dear "))

    run = notified(run)

    assert run.reason == "input_changed"
    assert dry_replay.obstacle(run) == run.detail
    assert provider.count("post") == 4

    define(None)
    durable_agent.resume(run)
    drain()
    assert fresh(run).state == "completed"
    assert sorted(provider.received["post"]) == [f"Dear {name}" for name in NAMES]


def test_a_revised_run_reuses_the_steps_of_its_loop(workflow, names, write, ticket):
    @workflow
    def each(note: str) -> None:
        ticket(note)
        for name in names():
            write(name)

    with another_process():
        run = started(each.s("first"))
    durable_agent.revise(run, input="second")
    drain()

    assert fresh(run).state == "completed"
    assert (provider.count("write"), provider.count("ticket")) == (len(NAMES), 2)
