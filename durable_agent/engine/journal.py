"""A run's stored steps, found by name, and the two guards of a replay."""

from collections import Counter
from collections.abc import Callable, Sequence

from durable_agent import codec
from durable_agent.engine import outcomes
from durable_agent.engine.call import Suspend
from durable_agent.engine.patience import patiently
from durable_agent.engine.spec import StepSpec
from durable_agent.evidence.hashes import is_same_input, without_notes
from durable_agent.models import Step
from durable_agent.rules import holds
from durable_agent.rules.plan import Plan
from durable_agent.rules.states import Kind, StepState
from durable_agent.store import leases, revisions
from durable_agent.store.leases import Entry, Lease


class Journal:
    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        entries = patiently(lambda: leases.entries(lease)) if lease.has_steps else []
        starters = patiently(lambda: leases.positions_that_started_runs(lease)) if entries else ()
        self.size = len(entries)
        # Whether the run's end has more to close than its own row.
        self.has_operations = bool(lease.revision) or any(
            e.attempts is not None or e.kind == Kind.CHILDREN for e in entries
        )
        self.last_link = max((entry.link for entry in entries), default=-1)
        self.replaced: dict[str, Step] = {}  # Fan-outs whose input a revision has changed.
        self.predecessors = Counter(e.name for e in entries if e.state == StepState.SUPERSEDED)
        self._live = {one.name: one for one in entries if one.state != StepState.SUPERSEDED}
        self._set_aside = {one.name: one for one in entries if one.state == StepState.SUPERSEDED}
        self._kept = {_work(one): one for one in self._live.values() if one.is_kept}
        self._unpassed = {
            name: one
            for name, one in self._live.items()
            if (one.attempts or one.kind == Kind.CHILDREN or one.position in starters)
            and not one.is_kept
        }
        self._occurrences: Counter[str] = Counter()
        self._answers: dict[tuple[object, int], bool] = {}

    def name_next(self, label: str) -> str:
        """`draft`, then `draft#2`: never an attempt number or a time."""
        name = self._next_name(label)
        self._occurrences[label] += 1
        self._unpassed.pop(name, None)
        return name

    def has_next(self, label: str, hashes: str) -> bool:
        """Whether the next step with this label is stored already, and with this input."""
        entry = self._live.get(self._next_name(label))
        return entry is not None and is_same_input(entry.input_hashes, hashes)

    def _next_name(self, label: str) -> str:
        earlier = self._occurrences[label]
        return f"{label}#{earlier + 1}" if earlier else label

    def result(self, name: str, hashes: str, task: str) -> str | None:
        """The quick way: the stored result of a step about which there is nothing else to say."""
        entry = self._live.get(name)
        if entry is None or entry.dispute or entry.revision != self.lease.revision:
            return None
        is_same = entry.task == task and is_same_input(entry.input_hashes, hashes)
        return entry.result_json if is_same else None

    def find(
        self, name: str, hashes: str, spec: StepSpec | None, plans: Sequence[Plan]
    ) -> Step | None:
        """The first guard: the stored step, unless a revision has changed its input."""
        if (entry := self._live.get(name)) is None:
            return None
        step = patiently(lambda: leases.step(self.lease, entry.position))
        is_revised = step.revision < self.lease.revision
        if changed := _changes(step, hashes, spec):
            if not is_revised:
                raise Suspend(holds.input_changed(name, changed))
            if spec and spec.kind == step.kind == Kind.CHILDREN:
                self.replaced[name] = step  # It is set aside as its successor is spawned.
                can_go = patiently(lambda: revisions.can_replace(step, plans))
            else:
                can_go = self.supersede(step)
            if not can_go:
                raise Suspend(holds.sent_with_other_input(name, changed))
            self.predecessors[name] += 1
            return None
        if is_revised:
            step.revision = self.lease.revision
            self.save(step)
        if step.operation and step.result_json is not None:
            outcomes.stop_if_disputed(name, step.operation)
        return step

    def supersede(self, step: Step) -> bool:
        return patiently(lambda: revisions.supersede(self.lease, step))

    def save(self, step: Step) -> None:
        patiently(lambda: leases.checkpoint(self.lease, step))

    def guard(self, step: Step, call: Kind) -> None:
        """The second, before a call leaves: one that the replay has missed may be this one."""
        if skipped := self.skipped(step.name, step.position, call):
            raise Suspend(holds.operation_skipped(skipped))
        for _, hashes in self._kept:
            codec.opened(hashes)
        kept = self._kept.get(_work(step))
        if kept and kept.name != step.name and self._ask(revisions.has_sent, kept):
            raise Suspend(holds.repeats_a_kept_send(step.name, kept.name))

    def skipped(self, name: str, position: int, call: Kind) -> str | None:
        """A revision may take another path, so of older steps only sends guard, and only sends."""
        before = self._set_aside.get(name)
        is_ordered_again = before is not None and self._ask(revisions.has_sent, before)
        for entry in self._unpassed.values():
            if entry.position > position:
                break  # It came after this step, as when a failed one is resumed.
            if entry.revision == self.lease.revision:
                if entry.attempts or self._ask(revisions.may_have_called, entry):
                    return entry.name
            elif (
                call == Kind.SEND and not is_ordered_again and self._ask(revisions.has_sent, entry)
            ):
                return entry.name
        return None

    def _ask(self, question: Callable[[Step], bool], entry: Entry) -> bool:
        if (key := (question, entry.position)) not in self._answers:
            self._answers[key] = patiently(
                lambda: question(leases.step(self.lease, entry.position))
            )
        return self._answers[key]


def _work(step: Entry | Step) -> tuple[str, str]:
    return step.task, without_notes(step.input_hashes)


def _changes(stored: Step, hashes: str, spec: StepSpec | None) -> list[str]:
    if spec and spec.kind != stored.kind and spec.types.task != stored.task:
        return ["its task"]  # Two tasks have been given one name.
    if stored.is_kept or stored.input_hashes == hashes:
        return []
    before, now = codec.loads(stored.input_hashes), codec.loads(hashes)
    different = [
        spec.types.name_at(int(key)) if spec and key.isdecimal() else key
        for key in {**before, **now}
        if not is_same_input(before.get(key), now.get(key))
    ]
    return [name for name in different if not (spec and name in spec.volatile)]
