"""The runs of a trial. The seed decides their shapes, their contracts and their reviews."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from random import Random

from celery import chain
from celery.canvas import Signature

from benchmarks.chaos.tasks import CONTRACTS, Item, app

REVIEWS = {"waived": 14, "approve": 4, "edit": 1, "reject": 1}


@dataclass(frozen=True)
class Deed:
    """One call that the provider should get, unless its review rejects it."""

    name: str
    task: str
    review: str = "waived"

    @property
    def is_send(self) -> bool:
        return self.task.startswith(("send", "shared"))

    @property
    def is_step(self) -> bool:
        return self.task in ("step", "atomic")

    @property
    def is_hardy(self) -> bool:
        """However often its answer is lost, it should need no person."""
        return self.is_step or self.task.endswith((".keyed", ".listed"))

    @property
    def text(self) -> str:
        return f"Dear {self.name}" if self.is_send else ""

    @property
    def item(self) -> Item:
        content = {"text": self.text, "reviewed": self.review != "waived"} if self.is_send else {}
        return self.task, {"name": self.name, **content}

    def signature(self, *after: int) -> Signature:
        return app.tasks[self.task].s(*after, **self.item[1])


@dataclass(frozen=True)
class Order:
    key: str
    signature: Signature
    deeds: list[Deed]
    ending: str = "completed"


def orders(seed: str) -> Iterator[Order]:
    for number in count(1):
        yield from _orders(str(number), Random(f"{seed} {number}"))


def _orders(key: str, chance: Random) -> Iterator[Order]:
    serials = count(1)

    def deed(kind: str) -> Deed:
        name = f"{key}/{next(serials)}"
        if kind in ("step", "atomic", "model"):
            return Deed(name, kind)
        [review] = chance.choices(list(REVIEWS), list(REVIEWS.values()))
        how = ".async" if shape == "at_once" else ""
        task = f"{kind}{how}.{chance.choice(list(CONTRACTS))}"
        return Deed(name, task, "waived" if kind == "paid" else review)

    shape = chance.choice(["chain", "twins", "in_turn", "at_once", "over_a_set", "fan_out"])
    if shape == "twins":
        shared = deed("shared")
        for twin in "ab":
            yield Order(key + twin, shared.signature(0), [shared], _ending(shared))
    elif shape == "chain":
        first, *rest = deeds = [deed(kind) for kind in ("step", "atomic", "paid", "model", "send")]
        signature = chain(first.signature(0), *(one.signature() for one in rest))
        yield Order(key, signature, deeds, _ending(deeds[-1]))
    else:
        kinds = ["send"] * (8 if shape in ("in_turn", "at_once") else 4) + [
            "paid",
            "step",
            "atomic",
        ]
        first, deeds = deed("step"), [deed(kind) for kind in chance.sample(kinds, len(kinds))]
        names = [{one.name for one in deeds}] if shape == "over_a_set" else []
        signature = first.signature(0) | app.tasks[shape].s([one.item for one in deeds], *names)
        yield Order(key, signature, [first, *deeds])


def _ending(last: Deed) -> str:
    return "rejected" if last.review == "reject" else "completed"
