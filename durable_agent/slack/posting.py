"""Posting an approval's message, and keeping it in step with the approval.

The message is posted with only a link, and an update then adds the content and the buttons. If
Slack's answer to the post is lost, the retry posts again. The copy that we do not know of then
holds no content that an erasure would miss, and no buttons that would never go.
"""

import logging
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from durable_agent import db
from durable_agent.models import Approval, Notice, SlackMessage
from durable_agent.models.notices import Medium
from durable_agent.rules.policies import is_slack_channel
from durable_agent.runs import deciding
from durable_agent.slack import blocks, client
from durable_agent.steps import option_errors
from durable_agent.store import notices
from durable_agent.sweeper import outbox

log = logging.getLogger(__name__)

MAX_A_MINUTE = 20  # In one channel. Further approvals share a summary.
MAX_LINKS = 40  # In a summary.

_NO_PREVIEWS = {"unfurl_links": False, "unfurl_media": False}
_DOES_NOT_FIT = ("invalid_blocks", "msg_blocks_too_long", "msg_too_long")
_CANNOT_BE_CHANGED = ("cant_update_message", "edit_window_closed", "is_archived")


def post(notice: Notice) -> None:
    outbox.as_tenant_of(notice.run, partial(_post, notice))


def update(notice: Notice) -> None:
    """Update the message, without entering the run's tenant.

    Only the link needs the tenant. After an erasure the message has no link, and the tenant may be
    gone.
    """
    _bring_up_to_date(notice.approval_id)


def summarize(due: list[Notice]) -> outbox.Letter:
    ids = [notice.approval_id for notice in due[:MAX_LINKS] if notice.approval_id]
    first = Approval.objects.filter(pk__in=ids).defer("content_json", "preview_json")
    arguments = blocks.summary(first.order_by("pk"), len(due))
    send = partial(client.call, "chat.postMessage", channel=due[0].target, **_NO_PREVIEWS)
    return outbox.Letter(due, partial(send, **arguments))


def _post(notice: Notice) -> None:
    row = SlackMessage.objects.filter(pk=notice.approval_id)
    message, shown = row.get(), None
    if not message.ts:
        approval = Approval.objects.undecided().unexpired().filter(pk=message.pk).first()
        if approval is None or not (channel := message.channel or _ask_for_channel(approval)):
            return
        if client.is_held_back():
            return
        recent = SlackMessage.objects.filter(channel=channel, posted_at__gt=db.after(-60))
        if recent.count() >= MAX_A_MINUTE:
            about = {"approval_id": approval.pk, "target": channel}
            notices.add(
                [notices.build(Medium.SLACK_SUMMARY, notice.run_id, [approval.pk], **about)]
            )
            return
        shown = blocks.message(approval, with_content=False)
        answer = client.call("chat.postMessage", channel=channel, **_NO_PREVIEWS, **shown)
        row.update(
            channel=channel, channel_id=answer["channel"], ts=answer["ts"], posted_at=db.Now()
        )
    _bring_up_to_date(message.pk, shown)


def _ask_for_channel(approval: Approval) -> str | None:
    choice = deciding.review_of(approval).slack
    if not callable(choice):  # A deploy has removed the function that was to choose.
        return None
    channel = outbox.ask_site("slack= of a review", choice, approval.run)
    if channel is not None and not is_slack_channel(channel):
        raise ImproperlyConfigured(
            f"slack= of the review of {approval} gave {channel!r}. Return a channel's id, or None."
        )
    return channel


def _bring_up_to_date(approval_id: int | None, shown: dict[str, Any] | None = None) -> None:
    """Update until the message shows what is stored.

    Two sweepers may update one message at once, and the older state may reach Slack last. Whoever
    sent that finds the newer state when it looks again.
    """
    row = SlackMessage.objects.filter(pk=approval_id).exclude(ts="")
    while (message := row.select_related("approval").first()) and not client.is_held_back():
        wanted = blocks.message(message.approval, with_content=message.with_content)
        if wanted == shown:
            return
        try:
            client.call("chat.update", channel=message.channel_id, ts=message.ts, **wanted)
        except client.SlackError as error:
            if error.code in _DOES_NOT_FIT and message.with_content:
                log.warning("%s Its message about %s has only a link.", error, message.approval)
                row.update(with_content=False)
                continue
            if error.code in _CANNOT_BE_CHANGED:
                finding = (
                    f"The Slack message about {message.approval} stays as it was: {error.code}"
                )
                option_errors.report_finding(message.approval.run_id, finding)
            elif error.code != "message_not_found":  # Somebody has deleted it.
                raise
            return
        shown = wanted
