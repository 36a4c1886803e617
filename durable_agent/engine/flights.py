"""An attempt that is committed, and the short way to one for a call with nothing to ask."""

import time
from typing import NamedTuple

from django.db import InterfaceError, OperationalError

from durable_agent import conf
from durable_agent.codec.types import Arguments
from durable_agent.engine import gate
from durable_agent.engine.call import Call
from durable_agent.engine.patience import patiently
from durable_agent.engine.spec import StepSpec
from durable_agent.errors import InvalidValue
from durable_agent.evidence import keys
from durable_agent.models import Attempt
from durable_agent.rules.gate import Clearance
from durable_agent.rules.policies import ProviderKey
from durable_agent.rules.states import Kind
from durable_agent.store import forerunners, shortcuts
from durable_agent.store.attempt_rows import Terms
from durable_agent.store.operations import Intent


class Flight(NamedTuple):
    attempt: Attempt
    terms: Terms
    arguments: Arguments
    deadline: float  # On the monotonic clock, and no later than the attempt's own.
    was_in_doubt: bool = False


def terms_of(spec: StepSpec, key: ProviderKey | None, unknowns: int, relies_on_key: bool) -> Terms:
    recoverable = bool(key or spec.lookup) or unknowns < spec.repeat_unknown
    return Terms(spec.timeout, spec.settle, recoverable, key, relies_on_key)


def begin_at_once(call: Call, intent: Intent) -> Flight | None:
    """Persist the operation and commit its first attempt together. None if nothing was written."""
    spec, lease, step, key = call.spec, call.lease, call.step, call.spec.provider_key
    is_new = step._state.adding and not call.link.options.get("in_doubt")
    if not (is_new and shortcuts.are_open()) or callable(key) or spec.limit:
        return None
    if (clearance := _clearance(spec)) is None or lease.signing_key_id not in keys.trusted():
        return None
    if spec.lookup and _may_have_forerunners(call, intent):
        return None
    try:
        arguments = spec.types.exactly(intent.arguments)
    except InvalidValue:
        return None
    terms = terms_of(spec, key, 0, relies_on_key=False)
    deadline = time.monotonic() + terms.timeout
    try:
        begun = shortcuts.begin(lease, step, intent, clearance, terms)
    except (InterfaceError, OperationalError):
        begun = patiently(lambda: shortcuts.find_begun(lease, step))
    return Flight(begun.attempt, terms, arguments, deadline - begun.lag) if begun else None


def _may_have_forerunners(call: Call, intent: Intent) -> bool:
    """The long way asks the lookup about those before it calls."""
    if call.predecessors:
        return True
    return bool(intent.key_hash) and patiently(forerunners.with_key(intent.key_hash).exists)


def _clearance(spec: StepSpec) -> Clearance | None:
    """A send qualifies only if the flag is all that its gate would look at."""
    if spec.kind == Kind.PAID:
        return Clearance()
    if spec.review or spec.score or spec.precondition or spec.verify:
        return None
    is_open = conf.why_sending_is_closed() is None
    return Clearance(None, gate.passed(spec, is_approved=False)) if is_open else None
