"""The machine for a run that is revised while a letter awaits approval, in it or in a run below it.

What the draft says decides the run's course, so a redo may lead to the same letter, to another, to
a wait, to a failure or to no letter at all.
"""

import sys
from contextlib import suppress

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import durable_agent
from durable_agent import Conflict, PaidTask, Refused, Review, SendTask, WorkflowTask, current
from durable_agent.models import Approval, Run
from durable_agent.reports import verification
from tests.machine.chance import either
from tests.machine.world import empty_the_tables
from tests.support.world import advance, drain

PAUSE, EXPIRY = 100, 10_000
SAME, OTHER, WAITS, FAILS, NO_LETTER = "Hello.", "Good day.", "waits", "fails", "no letter"

drafts = st.sampled_from([FAILS, NO_LETTER, SAME, WAITS, OTHER])
# Otherwise the workers are busy elsewhere, and the next event comes before they look.
are_free = st.sampled_from([True, True, False])


class Revisions(RuleBasedStateMachine):
    """The contract says which run holds the letter: "own", "child", "grandchild" or "started"."""

    def __init__(self, site, contract, opening, tally):
        super().__init__()
        self.site, self.contract, self.opening, self.tally = site, contract, opening, tally
        self.says, self.top, self.reached = SAME, None, set()
        self.approved, self.objections, self.held = set(), [], set()

    @initialize()
    def start(self):
        empty_the_tables()
        self.site.configure(SEND_ENABLED=True)
        self.top = durable_agent.start(self._define_workflow().s())
        self.go_on(works=True)
        self.opening(self)

    @rule(which=either, says=drafts, keeps=st.booleans(), works=are_free)
    def revise(self, which, says, keeps, works):
        """Redo the run's first paid call. If that has failed, perhaps keep its earlier result."""
        run, self.says = self.runs[which], says
        first = run.steps.current().filter(kind="paid").values_list("name", flat=True)[:1]
        how = "keep" if keeps and run.state == "failed" else "redo"
        with suppress(Conflict):
            durable_agent.revise(run, **{how: list(first)})
        self.go_on(works)

    @rule(works=are_free)
    def approve(self, works):
        for approval in Approval.objects.undecided():
            with suppress(Conflict):
                durable_agent.approve(approval, user=self.site.users[0], digest=approval.digest)
                self.approved.add((approval.run_id, approval.content["text"]))
        self.go_on(works)

    @rule(action=st.sampled_from(["resume", "cancel", "erase"]), which=either, works=are_free)
    def act(self, action, which, works):
        self.says = SAME
        with suppress(Conflict):
            getattr(durable_agent, action)(self.runs[which])
        self.go_on(works)

    @rule(seconds=st.sampled_from([PAUSE + 1, EXPIRY + 1]))
    def time_passes(self, seconds):
        advance(seconds)
        self.go_on(works=True)

    @invariant()
    def the_promises_hold(self):
        assert not self.objections, f"A forbidden call: {self.objections}"
        runs = {run.pk: run for run in self.runs}
        for approval in Approval.objects.held():
            line = _with_those_above(runs[approval.run_id], runs)
            assert any(map(_may_yet_release, line)), "Nothing will release a held approval"
        for run in runs.values():
            assert run.reason != "approval" or run.approvals.undecided(), "A wait for no approval"

    def teardown(self):
        if self.top and sys.exception() is None:
            self.finish()
            self.tally.update([*self.reached, "examples"])

    def finish(self):
        """With people doing what is asked of them, every run ends and no approval stays held."""
        self.says = SAME
        for _ in range(6):
            for run in Run.objects.filter(state="failed"):
                with suppress(Conflict):
                    durable_agent.resume(run)
            for run in Run.objects.filter(state="blocked"):  # It has sent another letter.
                with suppress(Conflict):
                    durable_agent.cancel(run)
            self.approve(works=True)
            if not (left := [*Run.objects.unfinished(), *Approval.objects.held()]):
                break
            self.time_passes(PAUSE + 1)
        assert not left, f"These never end: {left}"
        self.the_promises_hold()
        assert [problem for run in self.runs for problem in verification.problems(run)] == []

    def go_on(self, works):
        self._note_what_became_of_holds()
        if works:
            drain()
            self._note_what_became_of_holds()

    @property
    def runs(self):
        """The top run comes first, and the one that holds the latest letter last."""
        return list(Run.objects.order_by("created_at"))

    def _note_what_became_of_holds(self):
        states = dict(Approval.objects.values_list("pk", "state"))
        self.reached |= {f"held, then {states[pk]}" for pk in self.held}
        self.held = {pk for pk, state in states.items() if state == "held"}

    def _define_workflow(self):
        def draft() -> str:
            if self.says == FAILS:
                raise Refused("No credit.")
            return self.says

        def proofread(text: str) -> str:
            if self.says == FAILS:
                raise Refused("No credit.")
            return text

        def post(text: str) -> None:
            latest = self.top.steps.current().filter(task=draft.name, state="completed").first()
            if (current().run_id, text) not in self.approved:
                self.objections.append("unapproved")
            if not (latest and _letter_of(latest.result) == text):
                self.objections.append("not the latest draft")

        def beside_a_letter(signature, text):
            """The other letter keeps the parent waiting, even when `signature` has failed."""
            return durable_agent.parallel([post.s(text), signature])

        def answer():
            if (text := draft()) == WAITS:
                durable_agent.sleep(PAUSE)
            if (text := _letter_of(text)) == NO_LETTER:
                return
            if self.contract == "own":
                post(text)
            elif self.contract == "child":
                beside_a_letter(proofread.s(text) | post.s(), text)
            elif self.contract == "grandchild":
                beside_a_letter(middle.s(text), text)
            else:
                durable_agent.start(proofread.s(text) | post.s())

        def below(text: str):
            return durable_agent.parallel([post.s(proofread(text))])

        task = self.site.task
        draft, proofread = task(PaidTask, draft), task(PaidTask, proofread)
        post, middle = (
            task(SendTask, post, review=Review(expires=EXPIRY)),
            task(WorkflowTask, below),
        )
        return task(WorkflowTask, answer, ignore_result=True)


def _letter_of(draft):
    return SAME if draft == WAITS else draft


def _with_those_above(run, runs):
    while run:
        yield run
        run = runs.get(run.parent_id or run.origin_id)


def _may_yet_release(run):
    can_go_on = not run.has_ended or (run.state == "failed" and not run.erased_at)
    return run.revision and can_go_on
