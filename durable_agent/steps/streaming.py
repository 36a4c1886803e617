"""The text of a live model call, on its way to the run's feed.

While the model writes, pieces are added from a thread, so the call never waits for the database.
Once the call has ended, they are replaced by the whole answer, or taken back if there is none.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from durable_agent.codec import Tree
from durable_agent.models import Step
from durable_agent.rules.states import Kind, StepState
from durable_agent.steps import live
from durable_agent.steps.call import Call
from durable_agent.steps.context import Current
from durable_agent.steps.spec import StepSpec
from durable_agent.store import feed
from durable_agent.store.connections import Pool
from durable_agent.store.leases import Lease
from durable_agent.store.loaded import LoadedRun

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_PIECES = 0.05


@contextmanager
def around_body(call: Call, current: Current) -> Iterator[None]:
    """Let a paid call's body write live text. A send's may not, since its text awaits review."""
    stream = Stream(call.lease, call.step.position)
    current.stream = stream if call.spec.kind == Kind.PAID else None
    try:
        with live.switched(on=call.is_live):
            yield
    finally:
        stream.is_closed = True


def after_attempt(call: Call, current: Current) -> Callable[[LoadedRun], None] | None:
    """What becomes of the pieces, to commit with the attempt's outcome. None if nothing does."""
    if not (current.stream and current.stream.pieces):
        return None
    if call.step.state != StepState.COMPLETED:
        return partial(_end_text, call.step.position, "")
    if call.is_live:
        return None  # `show_answer` comes next, with the text that was stored.
    return partial(_end_text, call.step.position, "".join(current.stream.pieces))


def show_answer(lease: Lease, spec: StepSpec, step: Step, result: Tree) -> None:
    """Add the answer of a workflow's live step, unless an earlier pass has.

    It is taken from the result, which a lookup, a late worker or a test's stub may have supplied.
    """
    assert spec.text_of is not None
    if (key := f"answer {step.position}") in lease.feed_counts:
        return
    answer = spec.text_of(spec.types.result(result))

    def decide(run: LoadedRun) -> None:
        run.require_lock()
        if feed.is_new(run.id, key):
            feed.end_text(run.id, step.position, answer)

    lease.commit_later(decide)


def _end_text(position: int, answer: str, run: LoadedRun) -> None:
    run.require_lock()
    feed.end_text(run.id, position, answer)


class Stream:
    """The pieces of one attempt."""

    def __init__(self, lease: Lease, position: int) -> None:
        self.lease, self.position = lease, position
        self.pieces: list[str] = []
        self.is_closed = False
        self._added = 0  # How many of the pieces are in the feed.

    def write(self, text: str) -> None:
        """Keep a piece, and start the thread that adds them. On a test's connection none starts."""
        self.pieces.append(text)
        if len(self.pieces) == 1 and isinstance(pool := self.lease.database, Pool):
            threading.Thread(target=self._keep_adding, args=[pool], daemon=True).start()

    def _keep_adding(self, pool: Pool) -> None:
        while not self.is_closed:
            try:
                if len(self.pieces) > self._added:
                    with pool.connected(pool.for_live_text):
                        feed.if_held(self.lease.run_id, self.lease.token, self._add)
            except Exception as error:
                # Nobody knows whether that piece was committed, so the text begins again.
                self._added = 0
                log.info("Live text of the run %s is late. %r", self.lease.run_id, type(error))
                time.sleep(1)
            time.sleep(_SECONDS_BETWEEN_PIECES)

    def _add(self) -> None:
        """Add the new pieces. The outcome takes the same lock, so no piece follows the answer."""
        if self.is_closed:
            return
        if not self._added:
            feed.end_text(self.lease.run_id, self.position, "")
        new = self.pieces[self._added :]
        feed.add_text(self.lease.run_id, self.position, "".join(new))
        self._added += len(new)
