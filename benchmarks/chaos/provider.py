"""The outside world. It numbers each call that it applies, and its record is the judge."""

import json
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from socketserver import StreamRequestHandler, ThreadingTCPServer
from typing import Any

from benchmarks.chaos.processes import HOST

REPLY_SECONDS = 0.02  # It acts, and then takes up to this long to answer.
DROPS = {"Replies dropped": 0.03, "Requests dropped": 0.01}
# It drops this many times more of the calls that should heal by themselves, whatever befalls them.
HARDER_WITH_A_CONTRACT = 8
MET_AN_OUTAGE = "Calls that met an outage"
TURNED_AWAY = "away"


@dataclass(frozen=True)
class Call:
    number: int
    at: float
    name: str
    text: str = ""
    after: int = 0  # The number that an earlier step got, and so has stored.
    since: float = 0  # The caller had not yet reached this step then.
    key: str | None = None


class Provider(ThreadingTCPServer):
    """Takes one line of JSON: a call, or a name to look up."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, seed: str) -> None:
        super().__init__((HOST, 0), _Handler)
        self.seed, self.is_dropping = seed, True
        self.effects: defaultdict[str, list[Call]] = defaultdict(list)
        self.requests: Counter[str] = Counter()
        self.dropped = Counter(dict.fromkeys([*DROPS, MET_AN_OUTAGE], 0))
        self.outage: str | None = None  # It is "refusing", or "hanging up".
        self.is_hardy: Callable[[str], bool] = lambda name: False
        self.serial = self.sends = self.repeats = 0
        self.heard_at = time.time()
        self.guard = threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def numbers(self, name: str) -> list[int]:
        with self.guard:
            return [call.number for call in self.effects.get(name, [])]

    def take(self, name: str, **fields: Any) -> int | str | None:
        """The call's number, `TURNED_AWAY`, or None to hang up. The seed and the name decide."""
        with self.guard:
            self.serial, self.heard_at = self.serial + 1, time.time()
            self.requests[name] += 1
            chance = Random(f"{self.seed} {name} {self.requests[name]}")
            drop = self._drop(name, chance)
            if self.outage == "refusing":
                return TURNED_AWAY
            if drop == "Requests dropped" or (self.outage and chance.random() < 0.5):
                return None
            number = self._apply(Call(self.serial, self.heard_at, name, **fields))
        time.sleep(chance.uniform(0, REPLY_SECONDS))
        return None if drop else number

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Clients die in the middle of requests here."""

    def _drop(self, name: str, chance: Random) -> str | None:
        times = HARDER_WITH_A_CONTRACT if self.is_hardy(name) else 1
        for kind, rate in ({MET_AN_OUTAGE: 1.0} if self.outage else DROPS).items():
            if self.is_dropping and chance.random() < rate * times:
                self.dropped[kind] += 1
                return kind
        return None

    def _apply(self, call: Call) -> int:
        for earlier in self.effects[call.name]:
            if call.key and call.key == earlier.key:
                self.repeats += 1
                return earlier.number
        self.effects[call.name].append(call)
        self.sends += bool(call.text)
        return call.number


class _Handler(StreamRequestHandler):
    server: Provider

    def handle(self) -> None:
        asked = json.loads(self.rfile.readline())
        answer: object = None
        if not isinstance(asked, str):
            answer = self.server.take(**asked)
        elif not self.server.outage:
            answer = self.server.numbers(asked)
        if answer is not None:
            self.wfile.write(
                (TURNED_AWAY if answer == TURNED_AWAY else json.dumps(answer)).encode()
            )
