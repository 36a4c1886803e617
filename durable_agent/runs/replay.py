"""Taking a step: a stored one gives its result, and a new one runs or is handed over."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from uuid import uuid5

from celery.exceptions import QueueNotFound, TaskRevokedError
from django.utils.functional import cached_property

from durable_agent import codec, hooks
from durable_agent.celery import routing, time_limits
from durable_agent.codec import Tree
from durable_agent.errors import Unreadable
from durable_agent.evidence.hashes import input_hashes
from durable_agent.models import Step
from durable_agent.rules import causes
from durable_agent.rules.failures import Failure
from durable_agent.rules.plan import GROUP, Plan, PlanNode, Route
from durable_agent.rules.states import IN_LEDGER, MAKES_RUNS, Kind, Reason, StepState
from durable_agent.runs import conversations, logs, steps, versions
from durable_agent.runs.journal import Journal, has_ended
from durable_agent.sends import gate, send
from durable_agent.steps import context, streaming
from durable_agent.steps.call import Call, StepFailed, Suspend
from durable_agent.steps.spec import StepSpec, find_spec
from durable_agent.steps.turns import Turn
from durable_agent.store.leases import Lease

#: Any worker can tell that such a wait is not over, so the run need not go to the step's queue.
WAITS_ANYWHERE = (Reason.APPROVAL, Reason.RETRY)


@dataclass
class StepRequest:
    """A step that a chain or a workflow asks for."""

    node: PlanNode  # The task, with all its arguments filled in.
    spec: StepSpec | None  # None if this worker does not know the task.
    label: str | None = None
    needs_result: bool = False
    is_live: bool = False
    # Set for a step with no task, such as a wait or a fan-out. It does the work, on any worker.
    perform: Callable[[Call], Tree] | None = None
    plans: Sequence[Plan] = ()  # The plans of the runs that it starts.
    name: str | None = None  # Its label with a number, once that is settled.
    stored: Step | None = None  # Its row, if `Replay.match` found one by its input.
    turn: Turn | None = None  # None for a step of a chain.
    branch: str = field(default_factory=context.branch.get)
    has_missed: bool = False  # The last `Replay.match` found no step with its input.

    @cached_property
    def hashes(self) -> str:
        args, kwargs = self.node.args, self.node.kwargs
        return input_hashes(args, kwargs, conversations.hash_of(self.spec, args, kwargs))

    @property
    def title(self) -> str:
        return self.label or self.node.task

    @property
    def worst_call(self) -> Kind | None:
        """`SEND` if it or the runs that it starts may send, `PAID` if they may pay, or None."""
        return _worst([self.spec.kind] if self.spec and not self.plans else _kinds(self.plans))


def _worst(kinds: Iterable[Kind]) -> Kind | None:
    found = set(kinds)
    if found & {Kind.SEND, Kind.WORKFLOW}:
        return Kind.SEND
    return Kind.PAID if Kind.PAID in found else None


def _kinds(plans: Sequence[Plan]) -> Iterator[Kind]:
    for node in (node for plan in plans for node in plan.nodes):
        yield from _kinds([*node.branches, *node.callbacks])
        if node.task != GROUP:
            yield spec.kind if (spec := find_spec(node.task)) else Kind.SEND


class Replay:
    """One pass over a claimed run.

    `should_yield` says when the worker wants the run off its hands. A local pass, as in eager
    mode, has none, and ignores routes and delays as Celery does there.
    """

    journal_class = Journal
    is_real = True

    def __init__(self, lease: Lease, should_yield: Callable[[], bool] | None) -> None:
        self.lease, self.should_yield = lease, should_yield
        self.route = Route.loads(lease.route_json)
        self.routes = routing.Routes()
        self.journal = self.journal_class(lease)
        self.executed = 0
        self._newest: Step | None = None  # The last new step with a body that this pass has named.
        self.has_business_key = False
        # The step to name in the log. It is never a wait or a fan-out, whose name may hold a user's
        # values.
        self.reached: logs.Reached | None = None
        # A local pass must not close its caller's connections. Nor may a worker, once the
        # workflow's function has made a query, since it may still hold a cursor.
        self.may_close_connections = should_yield is not None
        # Where the pass is in the plan. `chains.walk` and `workflows.perform` set these.
        self.position = 0
        self.root_id = ""
        self.parent_id: str | None = None
        self.version: object = None
        self.home: Route | None = None  # A workflow's route, for its steps that have none.

    def enter_workflow(self, node: PlanNode) -> None:
        """Return if this worker may run the workflow's function. Otherwise leave it to another."""
        self.reached = None
        routed_to = int(self.lease.routed_step.partition(":")[0] or -1)
        if max(self.journal.last_node, routed_to) < self.position:
            self.hand_over_if_needed(node.task, node, is_new=True)
        if stop := versions.why_too_old(node, self.lease if self.should_yield else None):
            raise Suspend(stop)

    def step(self, request: StepRequest) -> Tree:
        """Return the step's result, running it unless it is stored.

        Raises `StepFailed` for its final error, and `Suspend` if the run must wait. Celery's time
        limit starts afresh for the step, and again for the code that follows it.
        """
        # A local pass may run inside a step, and must not reset that one's limit.
        if not self.should_yield:
            return self._step(request)
        time_limits.restart()
        try:
            return self._step(request)
        finally:
            time_limits.restart()

    def match(self, request: StepRequest) -> None:
        """Name the request after a stored step that has its input, if any. It makes no query.

        The first try leaves the steps of other branches alone, since those may be on their way to
        them. A second try, just before the step is taken, looks at all.
        """
        branch = None if request.has_missed else request.branch
        with suppress(Unreadable):  # The error is raised again when the step is taken.
            found = self.journal.pass_by_input(request.title, request.hashes, request.spec, branch)
            request.name, request.stored = found or (None, None)
            request.has_missed = not found

    def destination_of(self, request: StepRequest) -> str:
        """How `Run.routed_step` names this step, when the run is handed over for it."""
        return f"{self.position}:{request.name}"

    def _step(self, request: StepRequest) -> Tree:
        if request.has_missed and not request.name:
            self.match(request)
        if request.has_missed and self.lease.revision and self.journal.has_branched:
            request.name = request.name or self.journal.name_closest(request.title, request.hashes)
        name = request.name = request.name or self.journal.name_next(request.title)
        self.reached = None if request.perform else logs.Reached(name, request.node.task)
        stored = self.journal.find(name, request.hashes, request.spec, request.plans)
        if stored and stored.result_json is not None:
            return self._shown(request, stored, codec.loads(stored.result_json))
        if stored and stored.state == StepState.FAILED and stored.error:
            raise StepFailed(name, stored.error)
        return self.execute(request, name, stored)

    def execute(self, request: StepRequest, name: str, stored: Step | None) -> Tree:
        """Work on a step that has no stored outcome. A dry replay overrides this."""
        node, spec = request.node, request.spec
        hooks.active.before_step(self.lease.run_id, name)
        if spec is None:
            if not self.lease.routed_step.startswith(f"{self.position}:"):
                self.hand_over_if_needed(name, node, is_new=not stored)
            raise Suspend(causes.UNKNOWN_TASK(task=node.task))
        step = stored or self._new_step(request, spec, name)
        step.end_order = request.turn.turns.next_order() if request.turn else None
        call = self.call(spec, node if node.id else self._with_id(node, name), step)
        call.turn, call.is_new, call.is_live = request.turn, not stored, request.is_live
        try:
            if not request.perform:
                self._be_ready(call)
            return self._shown(request, step, self._perform(request, call))
        except Suspend:
            self.journal.note_waiting(step)
            raise
        finally:  # Set it again, since other branches may have changed it while the body ran.
            self.reached = None if request.perform else logs.Reached(name, node.task, step)

    def _shown(self, request: StepRequest, step: Step, result: Tree) -> Tree:
        """Return the result, after adding it to the feed if it answers a live model call."""
        if request.is_live and request.spec and self.is_real:
            streaming.show_answer(self.lease, request.spec, step, result)
        return result

    def _be_ready(self, call: Call) -> None:
        """Raise `Suspend` if the step's retry is not due yet, or it belongs on another queue.

        A run that was woken for one branch replays the others too, so their waits may not be over.
        """
        step = call.step
        if step.wake_at and (left := (step.wake_at - self.lease.run.now).total_seconds()) > 0:
            raise call.retry_after(left, step.shown_error)
        step.wake_at = None
        try:
            self.hand_over_if_needed(step.name, call.node, is_new=call.is_new)
        except Suspend:
            # Any worker can see that a review is still open, so the run need not move for it.
            is_a_branch = call.turn and call.turn.turns.has_branched
            if is_a_branch and step.operation_id and (stop := gate.open_review(call)):
                raise Suspend(stop) from None
            raise

    def _perform(self, request: StepRequest, call: Call) -> Tree:
        spec, step, name = call.spec, call.step, call.step.name
        if step.kind != spec.kind:
            if step.operation_id or step.state == StepState.RUNNING or request.perform:
                raise Suspend(causes.KIND_CHANGED(step=name, before=step.kind, now=spec.kind))
            step.kind = spec.kind  # A deploy changed the base class of a step that is unfinished.
        if (kind := request.worst_call) and (call.is_new or spec.kind not in MAKES_RUNS):
            self.journal.guard(step, kind)
        self.has_business_key |= spec.key is not None
        call.replacing = self.journal.replaced.get(name)
        call.predecessors = self.journal.predecessors[name]
        if request.perform:
            return request.perform(call)
        if spec.kind not in IN_LEDGER:  # A paid call or a send was guarded above.
            call.guard_start = partial(self._guard_start, step)
        self.executed += 1
        return send.perform(call) if spec.kind in IN_LEDGER else steps.perform(call)

    def call(self, spec: StepSpec, node: PlanNode, step: Step) -> Call:
        call = Call(self.lease, spec, node, step, self.route, self.root_id, self.parent_id)
        call.version, call.may_close_connections = self.version, self.may_close_connections
        call.is_local, call.is_first_since_claim = not self.should_yield, not self.executed
        return call

    def hand_over_if_needed(self, name: str, node: PlanNode, *, is_new: bool) -> None:
        """Raise `Suspend` with a destination, unless the step may start on this worker now.

        The run is handed over if the step has another route or a delay, or if it needs a message of
        its own. A new step whose `expires` has passed fails instead.
        """
        if (
            is_new
            and not self.lease.revision
            and node.options.get("expires", _NEVER) <= time.time()
        ):
            expired = causes.EXPIRED(step=name)
            raise StepFailed(name, Failure.of(TaskRevokedError(expired.detail)), expired)
        destination = f"{self.position}:{name}"
        # If the wake-up was sent for this very step, trust it. Otherwise two workers whose routes
        # disagree would pass the run back and forth.
        if not self.should_yield or destination == self.lease.routed_step:
            return
        try:
            route = self.routes.of(node, self.home)
        except QueueNotFound as error:
            raise StepFailed(name, Failure.of(error)) from None
        delay = routing.delay_of(node) if is_new else None
        # Celery counts a rate limit by the message, so each such step needs its own.
        is_used_up = self.executed and (route.rate_limited_task or self.should_yield())
        if delay or route != self.route or is_used_up:
            raise Suspend(delay, (destination, route))

    def _guard_start(self, step: Step, plan: Plan) -> None:
        """Guard a run that a step's body starts, as if the step made that run's calls itself."""
        if kind := _worst(_kinds([plan])):
            self.journal.guard(step, kind)

    def _new_step(self, request: StepRequest, spec: StepSpec, name: str) -> Step:
        # No step may be stored before one that was named earlier and is still open. After a crash,
        # a call with the same input would take the later one's result.
        if (earlier := self._newest) and not (has_ended(earlier) or earlier.operation_id):
            row = earlier.snapshot()
            self.lease.commit_later(lambda run: run.save_step(row))
        self.journal.size += 1
        step = Step.unsaved(
            run_id=self.lease.run_id,
            position=self.journal.size - 1,
            node_index=self.position,
            revision=self.lease.revision,
            name=name,
            task=request.node.task,
            kind=spec.kind,
            state=StepState.PENDING,
            input_hashes=request.hashes,
            branch=request.branch,
            needs_result=request.needs_result,
        )
        self._newest = None if request.perform else step
        return step

    def _with_id(self, node: PlanNode, name: str) -> PlanNode:
        return replace(node, id=str(uuid5(self.lease.run_id, name)))


_NEVER = float("inf")
