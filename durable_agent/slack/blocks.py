"""An approval as a Slack message: with its whole content and two buttons, or with only a link.

Whatever a user or a model wrote goes into `plain_text`, which formats nothing and mentions nobody.
Each value has a block of its own, so that it cannot pass itself off as further fields.
"""

import json
from collections.abc import Iterable, Iterator
from html import escape
from typing import Any, TypeAlias

from durable_agent.codec import storage
from durable_agent.content import layout
from durable_agent.errors import Unreadable
from durable_agent.models import Approval
from durable_agent.reports import review_queue
from durable_agent.rules import withdrawals
from durable_agent.rules.states import Action, ApprovalState
from durable_agent.sweeper import links
from durable_agent.templatetags.durable_values import has_marks, visible
from durable_agent.text import short_name, storable

Block: TypeAlias = dict[str, Any]
Field: TypeAlias = tuple[str, str]  # A label and a text.

NOTE = "note"  # The id of the input, and of its block.

# Slack takes 50 blocks, and has refused about 13,000 characters in all. These limits leave room for
# the blocks around the content. Lengths are in bytes, which are never fewer than Slack counts.
MAX_BLOCKS, MAX_BYTES = 44, 10_000
_MAX_TEXT, _MAX_HEADER, _MAX_NAMES = 3_000, 150, 300


class NeedsThePage(Exception):
    """The content cannot be shown whole in Slack. The argument completes "It ..."."""


def message(approval: Approval, *, with_content: bool) -> dict[str, Any]:
    """The arguments of chat.postMessage or chat.update. `text` is for push notifications."""
    is_erased, is_open = approval.run.erased_at, is_decidable(approval)
    with_content = with_content and not is_erased
    name = approval.title if with_content else short_name(approval.operation.step_name)
    blocks = [
        {"type": "header", "text": _plain(next(_pieces(storable(name, 140), _MAX_HEADER)))},
        _section(status(approval, with_names=with_content)),
    ]
    try:
        if with_content:
            blocks += _content(approval) + (_controls(approval) if is_open else [])
    except NeedsThePage as why:
        if is_open:
            blocks.append(_caption(f"It {why}, so decide it on its page."))
    blocks.append(_caption("Its content has been erased.") if is_erased else _link(approval))
    text = f"Approval {approval.pk}: {status(approval, with_names=False)}"
    return {"text": text, "blocks": blocks, "parse": "none"}


def summary(approvals: Iterable[Approval], count: int) -> dict[str, Any]:
    """One message in place of `count`, with a link to each of `approvals`."""
    text = f"Too many approvals came at once to post each. {count:,} more wait for a decision."
    blocks = [_section(text), *map(_link, approvals)]
    return {"text": text, "blocks": blocks, "parse": "none"}


def private(text: str) -> dict[str, Any]:
    """The arguments of chat.postEphemeral."""
    shown = next(_pieces(text, _MAX_TEXT))
    return {"text": "Your click decided nothing.", "blocks": [_section(shown)], "parse": "none"}


def is_decidable(approval: Approval) -> bool:
    """Whether it is pending and has not expired, by the database's row and clock."""
    return Approval.objects.decidable().filter(pk=approval.pk).exists()


def status(approval: Approval, *, with_names: bool) -> str:
    """Say what has become of the approval. It never says "sent", which only the run knows."""
    decisions = list(approval.decisions.values_list("action", "username"))

    def by(action: Action) -> str:
        names = ", ".join(name for done, name in decisions if done == action)
        return f" by {storable(names, _MAX_NAMES)}" if names and with_names else ""

    actions = [action for action, _ in decisions]
    if approval.state == ApprovalState.APPROVED:
        return f"Approved{by(Action.APPROVE)}."
    if approval.state == ApprovalState.REJECTED:
        return f"Rejected{by(Action.REJECT)}."
    if Action.EDIT in actions:
        return f"Edited{by(Action.EDIT)}. A new version has replaced this one."
    if approval.state == ApprovalState.VOID:
        why = review_queue.reason_of_precondition(approval) if with_names else ""
        return f"Withdrawn. {storable(why, _MAX_NAMES) or 'This version no longer counts.'}"
    if Approval.objects.held().unexpired().filter(pk=approval.pk).exists():
        return f"On hold. {withdrawals.HELD}"
    if not is_decidable(approval):
        return "Expired. Nobody decided in time."
    if approval.quorum == 1:
        return "Waits for a decision."
    votes = f"{actions.count(Action.APPROVE)} of {approval.quorum} approvals"
    return f"Waits for a decision, with {votes}{by(Action.APPROVE)}."


def _content(approval: Approval) -> list[Block]:
    blocks: list[Block] = []
    size = 0
    for label, text in _fields(approval):
        if size + len(text) > MAX_BYTES or len(label) > _MAX_TEXT // 5:
            raise NeedsThePage("is too long for Slack")
        if has_marks(visible(label + text)):
            raise NeedsThePage("has characters that cannot be seen")
        added = [_caption(label or "Content"), *map(_section, _pieces(text, _MAX_TEXT))]
        blocks, size = blocks + added, size + len(json.dumps(added, ensure_ascii=False).encode())
        if size > MAX_BYTES or len(blocks) > MAX_BLOCKS:
            raise NeedsThePage("is too long for Slack")
    return blocks


def _fields(approval: Approval) -> Iterator[Field]:
    """Everything that the digest covers, in the order in which its page shows it."""
    if approval.careful:
        raise NeedsThePage("is in careful review")
    if any(
        one.startswith(storage.PREFIX) for one in (approval.content_json, approval.preview_json)
    ):
        raise NeedsThePage("is too long for Slack")
    try:
        content, preview = layout.laid_out(approval)
    except Unreadable:
        raise NeedsThePage("could not be read just now") from None
    if layout.numbered_files(content + preview):
        raise NeedsThePage("has a file")
    for prefix, parts in [("", content), ("Preview", preview)]:
        for part in parts:
            yield from _fields_of_part(_below(prefix, part.name), part)


def _fields_of_part(label: str, part: layout.Part) -> Iterator[Field]:
    if part.html:
        raise NeedsThePage("has HTML")
    if part.headline and part.shape == "email":
        yield _below(label, "Subject"), part.headline
    elif part.headline:
        yield _below(label, "Request"), " ".join(filter(None, [part.method, part.headline]))
    for name, values in part.headers:
        yield from _leaves(_below(label, name), "\n".join(values))
    if part.body:
        yield _below(label, part.body_name or "Body"), part.body
    if part.shape == "fields" or part.rest:
        yield from _leaves(label, part.rest)
    if part.unset:
        yield _below(label, "Empty"), ", ".join(map(str, part.unset))


def _leaves(label: str, value: Any) -> Iterator[Field]:
    if isinstance(value, str | dict | list | tuple | set | frozenset) and not value:
        yield label, f"(empty {'text' if isinstance(value, str) else type(value).__name__})"
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(_below(label, str(name)), item)
    elif isinstance(value, list | tuple | set | frozenset):
        items = value if isinstance(value, list | tuple) else sorted(value, key=repr)
        for number, item in enumerate(items, 1):
            yield from _leaves(_below(label, str(number)), item)
    else:
        yield label, str(value)


def _below(label: str, name: str) -> str:
    return " / ".join(filter(None, [label, name]))


def _controls(approval: Approval) -> list[Block]:
    """Each button carries the digest of the content above it."""
    note = {"type": "plain_text_input", "action_id": NOTE, "max_length": _MAX_TEXT}
    label = _plain("Note, which rejecting needs")
    buttons = [
        {
            "type": "button",
            "action_id": action,
            "text": _plain(action.capitalize()),
            "style": style,
            "value": f"{approval.pk}:{approval.digest}",
        }
        for action, style in [(Action.APPROVE, "primary"), (Action.REJECT, "danger")]
    ]
    return [
        {"type": "input", "block_id": NOTE, "optional": True, "label": label, "element": note},
        {"type": "actions", "elements": buttons},
    ]


def _pieces(text: str, limit: int) -> Iterator[str]:
    """The text, cut so that each piece is within `limit` once it is escaped."""
    start = size = 0
    for place, character in enumerate(text):
        length = len(escape(character, quote=False).encode(errors="replace"))
        if size + length > limit:
            yield text[start:place]
            start, size = place, 0
        size += length
    yield text[start:]


def _plain(text: str) -> Block:
    return {"type": "plain_text", "text": escape(text, quote=False), "emoji": False}


def _section(text: str) -> Block:
    """Return a text block. Without `expand`, Slack may hide the end of what is being approved."""
    return {"type": "section", "text": _plain(text), "expand": True}


def _caption(text: str) -> Block:
    return {"type": "context", "elements": [_plain(text)]}


def _link(approval: Approval) -> Block:
    text = f"<{escape(links.to_approval(approval), quote=False)}|Open approval {approval.pk}>"
    return {"type": "context", "elements": [{"type": "mrkdwn", "text": text, "verbatim": True}]}
