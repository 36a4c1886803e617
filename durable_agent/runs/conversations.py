"""A run's stored calls to a model, after a deploy that changed how the model is asked.

`rules/conversations.py` says which changes those are. A turn that has its answer stands, and one
that is still to be made is replaced by the new request.
"""

from collections.abc import Mapping, Sequence

from django.utils.functional import cached_property

from durable_agent.codec import Tree
from durable_agent.errors import InvalidValue
from durable_agent.models import Payload, Step
from durable_agent.rules.plan import Plan, PlanNode
from durable_agent.rules.states import Kind, OperationState
from durable_agent.runs import revising
from durable_agent.steps.spec import StepSpec
from durable_agent.store.leases import Lease

# A replacement starts its retries afresh. With the time of day in its prompt, a turn would be
# replaced at each retry, and so never back off or give up.
MAX_REPLACEMENTS = 3


class StoredTurns:
    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self._payloads: dict[object, Payload] | None = None

    def that_matter(
        self, changed: list[str], stored: Step, node: PlanNode, spec: StepSpec | None
    ) -> list[str]:
        """Those of a stored step's `changed` arguments that make this call another one."""
        if not (changed and spec and spec.conversation and stored.kind == spec.kind):
            return changed
        is_revised = stored.revision < self.lease.revision
        if is_revised and revising.has_new_data_for(stored, self._plan):
            return changed  # That data may be in the system prompt, or choose the model.
        changed = [name for name in changed if not spec.conversation.is_setting(name)]
        if not (changed and (payload := self._payload(stored))):
            return changed
        try:
            before = _by_name(spec, *spec.types.spread(payload.arguments))
        except InvalidValue:  # The task has lost a parameter since.
            return changed
        return spec.conversation.differing(changed, before, _by_name(spec, node.args, node.kwargs))

    def can_replace(self, stored: Step, replacements: int) -> bool:
        """Whether a turn with no answer yet gives way to a request with other settings.

        One whose answer was lost does not. It is the same call that is bought once more, and the
        ledger must count that against `repeat_unknown`.
        """
        if stored.operation_id is None:
            return True
        operation = self.lease.run.operation(stored.operation_id)
        row = operation.row
        was_resumed = 0 < row.attempt_count == row.restarted_count
        is_unanswered = operation.is_own and row.state == OperationState.PENDING
        return is_unanswered and (was_resumed or replacements < MAX_REPLACEMENTS)

    @cached_property
    def _plan(self) -> Plan:
        return Plan.loads(self.lease.plan_json)

    def _payload(self, stored: Step) -> Payload | None:
        """A step has only hashes of its arguments. The run's payloads are read once in a pass."""
        if self._payloads is None:
            self._payloads = self.lease.read(self._load)
        payload = self._payloads.get(stored.operation_id)
        return None if payload is None or payload.is_erased else payload

    def _load(self) -> dict[object, Payload]:
        paid = Step.objects.filter(run=self.lease.run_id, kind=Kind.PAID).current()
        rows = Payload.objects.filter(pk__in=paid.values("operation")).defer("result_json")
        Payload.read_together(payloads := list(rows))
        return {payload.pk: payload for payload in payloads}


def _by_name(spec: StepSpec, args: Sequence[Tree], kwargs: Mapping[str, Tree]) -> dict[str, Tree]:
    """The items of a `*args` are one list."""
    named: dict[str, Tree] = {}
    for index, tree in enumerate(args):
        name = spec.types.name_at(index)
        is_variadic = name == spec.types.name_at(index + 1)
        named[name] = [*named.get(name, ()), tree] if is_variadic else tree
    return {**named, **kwargs}
