"""Keys that were stored before the upgrade still prevent a second run or a second send."""

import time
from contextlib import suppress
from datetime import timedelta

import pytest
from celery import signals
from celery.beat import ScheduleEntry, Scheduler, Service
from celery.schedules import schedule

import durable_agent
from durable_agent import Conflict, Refused, Review, StepTask, notify, start
from tests.site import app
from tests.upgrade.outside import provider
from tests.upgrade.site import Case, command
from tests.upgrade.v0_1_0.tasks import send, send_task, task
from tests.upgrade.v0_1_0.values import ORDER, Order
from tests.upgrade.v0_1_0.workflows import listener

ACME = {"_schema_name": "acme"}


@send_task(key=lambda ref, **_: f"once:{ref}", volatile=["trace"])
def once(ref: str, order: Order = ORDER, trace: str = "") -> str:
    return provider.call("send", ref, order)


@send_task(key=lambda ref, text: f"once:{ref}", review=Review(editable=["text"]))
def reviewed_once(ref: str, text: str = "Hello.") -> str:
    return provider.call("send", ref, text)


@task(StepTask)
def starting(ref: str) -> None:
    start(once_more.s(f"{ref}/started", ORDER))
    notify(f"{ref}/listener", "message", ORDER.change)
    provider.call("step", ref)


@send_task()
def once_more(ref: str, order: Order) -> str:
    return provider.call("send", ref, order)


class _Keys(Case):
    """A start key and a business key, on runs with these labels and headers."""

    def __init__(self, labels, headers):
        self.labels, self.headers = labels, headers

    def signature(self, site, order=ORDER, **more):
        signature = once.s(site.ref, order, **more)
        return signature.set(headers=dict(self.headers)) if self.headers else signature

    def before(self, old):
        old.leave(self.signature(old), "completed", key=old.ref, labels=self.labels)

    def after(self, new):
        assert start(self.signature(new), key=new.ref, labels=self.labels) == new.run()
        other = ORDER.model_copy(update={"lines": []})
        with pytest.raises(Conflict):
            start(self.signature(new, other), key=new.ref, labels=self.labels)

        new.start(self.signature(new, trace="another"), "same", labels=self.labels)
        new.start(self.signature(new, other), "other", labels=self.labels)
        new.completes(f"send:{new.ref}", name="same")
        durable_agent.cancel(new.reaches("key_conflict", "other"))


MORE_CASES = {
    "Keys": _Keys({}, {}),
    "KeysWithLabels": _Keys({"tenant": "acme", "shop": 7}, {}),
    "KeysWithHeaders": _Keys({}, ACME | {"correlation": "c-1"}),
    "KeysWithBoth": _Keys({"tenant": "acme"}, ACME),
}


class KeysOfAnUnrecordedTenant(Case):
    """The release did not see a tenant that was added while publishing, so its keys name none."""

    def before(self, old):
        old.leave(once.s(old.ref), "completed")
        old.leave(send.s(f"{old.ref}/2"), "completed", "keyed", key=old.ref)

    def after(self, new):
        """The tenant may be denied the old result, but nothing may be sent again."""
        new.start(once.s(new.ref).set(headers=dict(ACME)), "again")
        with suppress(Conflict):
            start(send.s(f"{new.ref}/2").set(headers=dict(ACME)), key=new.ref)
        new.drain()
        new.has_called()
        if new.run("again").state != "completed":
            durable_agent.cancel(new.reaches("key_conflict", "again"))


class SameKey(Case):
    def before(self, old):
        old.leave(reviewed_once.s(old.ref), "approval")
        old.leave(reviewed_once.s(old.ref), "same_key", "same")
        old.leave(reviewed_once.s(old.ref, "Other."), "key_conflict", "other")

    def after(self, new):
        new.approve()
        new.completes("send:SameKey", "send", name="same")
        durable_agent.cancel(new.reaches("key_conflict", "other"))


class KeyOfAnEditedSend(Case):
    def before(self, old):
        old.leave(reviewed_once.s(old.ref), "approval")
        old.approve(edits={"text": "Edited."})
        old.reaches("completed")

    def after(self, new):
        for text in ("Hello.", "Edited."):
            new.start(reviewed_once.s(new.ref, text), text)
            new.completes(f"send:{new.ref}", name=text)


class KeyInDoubt(Case):
    def before(self, old):
        provider.after("send", old.ref, TimeoutError())
        old.leave(once.s(old.ref), "unknown_outcome")

    def after(self, new):
        new.leave(once.s(new.ref), "same_key", "same")
        new.resolve(happened="message-1", result="message-1")
        new.completes("message-1", name="same")


class FreedKey(Case):
    def before(self, old):
        provider.before("send", old.ref, Refused("No such order."))
        old.leave(once.s(old.ref), "failed")

    def after(self, new):
        new.start(once.s(new.ref), "again")
        new.completes("send:FreedKey", "send", name="again")
        durable_agent.resume(new.run())
        new.completes("send:FreedKey")


class Erased(Case):
    def before(self, old):
        run = old.leave(once.s(old.ref), "completed", key=old.ref, labels={"case": old.ref})
        self.remove(run)
        assert old.run().erased_at

    def remove(self, run):
        durable_agent.erase(run)

    def after(self, new):
        assert start(once.s(new.ref), key=new.ref, labels={"case": new.ref}) == new.run()
        durable_agent.cancel(new.leave(once.s(new.ref), "key_conflict", "again"))
        new.has_called()


class Pruned(Erased):
    def remove(self, run):
        time.sleep(1.1)
        command("prune", "--older-than", "1s", "--label", "case=Pruned")


class StepThatStartedARun(Case):
    """Its worker died after it had started a run and sent an event. Neither happens again."""

    labels, options = {}, {}

    def before(self, old):
        ref = f"{old.ref}/listener"
        waiting = listener.s(ref).set(**self.options)
        old.leave(waiting, "event", "listener", key=ref, labels=self.labels)
        provider.before("step", old.ref, old.death())
        old.leave(starting.s(old.ref).set(**self.options), "running", labels=self.labels)

    def after(self, new):
        """The listener ends only once it has had a second message."""
        new.completes(None, "step")
        notify(new.run("listener"), "go")
        durable_agent.cancel(new.reaches("event", "listener"))


class TenantsStepThatStartedARun(StepThatStartedARun):
    labels, options = {"tenant": "acme"}, {"headers": ACME}


class TenantsKeyInFlight(Case):
    def start(self, site, name, state):
        signature = reviewed_once.s(site.ref).set(headers=dict(ACME))
        site.leave(signature, state, name, labels={"tenant": "acme"})

    def before(self, old):
        self.start(old, "run", "approval")
        self.start(old, "second", "same_key")

    def after(self, new):
        self.start(new, "third", "same_key")
        new.approve()
        new.completes(f"send:{new.ref}", "send", name="second")
        new.completes(f"send:{new.ref}", name="third")


class RedeliveredMessage(Case):
    """A plain message, as from `send_task`, became a run that is keyed by its task id."""

    def messages(self, site):
        for name, headers in [("bare", {}), ("tenant", ACME)]:
            ref = f"{site.ref}/{name}"
            yield {"args": [ref], "task_id": ref, "headers": dict(headers)}

    def before(self, old):
        for message in self.messages(old):
            old.deliver(send.name, **message)
        old.drain()
        assert ["send", f"{old.ref}/tenant"] in provider.effects

    def after(self, new):
        for message in self.messages(new):
            app.send_task(send.name, **message)
        new.drain()
        new.has_called()


class BeatTick(Case):
    options = {}

    def tick(self, site):
        """Ticks are counted from the epoch, so with this period it is always the first."""
        every = schedule(timedelta(days=365_000))
        beat = Service(app, scheduler_cls=Scheduler)
        signals.beat_init.send(sender=beat)
        entry = ScheduleEntry(
            site.ref,
            once_more.name,
            schedule=every,
            args=[site.ref, ORDER],
            options=dict(self.options),
            app=app,
        )
        beat.scheduler.apply_async(entry, advance=False)
        site.drain()

    def before(self, old):
        self.tick(old)
        assert ["send", old.ref] in provider.effects

    def after(self, new):
        self.tick(new)
        new.has_called()


class TenantsBeatTick(BeatTick):
    options = {"headers": ACME}
