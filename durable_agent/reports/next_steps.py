"""What one viewer can do about a run, and what they are told where they cannot.

Whether an action can work is never decided here. That is asked of the function that the action
itself asks, so a page or a command offers nothing that would be refused.
"""

from collections.abc import Iterator
from uuid import UUID

from django.utils.functional import cached_property

from durable_agent.errors import Conflict
from durable_agent.models import Run
from durable_agent.reports import family, times
from durable_agent.reports.viewers import Viewer
from durable_agent.retention import erasure
from durable_agent.rules import causes
from durable_agent.rules.permissions import (
    ADOPT,
    BUDGET,
    CANCEL,
    ERASE,
    NOTIFY,
    PAUSE,
    RESOLVE,
    RESUME,
    REVISE,
)
from durable_agent.rules.states import Reason, RunState
from durable_agent.runs import refusals
from durable_agent.runs.refusals import Refusal

_DOING = {
    RESUME: "Resuming",
    REVISE: "Revising",
    CANCEL: "Cancelling",
    RESOLVE: "Resolving",
    ADOPT: "Adopting it",
    BUDGET: "Raising it",
    NOTIFY: "Sending it by hand",
    PAUSE: "Lifting the pause",
}
# By cause, or else by reason, or else by state: the actions that would move such a run.
_REMEDIES: dict[str, tuple[str, ...]] = {
    causes.SENT_WITH_OTHER_INPUT.code: (REVISE, RESOLVE),  # Sending again takes both.
    causes.REPEATS_A_KEPT_SEND.code: (REVISE,),
    causes.FORERUNNER_TOOK_EFFECT.code: (REVISE, CANCEL),
    causes.KIND_CHANGED.code: (RESUME, CANCEL),
    causes.KEY_HIDDEN.code: (CANCEL,),
    causes.KEY_TAKEN.code: (CANCEL,),
    causes.KEY_SPENT.code: (CANCEL,),
    causes.NO_STARTER.code: (CANCEL,),
    **{cause.code: () for cause in causes.HELD_IN_AN_OUTAGE.values()},
    Reason.PAUSED: (PAUSE,),
    Reason.UNKNOWN_OUTCOME: (RESOLVE,),
    Reason.UNUSABLE_RESULT: (RESUME, RESOLVE),
    Reason.CRASH_LOOP: (RESUME,),
    Reason.INTERRUPTED: (RESUME,),
    Reason.INPUT_CHANGED: (REVISE, RESUME),
    Reason.OPERATION_SKIPPED: (REVISE, RESUME),
    Reason.UNTRUSTED_KEY: (ADOPT,),
    Reason.BUDGET: (BUDGET,),
    Reason.KEY_CONFLICT: (RESOLVE,),
    Reason.DUPLICATE: (RESOLVE,),
    Reason.WRONG_OUTCOME: (RESOLVE,),
    RunState.FAILED: (RESUME,),
    RunState.REJECTED: (REVISE,),
}


class NextSteps:
    """An action is named by its permission. Each rule is asked once, and only when it matters."""

    def __init__(self, run: Run, viewer: Viewer) -> None:
        self.run, self.viewer = run, viewer
        self._refusals: dict[str, Refusal | None] = {}

    def can(self, action: str) -> bool:
        return self.viewer.may(action) and not self.refusal(action)

    def why_not(self, action: str) -> str | None:
        """What stands in the way of an action that this viewer is permitted."""
        refusal = self.viewer.may(action) and self.refusal(action)
        return refusal.told_of(self.run.pk) if refusal else None

    def refusal(self, action: str) -> Refusal | None:
        if action not in self._refusals:
            self._refusals[action] = self._ask(action)
        return self._refusals[action]

    @cached_property
    def remedies(self) -> list[str]:
        """The actions that would move the run. One that is refused gives way to its advice."""
        found: list[str] = []
        for action in self._usual_remedies:
            if (refusal := self.refusal(action)) is None:
                found.append(action)
            elif refusal.run_id == self.run.pk:
                found += [one for one in refusal.advice_needs if not self.refusal(one)]
        return list(dict.fromkeys(found))

    @cached_property
    def advice(self) -> list[str]:
        """Why the usual remedy would be refused, and which of the rest are for somebody else."""
        said = list(dict.fromkeys(one.told_of(self.run.pk) for one in self._in_the_way))
        if lacking := [one for one in self.remedies if not self.viewer.may(one)]:
            them = "them" if lacking[1:] else "it"
            said += [*map(self._needs, lacking), f"Ask somebody who has {them}."]
        return said

    @property
    def child_in_the_way(self) -> Run | None:
        below = (one.run_id for one in self._in_the_way if one.run_id != self.run.pk)
        return next((Run(pk=pk) for pk in below if self.viewer.sees(pk)), None)

    @cached_property
    def _family(self) -> list[UUID]:
        """A run may have thousands of children. The action itself looks into every one."""
        return family.most_troubled(self.run)

    @property
    def _usual_remedies(self) -> tuple[str, ...]:
        run = self.run
        keys = [run.cause, run.reason] if run.reason else [run.state]
        first = next((_REMEDIES[key] for key in keys if key in _REMEDIES), ())
        return (*first, NOTIFY) if run.waits_for(Reason.EVENT) else first

    @property
    def _in_the_way(self) -> Iterator[Refusal]:
        return filter(None, map(self.refusal, self._usual_remedies))

    def _ask(self, action: str) -> Refusal | None:
        run = self.run
        if action == RESUME:
            now = getattr(run, "now", None) or times.now()
            return refusals.of_resuming_with_children([run], now).get(run.pk)
        if action == REVISE:
            return refusals.of_revising(run, self._family)
        if action == CANCEL:
            return refusals.of_cancelling(run)
        if action == ERASE:
            try:
                erasure.check(run, self._family)
            except Conflict as error:
                return Refusal(self.viewer.without_hidden_ids(str(error)), run.pk)
        return None

    def _needs(self, action: str) -> str:
        doing = "Sending again" if action == RESOLVE and REVISE in self.remedies else _DOING[action]
        needed = f"{doing} needs the permission {action.partition('.')[2]}"
        has_it = self.viewer.user.has_perm(action)  # A pause also takes sight of every run.
        return f"{needed}, and sight of every run." if has_it else f"{needed}."
