"""The process behind a lease, so that a sweeper beside it sees its death without waiting.

Only on Linux, and only within one process namespace. Every other lease simply runs out.
"""

import os
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path

from durable_agent.evidence.hashes import sha256


def this_process() -> str:
    return _name(os.getpid())


@cache
def here() -> str:
    """The prefix of `Run.holder` for the processes that this one can see. Empty if unknown."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        namespace = os.readlink("/proc/self/ns/pid")
        is_our_proc = os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        return ""
    # The host's name too, since clones of a virtual machine's snapshot share a boot id.
    return sha256(f"{boot}{namespace}{socket.gethostname()}")[:24] + ":" if is_our_proc else ""


def is_dead(holder: str) -> bool:
    """Whether this process has ended. Its name must begin with `here()`."""
    process_id, started = holder.split(":")[1:]
    with suppress(OSError):
        state, really_started = _status(int(process_id))
        return state == "Z" or really_started != started
    try:
        os.kill(int(process_id), 0)  # Another user's process may be hidden from /proc.
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


@cache
def _name(process_id: int) -> str:
    return here() and f"{here()}{process_id}:{_status(process_id)[1]}"


def _status(process_id: int) -> tuple[str, str]:
    """Its state, and when it started, which tells it from a later process with the same id."""
    fields = Path(f"/proc/{process_id}/stat").read_bytes().rpartition(b")")[2].decode().split()
    return fields[0], fields[19]
