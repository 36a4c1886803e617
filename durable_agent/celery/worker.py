"""What a pool process knows of the `celery worker` that it belongs to."""

import hashlib
import mmap
import struct
import time
from collections.abc import Iterable
from itertools import cycle
from typing import Any

from celery import current_app
from celery.utils.nodenames import gethostname

# As long as Celery remembers a revoked id, by default.
_REVOKED_SECONDS = 3 * 3600
_REVOKED_SLOTS = 4096
_SLOT = struct.Struct("16sd")  # The digest of an id, and when it is forgotten.


class Revoked:
    """The latest revoked ids, in shared memory that the parent writes and its pool reads."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _REVOKED_SLOTS * _SLOT.size)
        self._offsets = cycle(range(0, len(self._memory), _SLOT.size))

    def add(self, task_ids: Iterable[str]) -> None:
        until = time.time() + _REVOKED_SECONDS
        for task_id, offset in zip(task_ids, self._offsets, strict=False):
            _SLOT.pack_into(self._memory, offset, _digest(task_id), until)

    def __contains__(self, task_id: str) -> bool:
        if not _SLOT.unpack_from(self._memory)[1]:
            return False  # Nothing was ever revoked.
        digest, offset = _digest(task_id), -1
        while (offset := self._memory.find(digest, offset + 1)) >= 0:
            if _SLOT.unpack_from(self._memory, offset)[1] > time.time():
                return True
        return False


def _digest(task_id: str) -> bytes:
    return hashlib.sha256(ascii(task_id).encode()).digest()[:16]


class Worker:
    def __init__(self) -> None:
        self.hostname: str = gethostname()
        self.is_attached = False
        self._limits: list[float | None] = []
        # Shared memory, because only the parent process hears of a warm shutdown.
        self._stopping = mmap.mmap(-1, 1)
        self.revoked = Revoked()

    def attach(self, worker: Any) -> None:
        """Note the worker's name and limits. Called before the pool forks."""
        self.hostname, self.is_attached = worker.hostname, True
        self._limits = [worker.time_limit, worker.soft_time_limit]
        self._stopping = mmap.mmap(-1, 1)
        self.revoked = Revoked()

    def time_limit(self) -> float | None:
        """The shortest limit that applies to every message."""
        conf = current_app.conf
        limits = self._limits or [conf.task_time_limit, conf.task_soft_time_limit]
        return min(filter(None, limits), default=None)

    @property
    def is_stopping(self) -> bool:
        return bool(self._stopping[0])

    def stop(self) -> None:
        self._stopping[0] = 1


this_worker = Worker()
