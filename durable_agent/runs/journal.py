"""A run's stored steps, found by name, and the two guards of a replay."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, count, islice, takewhile
from typing import TypeVar

from django.db.models import F
from django.utils.functional import cached_property

from durable_agent import codec
from durable_agent.evidence.hashes import (
    CONVERSATION,
    conversation_of,
    is_same_input,
    without_notes,
)
from durable_agent.models import Run, Step
from durable_agent.rules import causes
from durable_agent.rules.causes import Stop
from durable_agent.rules.plan import Plan
from durable_agent.rules.states import Kind, StepState
from durable_agent.runs import revising
from durable_agent.runs.conversations import StoredModelCalls
from durable_agent.sends import results
from durable_agent.steps import context
from durable_agent.steps.call import Suspend
from durable_agent.steps.spec import StepSpec
from durable_agent.store.connections import CALLERS
from durable_agent.store.leases import Lease

T = TypeVar("T")

_MAX_COMPARED = 100


class Journal:
    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self._model_calls = StoredModelCalls(lease)
        self._attempted: set[int] = set()  # The positions of steps whose call has been attempted.
        self._disputed: set[int] = set()
        steps = self._load() if lease.has_steps else []
        self.size = len(steps)
        self.last_node = max((step.node_index for step in steps), default=-1)
        self.replaced: dict[str, Step] = {}  # Fan-outs whose input a revision has changed.
        set_aside = [step for step in steps if step.state == StepState.SUPERSEDED]
        self.predecessors = Counter(step.name for step in set_aside)
        self._set_aside = {step.name: step for step in set_aside}
        self._live = {step.name: step for step in steps if step.state != StepState.SUPERSEDED}
        self._kept = {_work(step): step for step in self._live.values() if step.is_kept}
        self._unpassed = {name: step for name, step in self._live.items() if not step.is_kept}
        self._occurrences: Counter[str] = Counter()  # So many of each label are passed in a row.
        self._passed_ahead: set[str] = set()  # By branches that were ahead of their order.
        self._by_input: dict[str, dict[str, deque[Step]]] = {}
        self._naming = threading.Lock()  # Branches are matched outside the engine's turns.
        self._answers: dict[tuple[object, int], bool] = {}
        self.is_up_to_date = True  # Until the pass works on a step, which is not noted here.
        orders = [step.end_order for step in steps if step.end_order is not None]
        self.has_branched, self.next_end_order = bool(orders), max(orders, default=-1) + 1

    def name_next(self, label: str) -> str:
        """`draft`, then `draft#2`: never an attempt number or a time."""
        with self._naming:
            self._pass(name := self._next_name(label), label)
        return name

    def name_closest(self, label: str, hashes: str) -> str:
        """The same for a revised call of a branch, whose old step has most of its arguments."""
        wanted = codec.loads(without_notes(hashes)).items()

        def likeness(step: Step) -> int:
            return len(wanted & codec.loads(without_notes(step.input_hashes)).items())

        with self._naming:
            ahead = (one for one in self._unpassed_of(label) if one.revision < self.lease.revision)
            step = max(islice(ahead, _MAX_COMPARED), key=likeness, default=None)
            self._pass(name := step.name if step else self._next_name(label), label)
        return name

    def pass_by_input(
        self, label: str, hashes: str, spec: StepSpec | None, branch: str | None
    ) -> tuple[str, Step | None] | None:
        """The name of the first unpassed step with this label and input, and it unless set aside.

        Branches need not call their steps in the order in which they once did. With a `branch`, a
        step of that one comes first, and one of another does not count.
        """
        with self._naming:
            if (step := self._first_with_input(label, hashes, spec, branch)) is None:
                return None
            self._pass(step.name, label)
        return step.name, self._live.get(step.name)

    def ahead(self, label: str, hashes: str) -> Step | None:
        """A stored step with this label and input that this pass has not come to."""
        with self._naming:
            step = self._first_with_input(label, hashes, None, None)
        return self._live.get(step.name) if step else None

    def peek(self, label: str, hashes: str, spec: StepSpec | None) -> tuple[Step | None, bool]:
        """The next step with this label if it is stored, and whether it had other input."""
        if (step := self._live.get(self._next_name(label))) is None:
            return None, False
        return step, bool(
            self._model_calls.that_matter(_changes(step, hashes, spec), step, hashes, spec)
        )

    def first_unpassed(self, node_index: int, before: int | None) -> Step | None:
        """The oldest step of this revision that no branch has come to, if before that position."""
        with self._naming:
            ours = (one for one in self.unpassed(node_index) if one.revision == self.lease.revision)
            step = next(ours, None)
        return step if step and (before is None or step.position < before) else None

    def has_older_steps(self, node_index: int) -> bool:
        """Whether steps of an earlier revision are still ahead of this pass."""
        if not self.lease.revision:
            return False
        with self._naming:
            return any(one.revision < self.lease.revision for one in self.unpassed(node_index))

    def note_waiting(self, step: Step) -> None:
        """This pass may come back to it, when another branch's call has ended."""
        self._live[step.name] = step

    def unpassed(self, node_index: int) -> Iterator[Step]:
        """The stored steps of one task of the plan that this pass has not come to, oldest first."""
        return (step for step in self._unpassed.values() if step.node_index == node_index)

    def bookmark(self) -> Callable[[], None]:
        """A function that goes back to here, so that the steps from here on are found again."""
        occurrences, unpassed = self._occurrences.copy(), self._unpassed.copy()
        ahead = self._passed_ahead.copy()

        def rewind() -> None:
            self._occurrences, self._unpassed = occurrences.copy(), unpassed.copy()
            self._passed_ahead, self._by_input = ahead.copy(), {}

        return rewind

    def find(
        self, name: str, hashes: str, spec: StepSpec | None, plans: Sequence[Plan]
    ) -> Step | None:
        """The stored step, or None if it is new or a revision has changed its input.

        This is the first guard. Any other change of its input blocks the run, since the stored
        result would no longer be the answer to what is asked. A model's settings do not count.
        """
        step = self._live.get(name)
        self.is_up_to_date &= step is not None and has_ended(step)
        different = _changes(step, hashes, spec) if step else []
        if (different or not step) and (taken := self._model_calls.given_away(hashes, spec)):
            raise Suspend(causes.TURN_TAKEN(step=taken))
        if step is None:
            return None
        is_revised = step.revision < self.lease.revision
        if changed := self._model_calls.that_matter(different, step, hashes, spec):
            if not is_revised:
                raise Suspend(causes.INPUT_CHANGED(step=name, arguments=changed))
            if spec and spec.kind == step.kind == Kind.CHILDREN:
                self.replaced[name] = step  # It is set aside as its successor is spawned.
                can_go = self.lease.read(partial(revising.can_replace, step, plans))
            else:
                can_go = self.supersede(step)
            if not can_go:
                raise Suspend(causes.SENT_WITH_OTHER_INPUT(step=name, arguments=changed))
            self.predecessors[name] += 1
            self.is_up_to_date = False
            return None
        if different and self._model_calls.can_replace(step, self.predecessors[name]):
            self.supersede(step)
            self.predecessors[name] += 1
            return None
        if different:
            self._model_calls.note_given(step)
        if is_revised:
            step.revision = self.lease.revision
            self.reuse(step)
        if step.operation_id and step.position in self._disputed and step.result_json is not None:
            results.stop_if_disputed(name, self.lease.run.operation(step.operation_id).row)
        return step

    def supersede(self, step: Step) -> bool:
        return self.lease.commit(partial(revising.supersede, step))

    def reuse(self, step: Step) -> None:
        """Note that this revision has passed it. Only a step that may be in review takes a lock."""
        is_in_review = step.operation_id and not has_ended(step)
        if is_in_review or step.kind == Kind.CHILDREN or step.position in self._starters:
            self.lease.commit(partial(revising.reuse, step.snapshot()))
        else:
            self.save(step)

    def save(self, step: Step) -> None:
        stored = step.snapshot()
        self.lease.commit(lambda run: run.save_step(stored))

    def guard(self, step: Step, call: Kind) -> None:
        """The second guard: block the run if this replay skipped a call that an earlier pass made.

        A deploy may have renamed that call to this one, and making it would repeat the effect.
        """
        if stop := self.skipped(step.name, step.position, call):
            raise Suspend(stop)
        if not self._kept:
            return
        for _, hashes in self._kept:
            codec.opened(hashes)
        kept = self._kept.get(_work(step))
        if kept and kept.name != step.name and self._ask(revising.has_sent, kept):
            raise Suspend(causes.REPEATS_A_KEPT_SEND(step=step.name, kept_step=kept.name))

    def skipped(self, name: str, position: int, call: Kind) -> Stop | None:
        """A revision may take another path, so of older steps only sends guard, and only sends."""
        before = self._set_aside.get(name)
        is_ordered_again = before is not None and self._ask(revising.has_sent, before)
        # Later steps do not count, as when a failed one is resumed.
        with self._naming:
            earlier = list(takewhile(lambda one: one.position <= position, self._unpassed.values()))
        for step in earlier:
            if not self._guards(step):
                with self._naming:  # So that a long run does not look at it again.
                    self._unpassed.pop(step.name, None)
            elif step.revision == self.lease.revision or (
                call == Kind.SEND and not is_ordered_again
            ):
                return causes.OPERATION_SKIPPED(step=step.name, label=step.name.partition("#")[0])
        return None

    def _guards(self, step: Step) -> bool:
        is_attempted = step.position in self._attempted
        if not (is_attempted or step.kind == Kind.CHILDREN or step.position in self._starters):
            return False
        if step.revision == self.lease.revision:
            return is_attempted or self._ask(revising.may_have_called, step)
        return step.kind != Kind.PAID and self._ask(revising.has_sent, step)

    def _load(self) -> list[Step]:
        rows = Step.objects.filter(run=self.lease.run_id).order_by("position")
        of_operation = {
            "calls": F("operation__attempt_count"),
            "dispute": F("operation__dispute"),
            "owner": F("operation__run"),
        }
        names = [field.attname for field in Step._meta.concrete_fields]
        steps = []
        for row in self.lease.read(lambda: list(rows.values(*names, **of_operation))):
            if row.pop("calls"):
                self._attempted.add(row["position"])
            if row.pop("dispute"):
                self._disputed.add(row["position"])
            if row.pop("owner") not in (None, self.lease.run_id):
                self.lease.run.shared_operation_ids.add(row["operation_id"])
            steps.append(Step.unsaved(**row))
        return steps

    @cached_property
    def _starters(self) -> set[int | None]:
        """The positions of the steps that have started runs."""
        started = Run.objects.filter(origin_id=self.lease.run_id)
        return self._read(lambda: set(started.values_list("origin_position", flat=True)))

    def _next_name(self, label: str) -> str:
        return _numbered(label, self._occurrences[label] + 1)

    def _pass(self, name: str, label: str) -> None:
        self._unpassed.pop(name, None)
        self._passed_ahead.add(name)
        while (name := self._next_name(label)) in self._passed_ahead:
            self._passed_ahead.remove(name)
            self._occurrences[label] += 1

    def _first_with_input(
        self, label: str, hashes: str, spec: StepSpec | None, branch: str | None
    ) -> Step | None:
        """A step that was set aside counts too, so that its successor takes its name."""
        name = self._next_name(label)
        step = self._live.get(name) or self._set_aside.get(name)
        if step is None or (step.input_hashes == hashes and branch in (None, step.branch)):
            return step
        if label not in self._by_input:
            index = self._by_input.setdefault(label, defaultdict(deque))
            for step in self._unpassed_of(label):
                index[_lasting_input(step.input_hashes, spec)].append(step)
                if conversation := conversation_of(step.input_hashes):
                    index[conversation].append(step)
        alike = self._unpassed_under(_lasting_input(hashes, spec), label, branch)
        # Failing that, a call to a model takes one with its conversation and other settings.
        others = self._unpassed_under(conversation_of(hashes) or "", label, branch)
        return next(chain((one for one in alike if not _changes(one, hashes, spec)), others), None)

    def _unpassed_under(self, key: str, label: str, branch: str | None) -> Iterator[Step]:
        alike = self._by_input[label].get(key, deque())
        while alike and self._is_passed(alike[0].name, label):
            alike.popleft()
        # A step that version 0.1.0 stored has no branch.
        of_branch = (one for its in (branch, "") for one in alike if its in (None, one.branch))
        return (one for one in of_branch if not self._is_passed(one.name, label))

    def _unpassed_of(self, label: str) -> Iterator[Step]:
        for name in map(partial(_numbered, label), count(self._occurrences[label] + 1)):
            if (step := self._live.get(name) or self._set_aside.get(name)) is None:
                return
            if name not in self._passed_ahead:
                yield step

    def _is_passed(self, name: str, label: str) -> bool:
        number = int(name[len(label) + 1 :] or 1)
        return number <= self._occurrences[label] or name in self._passed_ahead

    def _ask(self, question: Callable[[Step], bool], step: Step) -> bool:
        if (key := (question, step.position)) not in self._answers:
            self._answers[key] = self._read(partial(question, step))
        return self._answers[key]

    def _read(self, query: Callable[[], T]) -> T:
        """The guard also runs when a body starts a run. A transaction is no leak at that point."""
        is_in_a_step = context.active() and not context.flow()
        return CALLERS.run(query) if is_in_a_step else self.lease.read(query)


def has_ended(step: Step) -> bool:
    """Whether a replay is given its result or its error, and does no work on it."""
    return step.result_json is not None or (step.state == StepState.FAILED and bool(step.error))


def ended_as(step: Step) -> tuple[bool, int, int]:
    """Sorts steps as they ended. Those that ran one at a time did so in their own order."""
    return step.end_order is not None, step.end_order or 0, step.position


def _numbered(label: str, number: int) -> str:
    return f"{label}#{number}" if number > 1 else label


def _lasting_input(hashes: str, spec: StepSpec | None) -> str:
    """Text that is equal for two inputs between which `_changes` finds no difference."""
    named = codec.loads(without_notes(hashes)).items()
    return str([(key, one) for key, one in named if not _is_volatile(key, spec)])


def _name_of(key: str, spec: StepSpec | None) -> str:
    return spec.types.name_at(int(key)) if spec and key.isdecimal() else key


def _is_volatile(key: str, spec: StepSpec | None) -> bool:
    return spec is not None and _name_of(key, spec) in spec.volatile


def _work(step: Step) -> tuple[str, str]:
    return step.task, without_notes(step.input_hashes)


def _changes(stored: Step, hashes: str, spec: StepSpec | None) -> list[str]:
    """The names of the arguments that differ from those of the stored step."""
    stands = spec and stored.task in spec.also_stored_as and stored.state == StepState.COMPLETED
    if spec and spec.kind != stored.kind and spec.types.task != stored.task and not stands:
        return ["its task"]  # Two tasks have been given one name.
    if stored.is_kept or stored.input_hashes == hashes:
        return []
    before, now = codec.loads(stored.input_hashes), codec.loads(hashes)
    keys = (key for key in before | now if key != CONVERSATION)
    different = (key for key in keys if not is_same_input(before.get(key), now.get(key)))
    return [_name_of(key, spec) for key in different if not _is_volatile(key, spec)]
