"""A run's stored calls to a model, after a deploy that changed how the model is asked.

`rules/conversations.py` says which changes those are. A turn that has its answer stands, and one
that is still to be made is replaced by the new request.
"""

from collections.abc import Mapping, Sequence

from django.utils.functional import cached_property

from durable_agent import codec
from durable_agent.codec import Tree
from durable_agent.errors import InvalidValue
from durable_agent.evidence.hashes import conversation_hash, conversation_of, without_notes
from durable_agent.models import Payload, Step
from durable_agent.rules.plan import Plan
from durable_agent.rules.states import Kind, OperationState, StepState
from durable_agent.runs import revising
from durable_agent.steps.spec import StepSpec
from durable_agent.store.leases import Lease

# A replacement starts its retries afresh. With the time of day in its prompt, a turn would be
# replaced at each retry, and so never back off or give up.
MAX_REPLACEMENTS = 3


def hash_of(spec: StepSpec | None, args: Sequence[Tree], kwargs: Mapping[str, Tree]) -> str | None:
    """The hash of the conversation in these arguments. None unless the task calls a model."""
    if not (spec and spec.conversation):
        return None
    named = [*((spec.types.name_at(at), tree) for at, tree in enumerate(args)), *kwargs.items()]
    lasting = [(name, tree) for name, tree in named if name not in spec.volatile]
    return conversation_hash(spec.conversation.within(lasting))


class StoredModelCalls:
    """Decides for the journal whether a stored call to a model stands for a changed request."""

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        # The names of stored turns that this pass gave to calls with other settings, by task and
        # input.
        self._given_away: dict[tuple[str, str], str] = {}

    def note_given(self, stored: Step) -> None:
        """Note that this stored turn has answered a call whose settings differ from its own."""
        self._given_away[stored.task, without_notes(stored.input_hashes)] = stored.name

    def given_away(self, hashes: str, spec: StepSpec | None) -> str | None:
        """The name of the stored turn with exactly this input, if an earlier call was given it.

        A deploy has then added or moved that earlier call, and not merely changed its settings.
        """
        if not (self._given_away and spec):
            return None
        return self._given_away.get((spec.types.task, without_notes(hashes)))

    def that_matter(
        self, changed: list[str], stored: Step, hashes: str, spec: StepSpec | None
    ) -> list[str]:
        """Those of the `changed` arguments that count. A model's settings mostly do not."""
        if not (changed and spec and spec.conversation and stored.kind == spec.kind):
            return changed
        if stored.revision < self.lease.revision and revising.has_new_data_for(stored, self._plan):
            return changed  # That data may be in the system prompt, or choose the model.
        if changed := [name for name in changed if not spec.conversation.is_setting(name)]:
            before = conversation_of(stored.input_hashes) or self._from_payload(stored, spec)
            if before == conversation_of(hashes):
                return []
        return changed

    def can_replace(self, stored: Step, replacements: int) -> bool:
        """Whether the turn has no answer yet, and gives way to a request with other settings.

        One whose answer was lost does not. It is the same call that is bought once more, and the
        ledger must count that against `repeat_unknown`.
        """
        if stored.state in (StepState.COMPLETED, StepState.FAILED):
            return False
        if stored.operation_id is None:
            return True
        operation = self.lease.run.operation(stored.operation_id)
        row = operation.row
        was_resumed = 0 < row.attempt_count == row.restarted_count
        is_unanswered = operation.is_own and row.state == OperationState.PENDING
        return is_unanswered and (was_resumed or replacements < MAX_REPLACEMENTS)

    def _from_payload(self, stored: Step, spec: StepSpec) -> str | None:
        """Work out the conversation's hash from the payload, since version 0.1.0 stored none."""
        payload = self._payloads.get(stored.operation_id)
        if payload is None or payload.is_erased:
            return None
        try:
            args, kwargs = spec.types.spread(payload.arguments)
        except InvalidValue:  # The task has lost a parameter since.
            return None
        passed = codec.loads(stored.input_hashes)  # The payload has the defaults too.
        named = {
            spec.types.name_at(at): tree for at, tree in enumerate(args) if str(at) not in passed
        }
        args = [tree for at, tree in enumerate(args) if str(at) in passed]
        return hash_of(spec, args, {k: v for k, v in (named | kwargs).items() if k in passed})

    @cached_property
    def _plan(self) -> Plan:
        return Plan.loads(self.lease.plan_json)

    @cached_property
    def _payloads(self) -> dict[object, Payload]:
        def load() -> dict[object, Payload]:
            paid = Step.objects.filter(run=self.lease.run_id, kind=Kind.PAID).current()
            rows = Payload.objects.filter(pk__in=paid.values("operation")).defer("result_json")
            Payload.read_together(payloads := list(rows))
            return {payload.pk: payload for payload in payloads}

        return self.lease.read(load)
