"""The review queue: its filter, who may read and decide what, and who is handed what."""

from collections.abc import Iterator, Sequence
from typing import Any

from django.contrib import admin
from django.contrib.admin.views.main import SEARCH_VAR
from django.http import HttpRequest

from durable_agent.admin.base import Rows
from durable_agent.models import Approval, visibility
from durable_agent.reports import approval_outcomes, review_queue
from durable_agent.reports.joins import by_run
from durable_agent.rules.permissions import DECIDE, VIEW_PAYLOAD
from durable_agent.rules.policies import STARTER
from durable_agent.rules.states import ApprovalState
from durable_agent.runs import deciding

# Asking who may decide can run the project's own code, so the search for the next one is bounded.
_BATCHES, _BATCH = 5, 50
_UNSENT, _EVERY_STATE = "unsent", "all"


class StateFilter(admin.SimpleListFilter):
    """Shows the state that `state_asked` gives."""

    title = "state"
    parameter_name = "state"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        states = [(str(state), str(state)) for state in ApprovalState]
        return [*states, (_UNSENT, "approved, not sent"), (_EVERY_STATE, "All")]

    def value(self) -> str:
        return state_asked(self.request)

    def queryset(self, request: HttpRequest, queryset: Rows) -> Rows:
        if self.value() == _UNSENT:
            return approval_outcomes.approved_but_not_sent(queryset)
        if self.value() == ApprovalState.PENDING:
            queryset = by_run(queryset, review_queue.span_of_queue(request.user))
        return queryset if self.value() == _EVERY_STATE else queryset.filter(state=self.value())

    def choices(self, changelist: Any) -> Iterator[Any]:
        _, *choices = super().choices(changelist)  # Django's first choice means "no filter".
        yield from choices


def state_asked(request: HttpRequest) -> str:
    """What is pending, unless another state is asked for. A search looks in every state."""
    is_search = request.GET.get(SEARCH_VAR, "").strip()
    return request.GET.get("state") or (_EVERY_STATE if is_search else ApprovalState.PENDING)


def may_read(approval: Approval, user: Any) -> bool:
    """Whoever may decide an approval sees its content. Anyone else needs the permission for it."""
    return bool(user.has_perm(VIEW_PAYLOAD)) or deciding.is_reviewer(approval, user)


def may_skim(approval: Any, user: Any) -> bool:
    """As `may_read`, for a row of the list. It runs no query and none of the project's code."""
    is_excluded = approval.exclude_starter and approval.starter == user.pk
    decides = approval.permission and not is_excluded and user.has_perm(approval.permission)
    return bool(decides or user.has_perm(VIEW_PAYLOAD))


def holder_of(approval: Any) -> str | None:
    """The id of the reviewer to whom this open approval is handed at the moment, if any."""
    is_held = approval.claimed_until and approval.claimed_until > approval.now
    is_open = review_queue.state_of(approval) == ApprovalState.PENDING
    return approval.claimed_by if is_held and is_open else None


def hand_out(user: Any, skipped: Sequence[int]) -> Approval | None:
    """Claim the first in the queue that this user may decide, in place of any that they had."""
    review_queue.release(user)
    free = review_queue.free_for(user).exclude(pk__in=skipped)
    return next((one for one in _theirs(free, user) if review_queue.take(one, user)), None)


def may_review(request: HttpRequest) -> bool:
    """Whether to offer this user the queue: a review may name them without any permission."""
    user = request.user
    if "durable_may_review" not in vars(request):
        rows = visibility.limit(review_queue.waiting(), user).defer("content_json", "preview_json")
        vars(request)["durable_may_review"] = user.has_perm(DECIDE) or any(_theirs(rows, user))
    return bool(vars(request)["durable_may_review"])


def _theirs(rows: Rows, user: Any) -> Iterator[Approval]:
    """Those near the head of `rows` that this user may decide."""
    for _ in range(_BATCHES):
        batch = list(rows[:_BATCH])
        needed = {one.permission for one in batch if one.permission not in ("", STARTER)}
        lacking = {permission for permission in needed if not user.has_perm(permission)}
        for one in batch:
            if one.permission not in lacking and not deciding.why_not_decider(one, user):
                yield one
        if len(batch) < _BATCH:
            break
        tried = [one.pk for one in batch if one.permission not in lacking]
        rows = rows.exclude(permission__in=lacking).exclude(pk__in=tried)
