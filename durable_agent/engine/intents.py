"""Stage 1: which operation a step stands for. With a business key it may be another run's."""

from dataclasses import dataclass
from functools import partial

from durable_agent import codec, tenants
from durable_agent.codec import Tree
from durable_agent.engine import context, gate, headers, outcomes
from durable_agent.engine.call import Call
from durable_agent.engine.patience import patiently
from durable_agent.errors import InvalidValue
from durable_agent.evidence.hashes import sha256
from durable_agent.rules import holds
from durable_agent.rules.states import OperationState, Presumed
from durable_agent.store import attempts, key_holders, operations, resolutions, starts
from durable_agent.store.key_holders import Asker
from durable_agent.store.operations import Intent, Snapshot
from durable_agent.tenants import Tenant


@dataclass(frozen=True)
class KeyedIntent(Intent):
    """Its `key_hash` is that of `given_hash` within the asker's tenant."""

    given_hash: str
    asker: Asker


def of(call: Call, key_hash: str | None = None) -> Intent:
    try:
        payload = call.spec.types.payload(call.link.args, call.link.kwargs)
        text = codec.check_size(payload, f"The payload of {call.step.task}")
    except InvalidValue as error:
        call.fail(error)
    with context.inside(call.current(1)):
        key_hash = _key_hash(call, payload) if key_hash is None else key_hash
        volatile, channel = call.spec.volatile, _channel(call, payload)
    if not key_hash:
        return Intent(payload, volatile, channel, "", text)
    asker = _asker(call)
    within = key_holders.business_key(key_hash, asker)
    return KeyedIntent(payload, volatile, channel, within, text, key_hash, asker)


def operation_for(call: Call, intent: Intent | None = None) -> Snapshot:
    """The step's own operation, or another run's once that is done. Until then it suspends."""
    if call.step.operation_id:
        earlier = call.look()
        if _is_own(call, earlier) and not earlier.has_released_its_key:
            return earlier
        # A step keeps the key that it first had, whatever a deploy makes of the function.
        intent = of(call, earlier.operation.key_hash)
    wanted = intent or of(call)
    seen = _site_wide_holder(call, wanted) or patiently(
        lambda: operations.persist(call.lease, call.step, wanted)
    )
    if isinstance(wanted, KeyedIntent) and not _is_own(call, seen):
        _wait_for_holder(call, seen, wanted)
    return seen


def admit_doubt(call: Call, seen: Snapshot) -> Snapshot:
    """If the call may have been made where the ledger did not see it, it starts as unknown."""
    if call.link.options.get("in_doubt") and not seen.attempts:
        why, settle = Presumed.RETRY, 0.0
    elif seen.may_be_forgotten:
        why, settle = Presumed.RESTORE, call.spec.settle
    else:
        return seen
    if seen.operation.state not in (OperationState.PENDING, OperationState.UNKNOWN):
        return seen
    patiently(lambda: attempts.presume(call.lease, seen, why, settle))
    return admit_doubt(call, call.look())


def _is_own(call: Call, seen: Snapshot) -> bool:
    return seen.operation.id == operations.id_for(call.step)


def _asker(call: Call) -> Asker:
    """A step's tenant is its run's, unless its workflow has called it in another schema."""
    run = patiently(lambda: starts.heritage(call.lease.run_id))
    named = tenants.labels_from(headers.for_step(call.link))
    labels = {**named, **run.labels}
    if tenants.SCHEMA_LABEL in named:
        labels[tenants.SCHEMA_LABEL] = named[tenants.SCHEMA_LABEL]
    return Asker(Tenant.of(labels), run.started_by_id)


def _site_wide_holder(call: Call, intent: Intent) -> Snapshot | None:
    if not isinstance(intent, KeyedIntent) or intent.given_hash == intent.key_hash:
        return None
    join = partial(key_holders.join_site_wide_holder, call.lease, call.step)
    while patiently(lambda: join(intent.given_hash, intent.asker)):
        if (seen := call.look()).operation.held_key:  # Or it has been released this moment.
            return seen
    return None


def _wait_for_holder(call: Call, seen: Snapshot, intent: KeyedIntent) -> None:
    holder, step, payload = seen.operation, call.step.name, intent.arguments
    # First, since each of the other answers would tell something of the holder.
    with gate.holding_on_error(call, "VISIBLE"):
        may_share = patiently(lambda: key_holders.may_share(holder.run, intent.asker))
    if not may_share:
        raise outcomes.awaiting(holds.key_hidden(step), holder)
    known = (seen.payload.original_hash, holder.payload_hash)
    if not seen.payload.is_erased and seen.payload.hash_of(payload) not in known:
        raise outcomes.awaiting(holds.key_taken(step, holder.run_id), holder)
    if patiently(lambda: resolutions.keeps_a_key_in_vain(holder)):
        raise outcomes.awaiting(holds.key_kept(step, holder.id), holder)
    if seen.payload.is_erased:
        raise outcomes.awaiting(holds.key_spent(step, holder.run_id), holder)
    if holder.state != OperationState.DONE:
        raise outcomes.awaiting(holds.same_key(step, holder.run_id), holder)


def _key_hash(call: Call, payload: dict[str, Tree]) -> str:
    """Hashed with no secret, so that a change of `SECRET_KEY` does not free every key."""
    if call.spec.key is None:
        return ""
    with gate.holding_on_error(call, "key"):
        key = call.spec.ask(call.spec.key, payload)
        if key is not None and not (isinstance(key, str) and key):
            raise InvalidValue(f"It gave a {type(key).__name__}. Give text, or None for no key.")
    return "" if key is None else sha256(f"business:{key}")


def _channel(call: Call, payload: dict[str, Tree]) -> str:
    channel = call.spec.channel
    if callable(channel):
        with gate.holding_on_error(call, "channel"):
            channel = call.spec.ask(channel, payload)
    return str(channel or call.step.task)
