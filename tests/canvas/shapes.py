"""Canvases to compare. Each is built from a kit, whose tasks are plain, durable or some of each."""

import random
from itertools import cycle

import celery
from celery import chain, chord, group, signature
from kombu.utils import json

from tests.workers import canvas_tasks as tasks


class Kit:
    def __init__(self, *kinds):
        self._kinds = cycle(kinds)

    def task(self, name):
        return tasks.BY_KIND[next(self._kinds)][name]

    def s(self, *args, **kwargs):
        return self.task("echo").s(*args, **kwargs)

    def si(self, *args, **kwargs):
        return self.task("echo").si(*args, **kwargs)

    def group(self, *marks):
        return group([self.s(mark) for mark in marks])

    def fail(self):
        return self.task("fail").s()

    def errbacks(self):
        errbacks = [self.task("by_id").s(), self.task("inline").s()]
        # Older releases take it for an errback that wants the error, and their call of it raises.
        if celery.VERSION >= (5, 7):
            errbacks.append(self.task("tagged").s("tag"))
        return errbacks

    def guarded(self, canvas):
        for errback in self.errbacks():
            canvas.link_error(errback)
        return canvas


def plain():
    return Kit("plain")


def durable():
    return Kit("durable")


def mixtures():
    return [Kit("plain", "durable"), Kit("durable", "plain", "plain")]


def _sent(canvas):
    return signature(json.loads(json.dumps(canvas)))


SHAPES = {
    "signature": lambda k: k.s(1, key="a"),
    "partial arguments": lambda k: k.s(2, a=1).clone([1], {"b": 2}),
    "immutable": lambda k: k.s(1) | k.si(2) | k.s(3),
    "keyword arguments": lambda k: k.s(a=1) | k.s(b=2),
    "chain": lambda k: chain(k.s(1), k.s(2), k.s(3)),
    "chain of one": lambda k: chain(k.s(1)),
    "chain of chains": lambda k: chain(k.s(1) | k.s(2), k.s(3) | k.s(4)),
    "chain from a generator": lambda k: chain(k.s(n) for n in range(3)),
    "group": lambda k: k.group(1, 2, 3),
    "group of one": lambda k: k.group(1),
    "group of none": lambda k: group([]),
    "group from a generator": lambda k: group(k.s(n) for n in range(3)),
    "group of groups": lambda k: group(k.s(1), k.group(2, 3), k.s(4)),
    "group of chains": lambda k: group(k.s(1) | k.s(2), k.s(3) | k.s(4)),
    "group of chords": lambda k: group(k.group(1, 2) | k.s(3), k.group(4, 5) | k.s(6)),
    "chord": lambda k: chord([k.s(1), k.s(2)], k.s(3)),
    "chord of one": lambda k: chord([k.s(1)], k.s(2)),
    "chord of none": lambda k: chord([], k.s(1)),
    "chord from a generator": lambda k: chord((k.s(n) for n in range(3)), k.s(3)),
    "chord with an immutable body": lambda k: chord([k.s(1), k.s(2)], k.si(3)),
    "chord with a chain for a body": lambda k: chord([k.s(1), k.s(2)], k.s(3) | k.s(4)),
    "chord with a group for a body": lambda k: k.group(1, 2) | k.group(3, 4),
    "chord of chords": lambda k: chord([k.group(1, 2) | k.s(3), k.s(4)], k.s(5)),
    "chord with keyword arguments": lambda k: chord(
        [k.s(1), k.s(2)], k.s(3), args=[0], kwargs={"kwargs": {"a": 1}}
    ),
    "group at the end": lambda k: k.s(1) | k.group(2, 3),
    "group in the middle": lambda k: k.s(1) | k.group(2, 3) | k.s(4) | k.s(5),
    "group of one in the middle": lambda k: k.s(1) | k.group(2) | k.s(3),
    "group of none in the middle": lambda k: k.s(1) | group([]) | k.s(2),
    "generator in the middle": lambda k: k.s(1) | group(k.s(n) for n in range(3)) | k.s(4),
    "chord of none in the middle": lambda k: k.s(1) | chord([], k.s(2)) | k.s(3),
    "two groups in a row": lambda k: k.s(1) | k.group(2, 3) | k.group(4, 5) | k.s(6),
    "two chords in a row": lambda k: chain(k.group(1, 2) | k.s(3), k.group(4, 5) | k.s(6)),
    "immutable member": lambda k: k.s(1) | group(k.si(2), k.s(3)) | k.s(4),
    "group at the end of a member": lambda k: k.s(1) | group(k.s(2) | k.group(3, 4), k.s(5)),
    "sent as JSON": lambda k: _sent(k.s(1) | k.group(2, 3) | k.s(4)),
    "map": lambda k: k.task("echo").map([1, [2, 3]]),
    "map of none": lambda k: k.task("echo").map([]),
    "starmap": lambda k: k.task("echo").starmap([(1, 2), (3, 4)]),
    "chunks": lambda k: k.task("echo").chunks([(n, n) for n in range(5)], 2),
    "map in a chain": lambda k: k.s(1) | k.task("echo").map([2, 3]) | k.s(4),
    "map that leads a chain": lambda k: k.task("echo").map([1, 2]) | k.s(3),
    "chunks in a chord": lambda k: k.task("echo").chunks([(1,), (2,), (3,)], 2).group() | k.s(4),
}

CALLBACKS = {
    "link": lambda k: k.s(1).set(link=[k.task("heard").s(), k.task("heard").si(2)]),
    "link in a chain": lambda k: k.s(1).set(link=k.task("heard").s()) | k.s(2),
    "link of a chain": lambda k: (k.s(1) | k.s(2)).set(link=k.task("heard").s()),
    "link that is a chain": lambda k: k.s(1).set(link=k.s(2) | k.task("heard").s()),
    "errbacks with no failure": lambda k: k.guarded(k.s(1) | k.s(2)),
}
if celery.VERSION >= (5, 7):  # Older releases hand the link to the header, which refuses it.
    CALLBACKS["link of a chord"] = lambda k: (k.group(1, 2) | k.s(3)).set(link=k.task("heard").s())

FAILURES = {
    "task": lambda k: k.guarded(k.fail()),
    "on_error": lambda k: k.s(1) | k.fail().on_error(k.task("by_id").s()),
    "start of a chain": lambda k: k.guarded(k.fail() | k.s(1)),
    "middle of a chain": lambda k: k.guarded(k.s(1) | k.fail() | k.s(2)),
    "errbacks of other steps": lambda k: k.guarded(k.s(1)) | k.fail() | k.guarded(k.s(2)),
    "link of a failure": lambda k: k.fail().set(link=k.task("heard").s()),
    "members of a group": lambda k: k.guarded(group(k.fail(), k.s(1), k.fail())),
    "members at the end": lambda k: k.guarded(k.s(1) | group(k.fail(), k.s(2), k.fail())),
    "before a chord": lambda k: k.guarded(k.fail() | k.group(1, 2) | k.s(3)),
    "header": lambda k: chord([k.fail(), k.s(1), k.fail()], k.guarded(k.s(2))),
    "chain in a header": lambda k: chord([k.fail() | k.s(1), k.s(2)], k.guarded(k.s(3))),
    "header in a chain": lambda k: k.guarded(k.s(1) | group(k.fail(), k.fail()) | k.s(2) | k.s(3)),
    "member with errbacks": lambda k: k.s(1) | group(k.guarded(k.fail()), k.s(2)) | k.s(3),
    "body": lambda k: chord([k.s(1), k.s(2)], k.guarded(k.fail())),
    "body in a chain": lambda k: k.guarded(k.s(1) | k.group(2, 3) | k.fail()),
}
if celery.VERSION >= (5, 7):  # Older releases drop the errbacks of a map.
    FAILURES["map"] = lambda k: k.guarded(k.task("fail").map([1, 2]))


def at_random(seed):
    """A nest of chains, groups and chords. The same seed gives the same nest from any kit."""

    def build(kit):
        chance = random.Random(seed)

        def task():
            return (kit.si if chance.random() < 0.15 else kit.s)(chance.randrange(100))

        def members(depth):
            return [member(depth - 1) for _ in range(chance.randint(2, 3))]

        def member(depth):
            kind = chance.choice(["task", "chain", "chord"]) if depth > 0 else "task"
            if kind == "chain":
                return chain(task(), member(depth - 1), task())
            return chord(members(depth), task()) if kind == "chord" else task()

        start = chance.choice([task, lambda: chord(members(2), task())])()
        end = chance.choice([task, lambda: group(members(2))])()
        return chain(start, member(2), end)

    return build
