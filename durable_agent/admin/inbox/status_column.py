"""The column of the list that says where each approval stands, and what became of it."""

from collections.abc import Callable
from typing import Any

from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.text import Truncator

from durable_agent.admin.inbox import queue
from durable_agent.reports import review_queue
from durable_agent.reports.approval_outcomes import ApprovalOutcome
from durable_agent.rules.states import ApprovalState
from durable_agent.templatetags.durable_labels import badge, tone
from durable_agent.templatetags.durable_values import visible

_LENGTH = 160


def of(approval: Any, url_of: Callable[[int], str]) -> SafeString:
    """The row needs `is_own`, `votes` and `outcome`, which the list gives it."""
    state = review_queue.state_of(approval)
    held = queue.holder_of(approval) and ("yours" if approval.is_own else "taken")
    badges = [held or state, *(["careful"] if approval.careful else [])]
    lines = _lines(approval.outcome, url_of) if approval.outcome else []
    if state == ApprovalState.PENDING and approval.quorum > 1:
        lines.append(format_html("{} of {} approvals", approval.votes, approval.quorum))
    return format_html(
        "{} {}",
        format_html_join(" ", "{}", ([badge(one)] for one in badges)),
        format_html_join("", '<div class="da-outcome">{}</div>', ([one] for one in lines)),
    )


def _lines(outcome: ApprovalOutcome, url_of: Callable[[int], str]) -> list[SafeString]:
    lines = []
    if send := outcome.send:
        html = '<strong class="da-{}">{}</strong> {}'
        lines.append(format_html(html, tone(send.state), visible(send.headline), _cut(send.detail)))
    if outcome.next_id:
        link = '<a href="{}">Open the next {}</a>'
        lines.append(format_html(link, url_of(outcome.next_id), outcome.next_is))
    elif outcome.result:
        lines.append(format_html("The run's result: {}", _cut(outcome.result)))
    return lines


def _cut(text: str) -> SafeString:
    return visible(Truncator(text).chars(_LENGTH))
