"""What a pool process knows of the `celery worker` that it belongs to."""

import hashlib
import mmap
import struct
import time
from collections.abc import Iterable
from itertools import cycle
from typing import Any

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
        self.started_at: float | None = None  # By `time.monotonic()`.
        self._controller: Any = None
        # Shared memory, because only the parent process hears of a warm shutdown.
        self._stopping = mmap.mmap(-1, 1)
        self.revoked = Revoked()

    def attach(self, worker: Any) -> None:
        """Called before the pool forks."""
        self.hostname, self.is_attached = worker.hostname, True
        self.started_at, self._controller = time.monotonic(), worker
        self._stopping = mmap.mmap(-1, 1)
        self.revoked = Revoked()

    def option(self, name: str) -> Any:
        """As the command line or the settings gave it. None outside a worker."""
        return getattr(self._controller, name, None)

    @property
    def concurrency(self) -> int:
        return int(self.option("max_concurrency") or self.option("concurrency") or 1)

    @property
    def pool(self) -> str | None:
        """The module of Celery's that its pool comes from, such as "prefork" or "thread"."""
        for base in getattr(self.option("pool_cls"), "__mro__", ()):
            package, _, module = base.__module__.rpartition(".")
            if package == "celery.concurrency":
                return str(module)
        return None

    @property
    def is_stopping(self) -> bool:
        return bool(self._stopping[0])

    def stop(self) -> None:
        self._stopping[0] = 1


this_worker = Worker()
