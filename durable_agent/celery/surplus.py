"""Which wake-ups a worker may drop, so that a backlog does not fill the broker's queue with them.

While runs are queued, a worker passes on each wake-up that it takes. So none would ever leave the
queue, each start, approval and reminder would add one, and plain tasks would wait behind them all.

But a wake-up that was sent later does all that an earlier one would. So a worker counts in rounds.
A round begins when it takes a wake-up that was sent after the last round began. Once it has passed
on enough in this round, it drops the older ones that are left.
"""

import hashlib
import mmap
import struct
import time

from durable_agent.celery.worker import this_worker

# Workers empty a lane, and pass a wake-up on while it holds more. So this many are enough for it,
# and a message costs as much as several steps do.
MAX_FOR_A_LANE = 4

# A lane's digest, when its round began, and how many were passed on since. The memory is shared by
# the pool's processes, with no lock: a write that is lost only keeps a wake-up for one more round.
_ROUND = struct.Struct("8sdq")
_ROUNDS = 65_536
_memory = mmap.mmap(-1, _ROUNDS * _ROUND.size)


def is_surplus(lane: str, rank: int, sent_at: float) -> bool:
    """Whether a wake-up that has just arrived may be dropped. Each priority is counted apart."""
    digest, offset = _place(lane, rank)
    owner, began, passed_on = _ROUND.unpack_from(_memory, offset)
    now = time.time()
    if owner == digest and sent_at <= began <= now:  # The clock may have been set back.
        return bool(passed_on >= max(MAX_FOR_A_LANE, this_worker.concurrency))
    _ROUND.pack_into(_memory, offset, digest, now, 0)
    return False


def note_passed_on(lane: str, rank: int) -> None:
    digest, offset = _place(lane, rank)
    owner, began, passed_on = _ROUND.unpack_from(_memory, offset)
    if owner == digest:
        _ROUND.pack_into(_memory, offset, digest, began, passed_on + 1)


def _place(lane: str, rank: int) -> tuple[bytes, int]:
    digest = hashlib.sha256(f"{lane}:{rank}".encode()).digest()[:8]
    return digest, int.from_bytes(digest) % _ROUNDS * _ROUND.size
