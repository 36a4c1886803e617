"""Workflows that wait, fan out, hold a long conversation, or have caught errors."""

import asyncio
import errno
import subprocess
from contextlib import suppress
from decimal import Decimal

import httpx
import pydantic
from celery import chord
from django.contrib.auth.models import Group
from django.core.exceptions import ValidationError

import durable_agent
from durable_agent import (
    Backoff,
    NotSent,
    PaidTask,
    Refused,
    Rejected,
    StepTask,
    WorkflowTask,
    current,
    notify,
    parallel,
    sleep,
    start,
    wait_for,
)
from tests.upgrade.outside import provider
from tests.upgrade.site import Case
from tests.upgrade.v0_1_0.tasks import FAULTY, job, paid, reviewed, send, step, task


@task(WorkflowTask, version=3)
def sleeper(ref: str) -> list:
    paid(ref)
    sleep(2 * 3600)
    return [send(ref), current().version]


@task(WorkflowTask)
async def listener(ref: str) -> list:
    first = await wait_for("message")
    await paid(ref, first)
    await wait_for("go", timeout=30 * 86400)
    return [first, await wait_for("message")]


@task(WorkflowTask)
def starter(ref: str, listening: str) -> str:
    started = start(job(f"{ref}/started", send))
    notify(listening, "message", ref)
    paid(ref, str(started.id))
    wait_for("go")
    return send(ref)


@task(WorkflowTask)
def child(ref: str) -> str:
    return reviewed(paid(ref))


@task(WorkflowTask)
def parent(ref: str) -> list:
    done = parallel(send.s(f"{ref}/{number}") for number in (1, 2))
    mixed = parallel([send.s(f"{ref}/3"), job(f"{ref}/4"), child.s(f"{ref}/5")])
    return done + mixed


@task(WorkflowTask)
def delegating(ref: str) -> str:
    return child(ref)


@task(StepTask)
def join(results: list[str]) -> str:
    return " ".join(results)


@task(WorkflowTask)
def changing(ref: str) -> str:
    paid(ref, "other input" if ref in FAULTY else "input")
    wait_for("go")
    return send(ref)


@task(WorkflowTask)
def renaming(ref: str) -> str:
    (paid.named("another name") if ref in FAULTY else paid)(ref)
    wait_for("go")
    return send(ref)


@task(PaidTask)
def think(ref: str, history: list[dict]) -> dict:
    provider.call("paid", ref, history)
    return {"role": "assistant", "content": f"{ref} has much to say about café № 7. " * 12}


@task(WorkflowTask)
def conversation(ref: str) -> int:
    history = []
    for turn in range(1, 15):
        if turn == 13:
            wait_for("go")
        prompt = {"role": "system", "content": f"This is turn {turn}."}
        history += [think(f"{ref}/{turn}", [prompt, *history]), {"role": "user", "content": "And?"}]
    return len(history)


class Declined(Exception):
    def __init__(self, card, *, amount):
        super().__init__(f"{card} was declined.")
        self.card, self.amount = card, amount


def raise_(error):
    raise error


def bad_status():
    request = httpx.Request("POST", "https://api.example.test/")
    httpx.Response(404, request=request).raise_for_status()


ERRORS = {
    "ValueError": lambda: int("x"),
    "KeyError": lambda: {}["order"],
    "FileNotFoundError": lambda: raise_(OSError(errno.ENOENT, "No such file", "invoice.pdf")),
    "UnicodeDecodeError": lambda: b"\xff".decode(),
    "CalledProcessError": lambda: raise_(subprocess.CalledProcessError(2, ["convert"], b"out")),
    "ExceptionGroup": lambda: raise_(ExceptionGroup("Two.", [ValueError("a"), KeyError("b")])),
    "Declined": lambda: raise_(Declined("card-1", amount=Decimal("24.90"))),
    "NotSent": lambda: raise_(NotSent("Busy.")),
    "Refused": lambda: raise_(Refused("No such order.")),
    "DoesNotExist": lambda: Group.objects.get(name="nobody"),
    "HTTPStatusError": bad_status,
    "ValidationError of one": lambda: raise_(ValidationError("Too long.", code="length")),
    "ValidationError of fields": lambda: raise_(ValidationError({"name": ["It is needed."]})),
    "ValidationError of a model": lambda: Group(name="").full_clean(),
    "ValidationError of pydantic": lambda: pydantic.TypeAdapter(list[int]).validate_python(["x"]),
}


@task(StepTask, retries=Backoff(attempts=1))
def failing(ref: str, kind: str) -> None:
    provider.call("step", ref)
    ERRORS[kind]()


@task(WorkflowTask)
def catching(ref: str) -> list:
    """It passes on what it reads in each error, so a replay blocks if any reads differently."""
    caught = []
    for kind in ERRORS:
        try:
            failing(f"{ref}/{kind}", kind)
        except Declined as error:
            step(ref, [error.card, error.amount])
            caught.append("Declined")
        except Exception as error:
            step(f"{ref}/{kind}/read", [type(error).__name__, str(error)])
            caught.append(type(error).__name__)
    wait_for("go")
    return caught


@task(WorkflowTask)
def redrafting(ref: str) -> str:
    try:
        return reviewed(ref, "First draft.")
    except Rejected as refusal:
        return reviewed(ref, paid(ref, refusal.note))


@task(WorkflowTask)
async def gathering(ref: str) -> list:
    async def branch(name):
        with suppress(KeyError):
            await failing(f"{ref}/{name}/optional", "KeyError")
        alike = await send(f"{ref}/alike")
        await paid(f"{ref}/{name}", alike)  # A replay blocks if the branches swap that result.
        return await reviewed(f"{ref}/{name}")

    return await asyncio.gather(branch("a"), branch("b"))


def approve_below(site, run):
    for one in run.children.filter(state="waiting"):
        site.runs["child"] = one.pk
        site.approve("child")


class Sleeping(Case):
    def before(self, old):
        old.leave(sleeper.s(old.ref), "timer")

    def after(self, new):
        new.reaches("timer")
        new.advance(3600)
        new.completes(["send:Sleeping", 3], "send")


class Delayed(Case):
    def before(self, old):
        """A plan holds this time as a date, which the test does not move, so it is far off."""
        old.leave(step.s(old.ref).set(countdown=200 * 365 * 86400), "timer")

    def after(self, new):
        new.reaches("timer")
        durable_agent.resume(new.run())
        new.completes(new.ref, "step")


class Events(Case):
    def before(self, old):
        old.leave(listener.s(old.ref), "event", key="the listener")
        notify("the listener", "message", {"amount": Decimal("1.50")}, user=old.ada)
        old.leave(starter.s(f"{old.ref}/2", "the listener"), "event", "starter")

    def after(self, new):
        notify(new.run("starter"), "go")
        new.completes("send:Events/2", "send/2", name="starter")
        notify("the listener", "go")
        new.completes([{"amount": Decimal("1.50")}, "Events/2"])


class FanOut(Case):
    def before(self, old):
        old.leave(parent.s(old.ref), "children", labels={"tenant": "acme"}, by=old.bob)

    def after(self, new):
        approve_below(new, new.run())
        new.completes([f"send:FanOut/{number}" for number in "12345"], "send/4", "send/5")


class FailedChild(Case):
    def before(self, old):
        provider.before("send", f"{old.ref}/2", Refused("No such order."))
        old.leave(chord([send.s(f"{old.ref}/1"), send.s(f"{old.ref}/2")], join.s()), "failed")

    def after(self, new):
        durable_agent.resume(new.run())
        new.completes("send:FailedChild/1 send:FailedChild/2", "send/2")


class ChildWorkflow(Case):
    def before(self, old):
        old.leave(delegating.s(old.ref), "children")

    def after(self, new):
        approve_below(new, new.run())
        new.completes(f"send:{new.ref}", "send")


class Chord(Case):
    def before(self, old):
        header = [send.s(f"{old.ref}/1"), reviewed.s(f"{old.ref}/2")]
        body = join.s().set(link=[step.si(f"{old.ref}/callback")])
        old.leave(chord(header, body), "children")

    def after(self, new):
        approve_below(new, new.run())
        new.completes("send:Chord/1 send:Chord/2", "send/2", "step/callback")


class InputChanged(Case):
    workflow, reason = changing, "input_changed"

    def before(self, old):
        notify(old.leave(self.workflow.s(old.ref), "event"), "go")
        with old.faulty():
            old.reaches(self.reason)

    def after(self, new):
        """The deploy that blocked it is undone."""
        durable_agent.resume(new.run())
        new.completes(f"send:{new.ref}", "send")


class OperationSkipped(InputChanged):
    workflow, reason = renaming, "operation_skipped"


class Conversation(Case):
    def before(self, old):
        """The last call is to be tried again, with a payload that is stored only as references."""
        provider.before("paid", f"{old.ref}/12", NotSent("Busy.", retry_after=900))
        old.leave(conversation.s(old.ref), "retry")
        old.disclose()

    def after(self, new):
        notify(new.run(), "go")
        new.completes(28, "paid/12", "paid/13", "paid/14")
        retried, last = new.received("paid", "/12"), new.received("paid", "/14")
        assert retried == [{"role": "system", "content": "This is turn 12."}, *last[1:23]]


class EncryptedConversation(Conversation):
    def before(self, old):
        with old.encrypting():
            super().before(old)


class CaughtErrors(Case):
    def before(self, old):
        old.leave(catching.s(old.ref), "event")

    def after(self, new):
        notify(new.run(), "go")
        new.completes([kind.split()[0] for kind in ERRORS])


class UncaughtErrors(Case):
    def before(self, old):
        for kind in ERRORS:
            old.leave(failing.s(f"{old.ref}/{kind}", kind), "failed", kind)

    def after(self, new):
        for kind in ERRORS:
            assert new.run(kind).error.name.endswith(kind.split()[0])


class CaughtRejection(Case):
    def before(self, old):
        run = old.leave(redrafting.s(old.ref), "approval")
        durable_agent.reject(run.approvals.get(), user=old.ada, note="Too curt.")
        old.reaches("approval")

    def after(self, new):
        new.approve()
        new.completes(f"send:{new.ref}", "send")


class Gathered(Case):
    """The release took these branches one step at a time, and stopped at the first review."""

    def before(self, old):
        old.leave(gathering.s(old.ref), "approval")

    def after(self, new):
        new.approve()
        new.approve_new()
        new.reaches("completed")
        new.has_called("send/a", "send/b")
