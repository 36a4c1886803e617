"""Reviewers and operators. They tell the truth, and remember what they have allowed."""

from collections import defaultdict
from contextlib import suppress

import durable_agent
from durable_agent import Budget, Conflict

AMOUNTS = [10, 50, 60]


def quorum(amount):
    return 2 if amount >= 50 else 1


class People:
    """Any of their requests may be turned down as a `Conflict`, and then counts for nothing."""

    def __init__(self, users, bank, reached, *, must_review):
        self.users, self.bank, self.reached = users, bank, reached
        self.votes = defaultdict(lambda: defaultdict(set))  # By run, and by the amount they saw.
        self.must_review = must_review
        self.paid_calls = defaultdict(lambda: 1)  # By run: its budget.
        self.stopped = {}
        self.has_paused, self.flag_is_open = False, True

    def objections(self, run_id, amount):
        """Why this call must not begin now, going by what people did and not by our tables."""
        return self._objections(
            run_id,
            {
                "unapproved": self.must_review and len(self.votes[run_id][amount]) < quorum(amount),
                "flag closed": not self.flag_is_open,
            },
        )

    def objections_to_paying(self, run_id, *, bought):
        return self._objections(run_id, {"over budget": bought >= self.paid_calls[run_id]})

    def _objections(self, run_id, findings):
        findings |= {
            "paused": self.has_paused,
            self.stopped.get(run_id): run_id in self.stopped,
        }
        return tuple(finding for finding, holds in findings.items() if holds)

    def approve(self, approval, *, having_seen=None):
        """Everyone approves what they saw, which may be the page of an earlier approval."""
        seen = having_seen or approval
        for user in self.users:
            with suppress(Conflict):
                durable_agent.approve(approval, user=user, digest=seen.digest)
                self.votes[seen.run_id][seen.content["amount"]].add(user)

    def edit(self, approval, amount):
        editor, edits = self.users[0], {"amount": amount}
        with suppress(Conflict):
            durable_agent.approve(approval, user=editor, digest=approval.digest, edits=edits)
            if amount != approval.content["amount"]:
                self.votes[approval.run_id].clear()
            self.votes[approval.run_id][amount].add(editor)

    def reject(self, approval):
        with suppress(Conflict):
            durable_agent.reject(approval, user=self.users[0], note="No.")
            self.stopped[approval.run_id] = "rejected"

    def cancel(self, run):
        with suppress(Conflict):
            durable_agent.cancel(run)
            self.stopped[run.pk] = "cancelled"

    def resume(self, run):
        with suppress(Conflict):
            durable_agent.resume(run)
            self.reached.add(f"a {run.state} run was resumed")

    def allow_another_paid_call(self, run):
        with suppress(Conflict):
            durable_agent.set_budget(run, Budget(calls=self.paid_calls[run.pk] + 1))
            self.paid_calls[run.pk] += 1
            self.reached.add("a budget was raised")

    def set_paused(self, paused):
        (durable_agent.pause if paused else durable_agent.unpause)()
        self.has_paused = paused

    def resolve(self, operation, *, give_up=False):
        """By what the provider shows right now, though a call may still be on its way there."""
        if give_up:
            action, how = "abandon", {"abandon": True}
        elif refunds := self.bank.refunds_of(operation):
            action, how = "happened", {"happened": refunds[0].id, "result": refunds[0].id}
        else:
            action, how = "resend", {"resend": True}
        quoted = {"attempt": operation.attempt_count, "user": self.users[0], "note": "Checked."}
        try:
            durable_agent.resolve(operation, **quoted, **how)
        except Conflict:
            self.reached.add(f"{action} was refused")
        else:
            self.reached.add(f"resolved: {action}")
