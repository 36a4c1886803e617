"""`describe()`: a title and identifiers for a run that learns them in a step."""

from functools import partial

from durable_agent.celery import event_loops
from durable_agent.errors import Unsupported
from durable_agent.rules.identifiers import Description
from durable_agent.steps import context
from durable_agent.store import connections, identifiers


def describe(given: Description) -> None:
    """Store it without checking the lease. Even a stale worker has seen this customer's data."""
    step = context.active()
    if step is None or not step.is_body or step.flow:
        raise Unsupported(
            "describe() was called outside the body of a step. Call it in a StepTask, a PaidTask "
            "or a SendTask, or give title= and about= to start()."
        )
    amend = partial(identifiers.amend, step.run_id, given)
    event_loops.blocking(lambda: connections.for_worker().run(amend))
