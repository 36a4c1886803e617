"""Sends that wait for a person or at the gate, and runs that have ended."""

import time

import pytest
from django.test import override_settings

import durable_agent
from durable_agent import Conflict, Refused, Review, WorkflowTask, approval
from tests.upgrade.outside import provider
from tests.upgrade.site import Case
from tests.upgrade.v0_1_0.tasks import FAULTY, job, paid, reviewed, send, send_task, task


@send_task(review=Review(quorum=2, editable=["text"], expires=30 * 86400))
def by_two(ref: str, text: str = "Hello.") -> str:
    return provider.call("send", ref, text)


@send_task(review=Review(expires=0.05))
def hurried(ref: str) -> str:
    return provider.call("send", ref)


@send_task(review=Review(), verify=lambda ref: ref not in FAULTY)
def verified(ref: str) -> str:
    return provider.call("send", ref)


@task(WorkflowTask)
def asking(ref: str) -> str:
    plan = approval({"text": paid(ref)}, title="The plan", review=Review(editable=["text"]))
    return send(ref, plan["text"])


class Pending(Case):
    def before(self, old):
        old.leave(job(old.ref), "approval", by=old.bob, deadline=30 * 86400)

    def after(self, new):
        new.approve()
        new.completes("send:Pending", "send")


class EditedAfterTheUpgrade(Case):
    def before(self, old):
        old.leave(reviewed.s(old.ref, "Is this right?"), "approval")

    def after(self, new):
        new.approve(edits={"text": "It is."}, note="Mended.")
        new.completes(f"send:{new.ref}", "send")
        assert new.received("send") == "It is."


class RejectedAfterTheUpgrade(Case):
    def before(self, old):
        old.leave(job(old.ref), "approval")

    def after(self, new):
        durable_agent.reject(new.run().approvals.get(), user=new.ada, note="No.")
        new.reaches("rejected")


class HalfAQuorum(Case):
    def before(self, old):
        old.leave(job(old.ref, by_two), "approval")
        old.approve()
        old.reaches("approval")

    def after(self, new):
        new.approve(user=new.ada)
        new.reaches("approval")
        new.has_called()
        new.approve(user=new.bob)
        new.completes(f"send:{new.ref}", "send")


class EditedWithHalfAQuorum(Case):
    def before(self, old):
        old.leave(job(old.ref, by_two), "approval")
        old.approve(edits={"text": "Dear Zoë,\n\N{PARTY POPPER}"}, note="Warmer.")
        old.reaches("approval")

    def after(self, new):
        new.approve(user=new.bob)
        new.completes(f"send:{new.ref}", "send")
        assert new.received("send") == "Dear Zoë,\n\N{PARTY POPPER}"


class WorkflowApproval(Case):
    def before(self, old):
        old.leave(asking.s(old.ref), "approval")

    def after(self, new):
        new.approve(edits={"text": "Another plan."})
        new.completes(f"send:{new.ref}", "send")
        assert new.received("send") == "Another plan."


class ApprovedAndQueued(Case):
    def before(self, old):
        old.leave(job(old.ref), "approval")

    def last(self, old):
        old.approve(edits={"text": "Edited."})

    def after(self, new):
        new.completes(f"send:{new.ref}", "send")
        assert new.received("send") == "Edited."


class SendingClosed(Case):
    def before(self, old):
        with old.configured(SEND_ENABLED=False):
            old.leave(job(old.ref), "approval")
            old.approve()
            old.reaches("sending_closed")

    def after(self, new):
        new.completes(f"send:{new.ref}", "send")


class Paused(Case):
    def before(self, old):
        old.leave(job(old.ref), "approval")
        durable_agent.pause(old.ref, user=old.ada)
        old.approve()
        old.reaches("paused")

    def after(self, new):
        new.leave(send.s(f"{new.ref}/2"), "paused", "second")
        new.has_called()
        durable_agent.unpause(new.ref)
        new.completes("send:Paused", "send", "send/2")


class Held(Case):
    def before(self, old):
        with old.faulty():
            old.leave(job(old.ref, verified), "approval")
            old.approve()
            old.reaches("held")

    def after(self, new):
        new.completes("send:Held", "send")


class UntrustedKey(Case):
    def before(self, old):
        with override_settings(SECRET_KEY="the secret of another site"):
            old.start(job(old.ref, send))
        old.reaches("untrusted_key")

    def after(self, new):
        new.reaches("untrusted_key")
        durable_agent.adopt(new.run())
        new.completes(f"send:{new.ref}", "paid", "send")


class Completed(Case):
    def before(self, old):
        old.leave(job(old.ref), "approval")
        old.approve(edits={"text": "Edited."}, note="Better.")
        old.reaches("completed")
        old.disclose()

    def after(self, new):
        """A revision with the same input reuses every step."""
        durable_agent.revise(new.run(), input=new.ref)
        new.completes("send:Completed")


class Failed(Case):
    def before(self, old):
        provider.before("send", old.ref, Refused("The address is wrong."))
        old.leave(job(old.ref), "approval")
        old.approve()
        old.reaches("failed")

    def after(self, new):
        durable_agent.resume(new.run())
        new.completes("send:Failed", "send")


class Rejected(Case):
    def before(self, old):
        run = old.leave(job(old.ref), "approval")
        durable_agent.reject(run.approvals.get(), user=old.ada, note="Too curt.")
        old.reaches("rejected")

    def after(self, new):
        durable_agent.revise(new.run())
        new.approve_new()
        new.completes("send:Rejected", "send")


class Expired(Case):
    def before(self, old):
        old.leave(hurried.s(old.ref), "approval")
        time.sleep(0.1)
        old.wake()
        old.reaches("rejected")

    def after(self, new):
        new.reaches("rejected")


class Cancelled(Case):
    def before(self, old):
        durable_agent.cancel(old.leave(job(old.ref), "approval"), user=old.ada)
        old.leave(job(f"{old.ref}/stale"), "approval", "stale")
        FAULTY.add(f"{old.ref}/stale")
        old.approve("stale")
        old.reaches("cancelled", "stale")
        FAULTY.clear()

    def after(self, new):
        with pytest.raises(Conflict):
            durable_agent.resume(new.run())
        new.reaches("cancelled", "stale")


class Revised(Case):
    def before(self, old):
        old.leave(job(old.ref), "approval")
        durable_agent.revise(old.run(), input=f"{old.ref}/2", user=old.ada)
        old.reaches("approval")

    def after(self, new):
        new.approve()
        new.completes("send:Revised/2", "send/2")
