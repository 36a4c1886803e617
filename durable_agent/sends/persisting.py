"""Stage 1: the operation that a step stands for. With a business key, it may be another run's."""

import secrets
from functools import cache, partial
from uuid import UUID

from durable_agent import codec, tenants
from durable_agent.celery import headers
from durable_agent.codec import Tree, columns
from durable_agent.errors import InvalidValue
from durable_agent.evidence.hashes import payload_hash, sha256
from durable_agent.models import Operation, Payload, Run, key_holders
from durable_agent.models.key_holders import Asker
from durable_agent.rules import causes
from durable_agent.rules.causes import Stop
from durable_agent.rules.states import Kind, OperationState
from durable_agent.sends import history, holds, ledger, recipients, resolutions
from durable_agent.steps.call import Call, Suspend
from durable_agent.store.loaded import LoadedRun
from durable_agent.tenants import Tenant
from durable_agent.text import storable


def persist(call: Call) -> None:
    """Give the step its operation. Raises `Suspend` while another run is doing the same work."""
    step, earlier = call.step, call.operation.row if call.step.operation_id else None
    wants_its_key_back = (  # A refusal released it, and the run has been resumed since.
        earlier
        and earlier.key_hash
        and not earlier.held_key
        and earlier.state == OperationState.PENDING
    )
    if earlier and earlier.id == step.own_operation_id and not wants_its_key_back:
        return
    try:
        payload = call.spec.types.payload(call.node.args, call.node.kwargs)
        text = codec.check_size(payload, f"The payload of {step.task}")
    except InvalidValue as error:
        call.fail(error)
    # A step keeps the key that it first had, whatever a deploy makes of the function.
    key_hash = earlier.key_hash if earlier else _key_hash(call, payload)
    store = partial(_store, call, payload, text, _channel(call, payload))
    if not earlier:
        _note_recipients(call, payload)
    if not key_hash:
        store("")
        return
    asker = _asker(call)
    within_tenant = key_holders.business_key(key_hash, asker)
    if within_tenant == key_hash or not _join_site_wide_holder(call, key_hash, asker):
        store(within_tenant)
    if (holder := call.operation).id != step.own_operation_id:
        if not holder.is_own:
            call.lease.run.shared_operation_ids.add(holder.id)
        if stop := _why_not_shared(call, payload, asker):
            raise Suspend(stop.until_changed(holder.row))


def _note_recipients(call: Call, arguments: dict[str, Tree]) -> None:
    """Store whom the call concerns, so that search and erasure find this run.

    That is done even if the step will share another run's operation, since this run names them too.
    No option is asked between here and the operation's commit, so the two commit together.
    """
    with call.asking("about", only_if=call.spec.about is not None):
        found = recipients.of(call.spec, arguments)
    if found:
        call.lease.commit_later(partial(recipients.add, call.step.own_operation_id, found))


def _store(call: Call, arguments: dict[str, Tree], text: str, channel: str, key_hash: str) -> None:
    """Point the step at the operation that holds the key, or else at its own."""
    step, own_id, was_stored = (
        call.step.snapshot(),
        call.step.own_operation_id,
        call.step.operation_id,
    )
    # Built once, however often the decision is made, since it may write a file.
    template = cache(partial(_new_payload, call, arguments, text))

    def decide(run: LoadedRun) -> UUID:
        operation = run.key_holder(key_hash) if key_hash else None
        if operation and operation.id != own_id and holds.free_key(run, operation):
            operation = None
        if operation is None and was_stored and (operation := run.find_operation(own_id)):
            ledger.change(run, operation, held_key=key_hash or None)
        if operation is None:
            row = Operation.unsaved(
                id=own_id,
                run_id=run.id,
                step_name=step.name,
                task=step.task,
                kind=step.kind,
                channel=storable(channel),
                key_hash=key_hash,
                held_key=key_hash or None,
                payload_hash=template().original_hash,
                state=OperationState.PENDING,
                created_at=run.now,
            )
            row.payload = Payload.unsaved(**template().columns(), whole=template().whole)
            operation = run.add_operation(row)
        run.save_step(step, operation_id=operation.id)
        return operation.id

    # With no key, nothing can change the answer, so this may wait for the next commit.
    commit = call.lease.commit if key_hash else call.lease.commit_later
    call.step.operation_id = commit(decide)
    if call.operation.is_new:
        history.remember(call.lease, template())


def _new_payload(call: Call, arguments: dict[str, Tree], text: str) -> Payload:
    salt, volatile, step = secrets.token_hex(16), list(call.spec.volatile), call.step
    payload = Payload.unsaved(
        operation_id=step.own_operation_id,
        salt=salt,
        volatile=volatile,
        original_hash=payload_hash(salt, arguments, volatile),
    )
    if step.kind == Kind.PAID and len(text) >= history.SMALL:
        history.write(call.lease, payload, step.position, text)
    else:
        payload.arguments_json = columns.place(text, call.lease.run_id)
        payload.whole = payload.arguments_json, text
    return payload


def _join_site_wide_holder(call: Call, key_hash: str, asker: Asker) -> bool:
    """Give a tenant's step the operation that took its key for the whole site, if there is one.

    Otherwise the step will take the key within its tenant. The tenant's operations that have
    released it move there too, since they may take it again or be asked about before a repeat.
    """
    with_key = Operation.objects.filter(held_key=key_hash) | Operation.objects.released(key_hash)
    if not call.lease.read(with_key.exists):
        return False
    step = call.step.snapshot()

    def decide(run: LoadedRun) -> UUID | None:
        run.require_lock()
        holder = run.key_holder(key_hash)
        if holder and key_holders.binds(holder.row.run, asker.tenant):
            run.save_step(step, operation_id=holder.id)
            return holder.id
        released = Operation.objects.released(key_hash)
        theirs = [one.pk for one in released if key_holders.tenant_of(one.run) == asker.tenant]
        moved = released.filter(pk__in=[step.own_operation_id, *theirs])
        moved.update(key_hash=key_holders.business_key(key_hash, asker))
        return None

    if holder_id := call.lease.commit(decide):
        call.step.operation_id = holder_id
    return holder_id is not None


def _why_not_shared(call: Call, arguments: dict[str, Tree], asker: Asker) -> Stop | None:
    """None if the step may have the result of the operation that holds its key."""
    holder, payload, step = call.operation.row, call.operation.payload, call.step.name
    owner = call.lease.read(lambda: Run.objects.get(pk=holder.run_id))
    # This is asked first, since each of the other answers would reveal something about the holder.
    with call.asking("VISIBLE"):
        may_share = key_holders.may_share(owner, asker)
    if not may_share:
        return causes.KEY_HIDDEN(step=step)
    known = (payload.original_hash, holder.payload_hash)
    if not payload.is_erased and payload.hash_of(arguments) not in known:
        return causes.KEY_TAKEN(step=step, run=owner.id)
    if call.lease.read(partial(resolutions.holds_orphaned_key, holder)):
        return causes.KEY_ORPHANED(step=step, operation=holder.id)
    if payload.is_erased:
        return causes.KEY_SPENT(step=step, run=owner.id)
    if holder.state != OperationState.DONE:
        return causes.SAME_KEY(step=step, run=owner.id)
    return None


def _asker(call: Call) -> Asker:
    """Who takes the key. The tenant is the run's, unless the step was called in another schema."""
    run, named = call.lease.run.row, tenants.labels_from(headers.for_step(call.node))
    labels = {**named, **run.labels}
    if tenants.SCHEMA_LABEL in named:
        labels[tenants.SCHEMA_LABEL] = named[tenants.SCHEMA_LABEL]
    return Asker(Tenant.of(labels), run.started_by_id)


def _key_hash(call: Call, arguments: dict[str, Tree]) -> str:
    """The hash of the business key. It uses no secret, so a new `SECRET_KEY` frees no keys."""
    if call.spec.key is None:
        return ""
    with call.asking("key"):
        key = call.spec.ask(call.spec.key, arguments)
        if key is not None and not (isinstance(key, str) and key):
            raise InvalidValue(f"It gave a {type(key).__name__}. Give text, or None for no key.")
    return "" if key is None else sha256(f"business:{key}")


def _channel(call: Call, arguments: dict[str, Tree]) -> str:
    channel = call.spec.channel
    if callable(channel):
        with call.asking("channel"):
            channel = call.spec.ask(channel, arguments)
    return str(channel or call.step.task)
