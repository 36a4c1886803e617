"""A run in memory, as a decision reads and changes it.

Each part is loaded when it is first needed, and kept in step with the decision's own changes. What
the run owns is covered by one fence, on its `change_count`. What it shares with other runs, such as
the pauses and the budget, adds a fence of its own when it is read.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any, TypeVar
from uuid import UUID

from django.db.models import QuerySet
from django.utils.functional import cached_property

from durable_agent import db
from durable_agent.errors import Unreadable
from durable_agent.models import (
    Approval,
    Attempt,
    BudgetUsage,
    Observation,
    Operation,
    Receipt,
    Run,
    Step,
)
from durable_agent.models.base import Table
from durable_agent.models.indexes import MOVING
from durable_agent.rules.states import RunState, StepState
from durable_agent.store import ancestry, budgets, commit, pauses
from durable_agent.store.changes import BudgetUse, Changes, FenceFailed, Verb, Write
from durable_agent.store.loaded_operation import LoadedOperation

T = TypeVar("T")


class LoadedRun:
    def __init__(self, row: Run, changes: Changes | None = None) -> None:
        """Without `changes`, the row is locked and each change is written at once."""
        self.row, self.id, self.now = row, row.id, row.now
        self.changes = changes
        self.is_locked = True
        self.is_changed = False
        #: A lease sets it, so that each query borrows one of the engine's connections.
        self.reader: Callable[[Callable[[], Any]], Any] | None = None
        #: Operations of other runs that this one's steps share through a business key.
        self.shared_operation_ids: set[UUID] = set()
        self.operations: dict[UUID, LoadedOperation] = {}  # Those that are loaded.
        self.has_loaded_open_operations = False
        self._budget: BudgetUsage | None = None
        self._has_budget_row = True

    # Reading

    def read(self, query: Callable[[], T], /) -> T:
        found: T = self.reader(query) if self.reader else query()
        return found

    def operation(self, operation_id: UUID) -> LoadedOperation:
        if (operation := self.find_operation(operation_id)) is None:
            raise Operation.DoesNotExist(f"No operation has the id {operation_id}.")
        return operation

    def find_operation(self, operation_id: UUID) -> LoadedOperation | None:
        if operation_id not in self.operations and not self.is_locked:
            self.open_operations()  # It is most likely one of these, and the gate needs them all.
        if operation_id not in self.operations:
            self._load(Operation.objects.filter(pk=operation_id))
        return self.operations.get(operation_id)

    def open_operations(self) -> list[LoadedOperation]:
        """The run's own operations that are pending, in flight, unknown or disputed."""
        if not self.has_loaded_open_operations:
            self._load(Operation.objects.open().filter(run_id=self.id))
            self.has_loaded_open_operations = True
        return [one for one in self.operations.values() if one.is_open and one.is_own]

    def shared_operations(self) -> list[LoadedOperation]:
        if missing := self.shared_operation_ids - self.operations.keys():
            for ids in db.chunks(list(missing)):
                self._load(Operation.objects.filter(pk__in=ids))
        shared = [self.operations[pk] for pk in sorted(self.shared_operation_ids)]
        self._fence([one.row for one in shared], ["revision"], is_shared=True)
        return shared

    def key_holder(self, key_hash: str) -> LoadedOperation | None:
        """The operation that holds this business key, if any.

        None needs no fence: if another run takes the key meanwhile, a unique index refuses our
        commit.
        """
        holders = self._load(Operation.objects.filter(held_key=key_hash))
        return holders[0] if holders else None

    @cached_property
    def last_receipt(self) -> tuple[int, str | None]:
        """The sequence and the hash at the end of its chain."""
        chain = Receipt.objects.filter(run=self.id).order_by("-sequence")
        return self.read(chain.values_list("sequence", "hash").first) or (0, None)

    @cached_property
    def has_unfinished_children(self) -> bool:
        return bool(self.read(Run.objects.unfinished().filter(parent=self.id).exists))

    @cached_property
    def ancestry(self) -> ancestry.Ancestry:
        """What the runs above this one make of it.

        It needs no fence, since revising or cancelling a run raises the `change_count` of those
        below it.
        """
        if not (self.row.parent_id or self.row.origin_id):
            return ancestry.NONE
        return self.read(lambda: ancestry.of(self.row))

    @cached_property
    def known_pauses(self) -> pauses.Pauses:
        return self.read(lambda: pauses.load(lock=self.is_locked))

    def pauses(self) -> pauses.Pauses:
        if not self.is_locked:
            self._fence([self.known_pauses.switch], ["revision"], is_shared=True)
        return self.known_pauses

    def forget_pauses(self) -> None:
        """Read the pauses afresh next time. No fence shows that an outage has begun or ended."""
        vars(self).pop("known_pauses", None)

    def commits_before(self, moment: datetime) -> bool:
        """Whether that moment is still to come. If so, the commit is refused once it has passed."""
        if self.now < moment and self.changes:
            self.changes.expire_at(moment)
        return self.now < moment

    # Changing

    def add(self, row: Table, verb: Verb = Verb.INSERT) -> None:
        self.is_changed = True
        if self.changes:
            self.changes.add(row, verb)
        else:
            commit.apply([Write(verb, row)])

    def change(self, row: Table, **fields: Any) -> None:
        vars(row).update(fields)
        self.is_changed = True
        if self.changes:
            self.changes.update(row, fields)
        else:
            commit.apply([Write(Verb.UPDATE, row, tuple(fields))])

    def add_operation(self, row: Operation) -> LoadedOperation:
        """A new operation, together with its payload."""
        self.add(row)
        self.add(row.payload)
        operation = self.operations[row.id] = LoadedOperation.new(row, self)
        return operation

    def use_budget(self, use: Callable[[BudgetUsage], T]) -> T:
        """`use` reads the row that counts this run's paid calls, and may set its totals.

        Like a decision, it may be called again. There is no row until the first call is made.
        """
        if self._budget is None:
            self.assume_budget(self.read(self._load_budget))
        usage = self._budget
        assert usage is not None
        if self.changes and self.row.shared_budget_id and not self.is_locked:
            self.changes.budget_uses.append(BudgetUse(usage.id, use, result := use(usage)))
            return result
        if self._has_budget_row and not self.is_locked:
            self._fence([usage], BudgetUsage.COLUMNS)
        before, result = budgets.columns_of(usage), use(usage)
        if changed := budgets.changed_since(before, usage):
            if not self._has_budget_row:
                self.add(usage)  # If another run inserts it first, this commit is stale.
            self.change(usage, **changed)
        return result

    def save_step(self, step: Step, **fields: Any) -> None:
        """The checkpoint: the step as it is now, but for `fields`. `step` itself is not changed."""
        row = step.snapshot(**fields, updated_at=self.now)
        self.add(row, Verb.UPSERT)
        if self.row.crashes and row.state != StepState.RUNNING:
            self.change(self.row, crashes=0)
        has_ended = row.state in (StepState.COMPLETED, StepState.FAILED)
        if has_ended and self.row.woken_from:  # This is progress, so its next wait is a new one.
            self.change(self.row, parked_at=None, woken_from="")

    def require_lock(self) -> None:
        """Call it first in a decision that makes queries of its own, which no fence covers.

        Without the lock it raises `FenceFailed`, so the lease makes the decision again under the
        lock.
        """
        if not self.is_locked:
            raise FenceFailed

    # For `Lease`

    def assume_budget(self, row: BudgetUsage | None) -> None:
        self._has_budget_row = row is not None
        self._budget = row or BudgetUsage.unsaved(id=self.row.budget_id)

    def after_commit(self) -> None:
        """Forget what other runs keep changing, and what a long run would pile up."""
        if self.changes and self._budget and self._budget.identity() in self.changes.writes:
            self._has_budget_row = True
        if self.row.shared_budget_id:
            self._budget = None
        self.operations = {
            pk: one for pk, one in self.operations.items() if one.is_open or not one.is_own
        }
        self.changes, self.is_locked = Changes(), False

    def _fence(
        self, rows: Sequence[Table], fields: Sequence[str], *, is_shared: bool = False
    ) -> None:
        changes = self.changes or Changes()
        for row in rows:
            changes.fence(row, fields, is_shared=is_shared)
        if self.changes is None:
            commit.check(changes.fences)

    def _load(self, rows: QuerySet[Operation]) -> list[LoadedOperation]:
        def query() -> list[Operation]:
            found = list(rows.select_related("payload"))
            for row in found:
                if row.payload.position is not None:  # It may copy from earlier payloads.
                    with suppress(Unreadable):
                        row.payload.arguments_text  # noqa: B018
            return found

        loaded = [LoadedOperation(row, self) for row in self.read(query)]
        return [self.operations.setdefault(one.id, one) for one in loaded]

    def _load_budget(self) -> BudgetUsage | None:
        if self.is_locked:
            return budgets.lock(self.row.budget_id)
        return BudgetUsage.objects.filter(pk=self.row.budget_id).first()


@contextmanager
def locked(run_id: UUID) -> Iterator[LoadedRun]:
    """A transaction in which to decide about a run, for anybody but the worker that holds it."""
    with db.transaction():
        run = LoadedRun(Run.objects.locked().get(pk=run_id))
        was_running = run.row.state == RunState.RUNNING
        yield run
        count_change(run, was_running=was_running)


@contextmanager
def locked_together(rows: QuerySet[Run]) -> Iterator[list[LoadedRun]]:
    """As `locked`, for a batch of `locked()` rows. Their changes are all written at the end."""
    with db.transaction():
        changes = Changes()
        runs = [LoadedRun(row, changes) for row in rows]
        running = {run.id for run in runs if run.row.state == RunState.RUNNING}
        yield runs
        for run in runs:
            count_change(run, was_running=run.id in running)
        commit.apply(changes.writes.values())


def count_change(run: LoadedRun, *, was_running: bool) -> None:
    """Make the worker that holds the run load it again, and look again before it waits.

    The row of a queued run is only rewritten, which a claim that is under way notices.
    """
    if run.is_changed and run.row.state in MOVING:
        run.change(run.row, change_count=run.row.change_count + was_running)


def load_for_ending(runs: Sequence[LoadedRun]) -> None:
    """Load in a few queries what each of these would load by itself in order to end."""
    by_id = {run.id: run for run in runs}
    loaded = {}
    for row in Operation.objects.open().filter(run__in=by_id):
        run = by_id[row.run_id]
        if row.id not in run.operations:
            loaded[row.id] = run.operations[row.id] = LoadedOperation.new(row, run)
    for ids in db.chunks(list(loaded)):
        for attempt in Attempt.objects.filter(operation__in=ids):
            loaded[attempt.operation_id].attempts.append(attempt)
        for observation in Observation.objects.filter(operation__in=ids):
            loaded[observation.operation_id].observations.append(observation)
        approvals = Approval.objects.filter(operation__in=ids).defer("content_json", "preview_json")
        for approval in approvals.order_by("id"):
            loaded[approval.operation_id].approval = approval
    last: defaultdict[UUID, tuple[int, str | None]] = defaultdict(lambda: (0, None))
    receipts = Receipt.objects.filter(run__in=by_id).order_by("run_id", "sequence")
    for run_id, sequence, own_hash in receipts.values_list("run_id", "sequence", "hash"):
        last[run_id] = sequence, own_hash
    for run in runs:
        run.has_loaded_open_operations, run.last_receipt = True, last[run.id]
