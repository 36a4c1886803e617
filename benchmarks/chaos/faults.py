"""The faults. Each says whether it hit something, and one that missed is tried again."""

import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Self

from benchmarks.chaos import pace
from benchmarks.chaos.processes import PATIENCE, Worker, send, wait_until
from benchmarks.chaos.provider import MET_AN_OUTAGE, Provider
from benchmarks.chaos.servers import Broker, Server
from benchmarks.chaos.tasks import FOLDER, in_turn
from project.demo.processes import Trouble

LONGEST_OUTAGE = 3.0
LONGEST_FAILOVER = 5.0


@dataclass(frozen=True)
class Fault:
    label: str
    every: int  # Once in this many sends, and at least once.
    strike: Callable[[Random], bool]


class Storm:
    """Each lane strikes in a thread of its own, so that faults of different lanes overlap."""

    def __init__(
        self,
        workers: Sequence[Worker],
        broker: Broker,
        databases: Sequence[Server],
        provider: Provider,
    ) -> None:
        self.workers, self.hits, self.revived = workers, Counter[str](), 0
        self.is_over, self.held = threading.Event(), set[int]()
        self.aiming, self.restarting = threading.Lock(), threading.Lock()
        prefork = next(worker for worker in workers if worker.name == "prefork")
        rarely = round(400 * pace.LEASE)  # What lasts as long as a lease must leave time for work.
        whole = [
            Fault("Pool processes frozen", rarely, partial(self.freeze, prefork, whole=False)),
            Fault("Rolling deploys", 1200, self.deploy),
        ]
        for worker in workers:
            whole += [
                Fault(f"Workers killed: {worker.name}", 1200, partial(self.kill, worker)),
                Fault(
                    f"Workers frozen: {worker.name}",
                    rarely,
                    partial(self.freeze, worker, whole=True),
                ),
                Fault(f"Groups signalled: {worker.name}", 800, partial(self.signal_group, worker)),
            ]
        kill_one = partial(self.kill_process, prefork)
        self.lanes = [
            whole,
            [
                Fault("Pool processes killed", 50, partial(kill_one, "*")),
                Fault("Pool processes killed in a call", 80, partial(kill_one, "*.call")),
                Fault("Sweepers killed", 500, self.kill_sweeper),
            ],
            [
                Fault("Broker wiped", 150, lambda _: broker.wipe()),
                Fault("Broker stopped", 1200, partial(self.interrupt, broker, broker.crash)),
            ],
            [fault for server in databases for fault in self._outages(server)],
            [
                Fault(f"Provider outages: {how}", rarely // 4, partial(self.fail, provider, how))
                for how in ("refusing", "hanging up")
            ],
        ]
        if databases:
            self.lanes[3].append(Fault("Failovers", 500, partial(self.fail_over, databases[0])))

    def __enter__(self) -> Self:
        self.threads = ThreadPoolExecutor(len(self.lanes))
        return self

    def __exit__(self, *_: object) -> None:
        self.is_over.set()
        self.threads.shutdown()

    def begin(self, seed: str, sends: int, progress: Callable[[], int]) -> None:
        self.blowing = [
            self.threads.submit(self._blow, lane, Random(f"{seed} lane {place}"), sends, progress)
            for place, lane in enumerate(self.lanes)
        ]

    def has_passed(self) -> bool:
        """Raises what stopped a lane."""
        return sum(lane.done() and lane.result() for lane in self.blowing) == len(self.lanes)

    def revive(self) -> None:
        """As a process supervisor would: Celery can exit when its broker or its pool dies."""
        with self.restarting:
            for worker in self.workers:
                if worker.has_ended():
                    worker.kill()
                    worker.start()
                    self.revived += 1

    def kill_process(self, worker: Worker, marks: str, chance: Random) -> bool:
        with self._holding(worker, chance, marks) as held:
            for pid in held:
                send(signal.SIGKILL, [pid])
                worker.forget(pid)
        return bool(held)

    def kill(self, worker: Worker, _: Random) -> bool:
        with self._holding(worker) as held, self.restarting:
            if held:
                worker.kill()
                worker.start()
        return bool(held)

    def signal_group(self, worker: Worker, _: Random) -> bool:
        """As systemd stops a service: SIGTERM to every process at once."""
        with self.restarting:
            if is_hit := bool(worker.busy()):
                send(signal.SIGTERM, worker.members())
                wait_until(worker.has_ended, f"{worker.name} to end")
                worker.kill()
                worker.start()
        return is_hit

    def deploy(self, _: Random) -> bool:
        """The site starts runs of the next version at once, and then its workers are replaced."""
        in_turn.version += 1
        (FOLDER / "next").write_text(str(in_turn.version))
        (FOLDER / "next").replace(FOLDER / "version")
        for worker in self.workers:
            time.sleep(2)
            with self.restarting:
                worker.end(signal.SIGTERM)
                worker.start()
        return True

    def fail(self, provider: Provider, how: str, chance: Random) -> bool:
        met, provider.outage = provider.dropped[MET_AN_OUTAGE], how
        time.sleep(chance.uniform(0.2, 1) * pace.LONGEST_PROVIDER_OUTAGE)
        provider.outage = None
        return provider.dropped[MET_AN_OUTAGE] > met

    def fail_over(self, database: Server, chance: Random) -> bool:
        if is_hit := any(worker.busy() for worker in self.workers):
            database.set_read_only(True)
            time.sleep(chance.uniform(1, LONGEST_FAILOVER))
            database.set_read_only(False)
        return is_hit

    def freeze(self, worker: Worker, chance: Random, *, whole: bool) -> bool:
        with self._holding(worker, None if whole else chance) as held:
            time.sleep(pace.FREEZE if held else 0)
        return bool(held)

    def kill_sweeper(self, chance: Random) -> bool:
        sweepers = chance.choice(self.workers).sweepers()
        send(signal.SIGKILL, sweepers)
        return bool(sweepers)

    def interrupt(self, server: Server, end: Callable[[], None], chance: Random) -> bool:
        if is_hit := any(worker.busy() for worker in self.workers):
            end()
            time.sleep(chance.uniform(0, LONGEST_OUTAGE))
            server.start()
        return is_hit

    @contextmanager
    def _holding(
        self, worker: Worker, pick: Random | None = None, marks: str = "*"
    ) -> Iterator[set[int]]:
        """Stop a worker, or one process that is picked, at whatever it is doing.

        Gives their ids if that is a task. No other fault picks them meanwhile.
        """
        with self.aiming:
            stopped: set[int] = set()
            if busy := [pid for pid in worker.busy(marks) if pid not in self.held]:
                stopped = {pick.choice(busy)} if pick else set(worker.members())
            send(signal.SIGSTOP, stopped)
            self.held |= stopped
        try:
            yield stopped if stopped.intersection(worker.busy(marks)) else set()
        finally:
            send(signal.SIGCONT, filter(worker.has, stopped))
            with self.aiming:
                self.held -= stopped

    def _outages(self, server: Server) -> list[Fault]:
        name = type(server).__name__
        return [
            Fault(f"{name} restarted", 1200, partial(self.interrupt, server, server.stop)),
            Fault(f"{name} crashed", 800, partial(self.interrupt, server, server.crash)),
        ]

    def _blow(
        self, lane: list[Fault], chance: Random, sends: int, progress: Callable[[], int]
    ) -> bool:
        faults = [fault for fault in lane for _ in range(max(round(sends / fault.every), 1))]
        plan = {chance.uniform(0, 0.9 * sends): fault for fault in faults}
        for due, fault in sorted(plan.items()):
            own = Random(due)
            while progress() < due and not self.is_over.wait(0.1):
                pass
            give_up_at = time.monotonic() + PATIENCE
            while not self.is_over.wait(own.uniform(0, 0.1)) and not fault.strike(own):
                if time.monotonic() > give_up_at:
                    raise Trouble(f"{fault.label}: there was nothing to hit for {PATIENCE} s.")
            self.hits[fault.label] += 1
        return True
