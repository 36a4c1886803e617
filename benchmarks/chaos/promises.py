"""The five promises, as checks of plain records. Each names what breaches it."""

from collections import Counter
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace

from benchmarks.chaos.provider import Call
from benchmarks.chaos.work import Deed


@dataclass
class Records:
    # What the users and the provider know.
    deeds: dict[str, Deed]
    accepted: dict[str, str]  # The state that each run should end in, by its key.
    approved: dict[str, tuple[str, float]]
    effects: dict[str, list[Call]]
    # What the site's database says.
    states: dict[str, str]
    entries: Counter[str]  # The rows that atomic steps wrote.
    attested: set[str]  # The provider's numbers, in receipts that verify.
    unknown: set[str]
    lost_answers: Counter[str]  # Of each model call, the attempts that are on record as unknown.
    resent: Counter[str]  # By a person.
    problems: list[str]

    def operations(self) -> Iterator[tuple[Deed, list[Call]]]:
        return ((d, self.effects.get(d.name, [])) for d in self.deeds.values() if not d.is_step)


def lost(records: Records) -> Iterator[str]:
    for key, ending in records.accepted.items():
        if (state := records.states.get(key, "gone")) != ending:
            yield f"Run {key} is {state}, and should be {ending}."
    for name, deed in records.deeds.items():
        if deed.review != "reject" and not records.effects.get(name):
            yield f"{name} ({deed.task}) never reached the provider."
        elif deed.task == "atomic" and not records.entries[name]:
            yield f"{name} (atomic) left no row."


def repeated(records: Records) -> Iterator[str]:
    """A step is stored by the time that a later one quotes its number.

    A worker that stalled before then may still make its call, but can never store the step.
    """
    quoted: dict[int, float] = {}
    for calls in records.effects.values():
        for call in calls:
            quoted[call.after] = min(call.at, quoted.get(call.after, call.at))
    for name, calls in records.effects.items():
        stored = [quoted[call.number] for call in calls if call.number in quoted]
        if len(stored) > 1 or any(call.since > at for call in calls for at in stored):
            yield f"{name} ran again once it was stored: {calls}"
    for name, rows in records.entries.items():
        if rows > 1:
            yield f"{name} (atomic) left {rows} rows."


def duplicated(records: Records) -> Iterator[str]:
    for deed, calls in records.operations():
        bought_again = 1 + records.resent[deed.name] if deed.task == "model" else 0
        if len(calls) > 1 + bought_again:
            yield f"{deed.name} ({deed.task}) had {len(calls)} effects: {calls}"


def unapproved(records: Records) -> Iterator[str]:
    for deed, calls in records.operations():
        allowed = (deed.text, 0) if deed.review == "waived" else records.approved.get(deed.name)
        for call in calls:
            if not allowed or call.text != allowed[0] or call.at < allowed[1]:
                yield f"{call} left, and what was approved is {allowed}."


def unattested(records: Records) -> Iterator[str]:
    yield from records.problems
    real = set()
    for deed, calls in records.operations():
        real |= {str(call.number) for call in calls}
        unnamed = [call for call in calls if str(call.number) not in records.attested]
        if len(unnamed) > records.lost_answers[deed.name] and deed.name not in records.unknown:
            yield f"{unnamed[0]} has no receipt, and is not shown as unknown."
    for number in records.attested - real:
        yield f"A receipt names the effect {number}, which the provider never had."


CHECKS: dict[str, Callable[[Records], Iterator[str]]] = {
    "1. Runs and calls lost": lost,
    "2. Stored steps that ran again": repeated,
    "3. Duplicate effects": duplicated,
    "4. Sends without approval": unapproved,
    "5. Effects without a receipt": unattested,
}


def breaches(records: Records) -> dict[str, list[str]]:
    return {label: list(check(records)) for label, check in CHECKS.items()}


def overlooked(records: Records) -> list[str]:
    """Plant each kind of breach in a copy of sound records. Returns those that no check finds."""
    return [what for what, check, forged in _forgeries(records) if not any(check(forged))]


def _forgeries(true: Records) -> Iterator[tuple[str, Callable[[Records], Iterator[str]], Records]]:
    def arrived(*calls: Call) -> Records:
        return replace(true, effects={**true.effects, calls[0].name: list(calls)})

    name, (_, approved_at) = next(iter(true.approved.items()))
    [sent] = true.effects[name]
    by_number = {call.number: call for calls in true.effects.values() for call in calls}
    quoting = next(call for call in by_number.values() if call.after)
    step = by_number[quoting.after]
    states = copy(true.states)
    del states[next(iter(true.accepted))]

    yield "a lost run", lost, replace(true, states=states)
    yield "a lost send", lost, replace(true, effects={**true.effects, name: []})
    yield (
        "a step run again",
        repeated,
        arrived(step, replace(step, number=-1, since=quoting.at + 1)),
    )
    yield "an atomic write made twice", repeated, replace(true, entries=true.entries + true.entries)
    yield "a duplicate", duplicated, arrived(sent, replace(sent, number=-1))
    yield "an unapproved send", unapproved, replace(true, approved={})
    yield "a send of other content", unapproved, arrived(replace(sent, text="Other"))
    yield "a send before its approval", unapproved, arrived(replace(sent, at=approved_at - 1))
    yield (
        "a missing receipt",
        unattested,
        replace(true, attested=true.attested - {str(sent.number)}),
    )
    yield "a receipt for nothing", unattested, replace(true, attested=true.attested | {"-1"})
