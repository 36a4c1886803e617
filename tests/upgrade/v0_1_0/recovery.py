"""Dead workers, unknown outcomes, disputes, and what was on its way when the site stopped."""

import time

from celery import Task
from celery.result import AsyncResult

import durable_agent
from durable_agent import (
    Absent,
    Budget,
    Found,
    KeyConflict,
    Limit,
    NotSent,
    PaidTask,
    Refused,
    StepTask,
    current,
)
from tests.site import app
from tests.upgrade.outside import provider
from tests.upgrade.site import Case
from tests.upgrade.v0_1_0.tasks import FAULTY, KEYED, job, paid, send, send_task, step, task


@send_task(provider_key=KEYED)
def keyed(ref: str) -> str:
    return provider.call("send", ref, key=current().idempotency_key)


def find(ref):
    if ref in FAULTY:
        return None
    effect = provider.answers.get(current().idempotency_key)
    return Found(effect, result=effect) if effect else Absent()


@send_task(lookup=find)
def findable(ref: str) -> str:
    return provider.call("send", ref, key=current().idempotency_key)


@send_task(timeout=0.2, settle=0)
def brief(ref: str) -> str:
    return provider.call("send", ref)


@send_task()
def undo(effect: str) -> str:
    return provider.call("undo", effect)


@send_task(outcome=lambda effect: "Wrong" not in effect, compensate=undo)
def checked(ref: str) -> str:
    return provider.call("send", ref)


@send_task()
def mistyped(ref: str) -> int:
    return provider.call("send", ref)


@task(Task)
def plain(ref):
    provider.call("plain", ref)
    return ref


@task(StepTask, limit=Limit(concurrent=1, per_second=100))
def limited(ref: str) -> str:
    return provider.call("step", ref)


@task(StepTask)
def newly_deployed(ref: str) -> str:
    return provider.call("step", ref)


@task(StepTask, bind=True)
def retrying(self, ref: str, page: int = 1) -> int:
    if page == 1:
        raise self.retry(args=[ref, 2], countdown=1200)
    provider.call("step", ref)
    return page


@task(PaidTask, repeat_unknown=1)
def harmless(ref: str) -> str:
    return provider.call("paid", ref)


class Queued(Case):
    def last(self, old):
        old.start(job(old.ref, send))
        old.start(step.s(f"{old.ref}/2").set(queue="slow", priority=3), "routed")
        old.start(step.s(f"{old.ref}/3").set(time_limit=600), "timed")

    def after(self, new):
        new.completes("send:Queued", "step", "paid", "send", "step/2", "step/3")


class EndNotYetReported(Case):
    def before(self, old):
        old.leave(job(old.ref).on_error(step.si(f"{old.ref}/errback")), "approval")

    def last(self, old):
        durable_agent.cancel(old.run())

    def after(self, new):
        new.has_called("step/errback")
        assert AsyncResult(new.run().result_id).state == "REVOKED"


class DiedInAStep(Case):
    def before(self, old):
        provider.before("step", old.ref, old.death())
        old.leave(paid.s(old.ref) | step.s() | send.s(), "running")

    def after(self, new):
        new.completes(f"send:{new.ref}", "step", "send")


class DiedInASend(Case):
    def before(self, old):
        provider.after("send", old.ref, old.death())
        old.leave(job(old.ref, send), "running")

    def after(self, new):
        new.reaches("unknown_outcome")
        new.resolve(happened="message-1", result="message-1")
        new.completes("message-1")


class DiedUnderAProviderKey(Case):
    def before(self, old):
        provider.after("send", old.ref, old.death())
        old.leave(job(old.ref, keyed), "running")

    def after(self, new):
        """The provider counts a second effect unless the repeat has the first attempt's key."""
        new.completes(f"send:{new.ref}")


class TimedOutUnderAProviderKey(Case):
    def before(self, old):
        provider.after("send", old.ref, TimeoutError())
        old.leave(keyed.s(old.ref), "retry")

    def after(self, new):
        new.completes(f"send:{new.ref}")


class RefusedUnderAProviderKey(Case):
    def before(self, old):
        provider.before("send", old.ref, Refused("The balance is too low."))
        old.leave(job(old.ref, keyed), "failed")

    def after(self, new):
        """Under the first attempt's key, the provider would answer with its stored refusal."""
        first_key = str(new.operation().pk)
        durable_agent.resume(new.run())
        new.completes(f"send:{new.ref}", "send")
        assert first_key not in provider.answers


class RefusedAndThenInDoubt(Case):
    """The release kept the idempotency key after a refusal, so that is the key to go on with."""

    def before(self, old):
        for name, task_ in [("keyed", keyed), ("findable", findable)]:
            ref = f"{old.ref}/{name}"
            provider.before("send", ref, Refused("The balance is too low."))
            provider.after("send", ref, old.death())
            durable_agent.resume(old.leave(task_.s(ref), "failed", name))
            old.reaches("running", name)

    def after(self, new):
        new.completes(f"send:{new.ref}/keyed", name="keyed")
        new.completes(f"send:{new.ref}/findable", name="findable")


class FoundByItsLookup(Case):
    def before(self, old):
        provider.after("send", old.ref, TimeoutError())
        with old.faulty():
            old.leave(findable.s(old.ref), "unknown_outcome")

    def after(self, new):
        new.completes(f"send:{new.ref}")


class AbsentByItsLookup(Case):
    def before(self, old):
        provider.before("send", old.ref, TimeoutError())
        with old.faulty():
            old.leave(findable.s(old.ref), "unknown_outcome")

    def after(self, new):
        new.completes(f"send:{new.ref}", "send")


class Unknown(Case):
    def before(self, old):
        provider.after("send", f"{old.ref}/observed", TimeoutError())
        provider.before("send", f"{old.ref}/resent", TimeoutError())
        provider.before("send", f"{old.ref}/abandoned", old.death())
        old.leave(send.s(f"{old.ref}/observed"), "unknown_outcome", "observed")
        old.leave(send.s(f"{old.ref}/resent"), "unknown_outcome", "resent")
        old.leave(send.s(f"{old.ref}/abandoned"), "running", "abandoned")
        old.take_back("abandoned")

    def after(self, new):
        new.has_called()
        durable_agent.observe(new.operation("observed").pk, Found("message-1", "message-1"))
        new.resolve("resent", resend=True)
        new.resolve("abandoned", abandon=True)
        new.completes("message-1", "send/resent", name="observed")
        new.reaches("failed", "abandoned")


class ResolvedBeforeTheUpgrade(Case):
    def before(self, old):
        provider.after("send", f"{old.ref}/found", TimeoutError())
        old.leave(findable.s(f"{old.ref}/found"), "completed", "found")
        for name in ("happened", "abandoned", "run"):
            provider.before("send", f"{old.ref}/{name}", TimeoutError())
            old.leave(brief.s(f"{old.ref}/{name}"), "unknown_outcome", name)
        old.resolve("happened", happened="message-1", result="message-1")
        old.resolve("abandoned", abandon=True)
        old.reaches("failed", "abandoned")
        time.sleep(0.3)

    def last(self, old):
        old.resolve(resend=True)

    def after(self, new):
        new.completes(f"send:{new.ref}/run", "send/run")


class Outage(Case):
    def before(self, old):
        for name in "12345":
            provider.after("send", f"{old.ref}/{name}", TimeoutError())
            old.leave(send.s(f"{old.ref}/{name}"), "unknown_outcome", name)
        old.leave(send.s(old.ref), "paused")

    def after(self, new):
        new.advance(16)  # The pause that was to last until a person came now lifts by itself.
        new.completes("send:Outage", "send")
        for name in "12345":
            durable_agent.observe(new.operation(name).pk, Found(name, name))


class RepeatOfAPaidCall(Case):
    def before(self, old):
        provider.before("paid", old.ref, old.death())
        old.leave(harmless.s(old.ref), "running")

    def after(self, new):
        new.completes(f"paid:{new.ref}", "paid")


class Restored(Case):
    def before(self, old):
        durable_agent.adopt(old.start(send.s(old.ref)), restored=True)
        old.reaches("unknown_outcome")

    def last(self, old):
        durable_agent.adopt(old.start(send.s(f"{old.ref}/2"), "queued"), restored=True)

    def after(self, new):
        new.reaches("unknown_outcome", "queued")
        new.has_called()
        new.resolve("queued", happened="message-1", result="message-1")
        new.resolve(resend=True)
        new.completes("send:Restored", "send")


class RetriedByCelery(Case):
    def before(self, old):
        old.leave(send.s(old.ref).set(retries=1), "unknown_outcome")

    def after(self, new):
        new.resolve(happened="message-1", result="message-1")
        new.completes("message-1")


class Duplicate(Case):
    def before(self, old):
        provider.after("send", old.ref, TimeoutError())
        old.leave(checked.s(old.ref), "unknown_outcome")
        for effect in ("1", "2"):
            durable_agent.observe(old.operation().pk, Found(f"{old.ref}/{effect}", effect))
        old.reaches("duplicate")
        self.compensate(old)
        old.drain()

    def compensate(self, site):
        effect = f"{site.ref}/2"
        return durable_agent.compensate(site.operation(), effect=effect, user=site.ada, note="Go.")

    def after(self, new):
        assert self.compensate(new).state == "completed"
        new.resolve(happened=f"{new.ref}/1", result="1")
        new.completes("1")


class WrongOutcome(Case):
    def before(self, old):
        old.leave(checked.s(old.ref), "wrong_outcome")

    def after(self, new):
        new.reaches("wrong_outcome")
        new.resolve(happened="send:WrongOutcome")
        new.completes("send:WrongOutcome")


class UnusableResult(Case):
    def before(self, old):
        old.leave(mistyped.s(old.ref), "unusable_result")

    def after(self, new):
        new.resolve(happened=f"send:{new.ref}", result=7)
        new.completes(7)


class ProvidersKeyConflict(Case):
    def before(self, old):
        provider.before("send", old.ref, KeyConflict("That key had other parameters."))
        old.leave(keyed.s(old.ref), "key_conflict")

    def after(self, new):
        new.resolve(happened="message-1", result="message-1")
        new.completes("message-1")


class Retry(Case):
    def before(self, old):
        provider.before("send", old.ref, NotSent("Busy.", retry_after=900))
        old.leave(job(old.ref, send), "retry")
        old.leave(retrying.s(f"{old.ref}/2"), "retry", "with arguments")

    def after(self, new):
        new.completes("send:Retry", "send", "step/2")
        new.completes(2, name="with arguments")


class CrashLoop(Case):
    def before(self, old):
        provider.before("step", old.ref, old.death(), old.death(), old.death())
        old.start(paid.s(old.ref) | step.s())
        for _ in range(3):
            old.reaches("running")
            old.take_back()
        old.reaches("crash_loop")

    def after(self, new):
        new.reaches("crash_loop")
        durable_agent.resume(new.run())
        new.completes(new.ref, "step")


class Interrupted(Case):
    def before(self, old):
        provider.before("plain", old.ref, old.death())
        old.leave(paid.s(old.ref) | plain.s(), "running")
        old.take_back()
        old.reaches("interrupted")

    def after(self, new):
        new.reaches("interrupted")
        durable_agent.resume(new.run())
        new.completes(new.ref, "plain")


class UnknownTask(Case):
    def before(self, old):
        old.start(paid.s(old.ref) | newly_deployed.s())
        del app.tasks[newly_deployed.name]
        old.reaches("unknown_task")
        app.tasks[newly_deployed.name] = newly_deployed

    def after(self, new):
        new.completes(f"step:{new.ref}", "step")


class UnderALimit(Case):
    def before(self, old):
        provider.before("step", f"{old.ref}/holder", old.death())
        old.leave(limited.s(f"{old.ref}/holder"), "running", "holder")
        old.leave(limited.s(old.ref), "limit")

    def after(self, new):
        new.completes(f"step:{new.ref}", "step", "step/holder")


class OverBudget(Case):
    def before(self, old):
        calls = paid.si(f"{old.ref}/1") | paid.si(f"{old.ref}/2") | paid.si(f"{old.ref}/3")
        old.leave(calls, "budget", budget=Budget(usd="0.25"))

    def after(self, new):
        """What was spent before the upgrade still counts."""
        durable_agent.set_budget(new.run(), Budget(usd="0.50"))
        new.reaches("budget")
        new.has_called("paid/2")
        durable_agent.set_budget(new.run(), Budget(usd=1))
        new.completes(f"{new.ref}/3", "paid/3")
