"""A run's stored steps, as a replay finds them again.

A step's *label* is its task's name, or the one given with `named()`. Its *name* is the label and a
number for repeats: `draft`, then `draft#2`. A step is *passed* once this pass has given its name to
a call. Plain code passes steps in order. Branches may call theirs in any order, so they find them
by input.

Two guards keep a changed workflow from doing harm. `Journal.find` blocks the run if a stored step
is called with other input, and `Journal.guard` blocks it if an earlier call was skipped.
"""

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
        # The steps that no revision has set aside, by name.
        self._live = {step.name: step for step in steps if step.state != StepState.SUPERSEDED}
        self._kept = {_work(step): step for step in self._live.values() if step.is_kept}
        self._unpassed = {name: step for name, step in self._live.items() if not step.is_kept}
        # For each label, how many steps are passed without a gap.
        self._occurrences: Counter[str] = Counter()
        self._passed_ahead: set[str] = set()  # The names that branches passed beyond such a gap.
        self._by_input: dict[str, dict[str, deque[Step]]] = {}
        self._naming = threading.Lock()  # Branches are matched outside the engine's turns.
        self._answers: dict[tuple[object, int], bool] = {}
        # False once this pass works on a step. The journal does not see what is stored from then
        # on.
        self.is_up_to_date = True
        orders = [step.end_order for step in steps if step.end_order is not None]
        self.has_branched, self.next_end_order = bool(orders), max(orders, default=-1) + 1

    def name_next(self, label: str) -> str:
        """Pass the next step with this label, and return its name: `draft`, then `draft#2`."""
        with self._naming:
            self._pass(name := self._next_name(label), label)
        return name

    def name_closest(self, label: str, hashes: str) -> str:
        """Name a branch's call whose input a revision has changed, so that it matches no step.

        It takes the name of the older step with which it has the most arguments in common.
        """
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
        """Pass the first step with this label and input. Returns its name and its row, or None.

        The row is None if a revision has set the step aside. Branches need not call their steps in
        the order in which they once did. With a `branch`, a step of that one comes first, and one
        of another does not count.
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
        """The oldest unpassed step of this revision, unless it is at or after `before`."""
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
        """Keep a step that must wait, since this pass may try it again after another branch."""
        self._live[step.name] = step

    def unpassed(self, node_index: int) -> Iterator[Step]:
        """The stored steps of one task of the plan that this pass has not come to, oldest first."""
        return (step for step in self._unpassed.values() if step.node_index == node_index)

    def bookmark(self) -> Callable[[], None]:
        """Returns a function that rewinds to here, so that the later steps can be passed again."""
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
                # It is set aside in the commit that starts the new children.
                self.replaced[name] = step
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
        """Why a `call` of this kind must not be made, if an earlier call was skipped.

        A revision may rightly take another path. So a step from before the revision counts only if
        it has sent, and then it blocks only another send.
        """
        before = self._set_aside.get(name)
        is_ordered_again = before is not None and self._ask(revising.has_sent, before)
        # Steps stored after this one are not skipped: a resume goes back to an earlier step.
        with self._naming:
            earlier = list(takewhile(lambda one: one.position <= position, self._unpassed.values()))
        for step in earlier:
            if not self._guards(step):
                with self._naming:  # Drop it, so that a long run does not check it at every call.
                    self._unpassed.pop(step.name, None)
            elif step.revision == self.lease.revision or (
                call == Kind.SEND and not is_ordered_again
            ):
                return causes.OPERATION_SKIPPED(step=step.name, label=step.name.partition("#")[0])
        return None

    def _guards(self, step: Step) -> bool:
        """Whether skipping this step matters, because it or its runs may have made a call."""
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
        """The first unpassed step with this label and input.

        A step that a revision set aside counts too, so that its replacement takes its name.
        """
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
        """Answer a question about a step with a query, at most once in a pass."""
        if (key := (question, step.position)) not in self._answers:
            self._answers[key] = self._read(partial(question, step))
        return self._answers[key]

    def _read(self, query: Callable[[], T]) -> T:
        """Make a query for a guard.

        A guard also runs when a step's body starts a run. `Lease.read` would then take the body's
        open transaction for a leak and roll it back, so the body's own connection is used.
        """
        is_in_a_step = context.active() and not context.flow()
        return CALLERS.run(query) if is_in_a_step else self.lease.read(query)


def has_ended(step: Step) -> bool:
    """Whether a replay is given its result or its error, and does no work on it."""
    return step.result_json is not None or (step.state == StepState.FAILED and bool(step.error))


def ended_as(step: Step) -> tuple[bool, int, int]:
    """A sort key for the order in which steps ended. With no branches, that is their position."""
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
    """What a step does, whatever it is named: its task and its input."""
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
