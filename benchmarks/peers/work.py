"""The work, which is the same for every system: step bodies, and runs made of them.

A run starts with a number of its own and passes a value from step to step. Its last step rings
the bell with the result.
"""

import asyncio
import base64
import os
import random
import socket
import zlib
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from benchmarks.peers import seat

LARGE_BYTES = 100_000


def add_one(number: int) -> int:
    return number + 1


def finish(number: int) -> int:
    seat.ring(number)
    return number


def expand(number: int) -> str:
    return f"{number}{_noise()}"[:LARGE_BYTES]


def rotate(text: str) -> str:
    return text[1:] + text[0]


def digest(text: str) -> int:
    return finish(zlib.crc32(text.encode()))


def pay(number: int) -> int:
    return _ask_provider("pay", number)


def send(number: int) -> int:
    return _ask_provider("send", number)


def stall(number: int) -> int:
    """A step that is free to repeat, and hangs the first time."""
    return _ask_provider("stall", number)


def send_and_stall(number: int) -> int:
    """A send that the provider applies at once, and does not confirm the first time."""
    return _ask_provider("stall", number)


def send_reviewed(number: int) -> int:
    return finish(send(number))


def pay_slowly(number: int) -> int:
    return finish(_ask_provider("pay", number, seat.mine().settings["call_seconds"]))


async def pay_slowly_async(number: int) -> int:
    reader, writer = await asyncio.open_connection("127.0.0.1", seat.mine().provider_port)
    try:
        writer.write(_request("pay", number, seat.mine().settings["call_seconds"]))
        return finish(int(await reader.read(64)))
    finally:
        writer.close()
        await writer.wait_closed()


# The bodies that every system has. The others are for Celery, or for this engine alone.
BODIES: dict[str, Callable[[Any], Any]] = {
    body.__name__: body
    for body in (add_one, finish, expand, rotate, digest, pay, send, stall, send_and_stall)
}


class Job(NamedTuple):
    """A shape of run, with so many steps. A fan-out has a child run for all but the last."""

    shape: str
    steps: int

    @property
    def fans_out(self) -> bool:
        return self.shape in ("fan-out", "paid-fan-out")

    def names(self) -> list[str]:
        between = self.steps - 2
        return {
            "count": ["add_one", *["add_one"] * between, "finish"],
            "large": ["expand", *["rotate"] * between, "digest"],
            "pipeline": [*["add_one"] * (between - 1), "pay", "send", "finish"],
            "paid": ["pay", *["pay"] * between, "finish"],
            "reviewed": ["pay", "send_reviewed"],
            "slow": ["pay_slowly"],
            "slow-async": ["pay_slowly_async"],
            "stall": ["stall", "finish"],
            "lost-reply": ["send_and_stall", "finish"],
        }[self.shape]

    def children(self, number: int) -> range:
        return range(number, number + self.steps - 1)

    def result(self, number: int) -> int:
        if self.fans_out:
            return sum(child + 1 for child in self.children(number))
        if self.shape == "large":
            text, turns = expand(number), self.steps - 2
            return zlib.crc32((text[turns:] + text[:turns]).encode())
        return number + self.names().count("add_one")

    def requests(self, numbers: range) -> dict[str, range]:
        """The numbers that the provider must receive from these runs exactly once, by verb."""
        if self.shape == "paid-fan-out":
            [number] = numbers  # The children of two would share numbers.
            return {"pay": self.children(number)}
        both = ("pay", "send")
        verbs = {"pipeline": both, "reviewed": both, "slow": ("pay",), "slow-async": ("pay",)}
        return {
            verb: range(self.result(numbers.start), self.result(numbers.stop))
            for verb in verbs.get(self.shape, ())
        }


@cache
def _noise() -> str:
    """Text that PostgreSQL cannot compress."""
    return base64.b64encode(random.Random(0).randbytes(LARGE_BYTES)).decode()


def _ask_provider(verb: str, number: int, seconds: float = 0) -> int:
    with socket.create_connection(("127.0.0.1", seat.mine().provider_port)) as provider:
        provider.sendall(_request(verb, number, seconds))
        return int(provider.recv(64))


def _request(verb: str, number: int, seconds: float) -> bytes:
    return f"{verb} {number} {os.getpid()} {seconds}\n".encode()
