"""A provider on loopback, in a process of its own. It writes down each request, then answers.

A request is a line: a verb, a number, the caller's process id, and the seconds that the answer is
to take. The first `stall` with each number is never answered.
"""

import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple, TextIO


class Request(NamedTuple):
    verb: str
    number: int
    pid: int
    at: float


class Provider:
    def __init__(self, port: int, log: TextIO) -> None:
        self.port, self._log, self._lock = port, log, threading.Lock()
        self._requests: defaultdict[tuple[str, int], list[Request]] = defaultdict(list)
        self._partial_line = ""

    def received(self, verb: str, numbers: range) -> list[Request]:
        """By number, and for each number in the order of arrival."""
        with self._lock:
            *lines, self._partial_line = (self._partial_line + self._log.read()).split("\n")
            for a, b, c, d in map(str.split, lines):
                self._requests[a, int(b)].append(Request(a, int(b), int(c), float(d)))
            return [one for number in numbers for one in self._requests.get((verb, number), [])]


@contextmanager
def running(log: Path) -> Iterator[Provider]:
    command = [sys.executable, "-m", "benchmarks.peers.provider"]
    with (
        socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN) as listener,
        log.open("w") as output,
        log.open() as written,
        subprocess.Popen(command, stdin=listener.fileno(), stdout=output) as process,
    ):
        try:
            yield Provider(listener.getsockname()[1], written)
        finally:
            process.kill()


def serve(listener: socket.socket) -> None:
    stalled: dict[str, socket.socket] = {}
    held: SimpleQueue[tuple[float, socket.socket, str]] = SimpleQueue()
    threading.Thread(target=_answer_when_due, args=[held], daemon=True).start()
    while True:
        caller, _ = listener.accept()
        with suppress(OSError, ValueError):  # The caller was killed.
            verb, number, pid, seconds = caller.recv(64).decode().split()
            print(verb, number, pid, time.monotonic(), flush=True)
            if float(seconds):
                held.put((time.monotonic() + float(seconds), caller, number))
            elif verb != "stall" or stalled.setdefault(number, caller) is not caller:
                _answer(caller, number)


def _answer_when_due(held: SimpleQueue[tuple[float, socket.socket, str]]) -> None:
    """All slow calls take equally long, so they fall due in the order of their arrival."""
    while True:
        due, caller, number = held.get()
        time.sleep(max(due - time.monotonic(), 0))
        _answer(caller, number)


def _answer(caller: socket.socket, number: str) -> None:
    with caller, suppress(OSError):
        caller.sendall(number.encode())


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        serve(socket.socket(fileno=0))
