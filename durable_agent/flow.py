"""What a workflow calls besides its steps. In an `async def` workflow, await each of these."""

from collections.abc import Iterable
from typing import Any

from celery.canvas import Signature, group

from durable_agent.celery import canvas
from durable_agent.rules.policies import Duration, Review


def approval(content: Any, *, title: str, review: Review = Review()) -> Any:  # noqa: B008
    """Wait for a person. Returns the content as it was approved, or raises `Rejected`."""
    from durable_agent.runs import workflow_calls

    return workflow_calls.approval(content, title, review)


def sleep(seconds: Duration) -> Any:
    """Wait in the database, holding no worker."""
    from durable_agent.runs import workflow_calls

    return workflow_calls.sleep(seconds)


def wait_for(name: str, timeout: Duration | None = None) -> Any:
    """The data of the next event of this name, which may have come already; or `TimeoutError`."""
    from durable_agent.runs import workflow_calls

    return workflow_calls.wait_for(name, timeout)


def parallel(signatures: Iterable[Signature]) -> Any:
    """Run each as a child run. Returns the results in order; raises only once all have ended."""
    from durable_agent.runs import workflow_calls

    members = signatures.tasks if isinstance(signatures, group) else signatures
    return workflow_calls.parallel([canvas.from_signature(one) for one in members])
