"""A press of Approve or Reject: storing it, and then deciding in the name of whoever pressed.

Slack wants its answer within three seconds, and never sends a click again. So the view only stores
it as a notice, and a sweeper does the slow part.
"""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

from celery import current_app
from django.contrib.auth import get_user_model
from django.core.exceptions import PermissionDenied
from pydantic import AliasPath, BaseModel, Field

from durable_agent import conf, db
from durable_agent.errors import Conflict, InvalidValue
from durable_agent.models import Approval, Notice, SlackMessage
from durable_agent.models.notices import Medium
from durable_agent.rules.states import Action, ApprovalState
from durable_agent.runs import deciding
from durable_agent.slack import blocks, client
from durable_agent.store import notices
from durable_agent.sweeper import outbox
from durable_agent.sweeper.notices import tell

log = logging.getLogger(__name__)

MAX_TRIES = 4  # They take under half a minute. After that, the person is asked to press again.

_ID = r"^[\w.]{1,32}$"


def _at(*path: str | int, **options: Any) -> Any:
    return Field(validation_alias=AliasPath(path[0], *path[1:]), **options)  # type: ignore[arg-type]


class Click(BaseModel, populate_by_name=True):
    """What we use of a `block_actions` payload."""

    workspace: str = _at("team", "id", pattern=_ID)
    user_id: str = _at("user", "id", pattern=_ID)
    channel_id: str = _at("container", "channel_id", pattern=_ID)
    ts: str = _at("container", "message_ts", pattern=_ID)
    pressed_at: str = _at("actions", 0, "action_ts", pattern=_ID)
    action: str = _at("actions", 0, "action_id", pattern=f"^({Action.APPROVE}|{Action.REJECT})$")
    value: str = _at("actions", 0, "value", pattern="^[0-9]{1,18}:[0-9a-f]{64}$")
    note: str | None = _at("state", "values", blocks.NOTE, blocks.NOTE, "value", default=None)

    @property
    def approval_id(self) -> int:
        return int(self.value.partition(":")[0])

    @property
    def digest(self) -> str:
        return self.value.partition(":")[2]


def accept(click: Click) -> None:
    """Store it, if it is on the message that we posted with that approval's content."""
    ours = SlackMessage.objects.filter(channel_id=click.channel_id, ts=click.ts, with_content=True)
    message = ours.filter(pk=click.approval_id).select_related("approval__run").first()
    if message is None:
        log.warning("Ignored a click on a Slack message that this site does not know.")
        return
    run, news = message.approval.run, [message.pk, click.user_id, click.pressed_at]
    if run.erased_at:
        click.note = None
    stored = {"approval_id": message.pk, "click": click.model_dump_json()}
    notices.add([notices.build(Medium.SLACK_CLICK, run.id, news, **stored)])
    if current_app.conf.task_always_eager:  # There is no sweeper.
        db.on_commit(tell)


def apply(notice: Notice) -> None:
    click = Click.model_validate_json(notice.click or "")
    try:
        refusal = outbox.as_tenant_of(notice.run, partial(_decide, click))
    except Exception:
        if notice.tries + 1 < MAX_TRIES:
            raise
        log.exception("Gave up on a click in Slack on approval %s.", click.approval_id)
        refusal = "It could not be checked. Press again, or open the approval's page."
    if refusal:
        _tell_privately(click, refusal)


def _decide(click: Click) -> str | None:
    """Apply the click. Returns why nothing was decided, or None if there is nothing to tell."""
    approval = Approval.objects.get(pk=click.approval_id)
    try:
        user = _user_of(click)
        if approval.decisions_by(user).filter(action=click.action).exists():
            return None
        # Check this before the user: once it is closed, a workflow's review cannot say who may
        # decide.
        if not blocks.is_decidable(approval):
            status = blocks.status(approval, with_names=False)
            return status if approval.state == ApprovalState.HELD else f"It is too late. {status}"
        if not deciding.is_decider(approval, user):
            return f"Your account on the site, {user.get_username()}, may not decide {approval}."
        note = click.note or ""
        via = {"service": "slack", "workspace": click.workspace, "user": click.user_id}
        if click.action == Action.APPROVE:
            deciding.approve(approval, user, click.digest, None, note, via=via)
        elif note.strip() or not approval.rejection_needs_a_note:
            deciding.reject(approval, user, note, via=via)
        else:
            return "Rejecting needs a note. Write why in the field above the buttons."
    except PermissionDenied as refusal:
        return str(refusal)
    except (Conflict, InvalidValue) as refusal:
        # These messages are only logged. They may quote what this user may not read, or the site's
        # code.
        log.info("A click in Slack on %s was refused. %s", approval, refusal)
        return f"This version of {approval} cannot be decided here now. Open its page."
    return None


def _user_of(click: Click) -> Any:
    """Return the site's user who clicked. It refuses outsiders, whom a shared channel may have."""
    ours = conf.SLACK_WORKSPACE()
    outsider = PermissionDenied("Only members of the site's own Slack workspace can decide here.")
    if click.workspace != ours:
        raise outsider
    member = client.call("users.info", user=click.user_id)["user"]
    if member.get("team_id") != ours or any(map(member.get, ["is_stranger", "is_bot", "deleted"])):
        raise outsider
    user = conf.function(conf.SLACK_USER() or _by_email)(member)
    if user is None or not user.is_active:
        raise PermissionDenied("Your Slack account belongs to no active user of the site.")
    return user


def _by_email(member: Mapping[str, Any]) -> Any:
    address = member.get("profile", {}).get("email")
    if not (address and member.get("is_email_confirmed") is True):
        raise PermissionDenied("Slack has no confirmed e-mail address for you.")
    model = get_user_model()
    field = model.get_email_field_name()
    # A database also takes some other letters for ASCII ones. `bytes.lower` changes only A to Z.
    found = [
        user
        for user in model._default_manager.filter(**{f"{field}__iexact": address})
        if user.is_active and getattr(user, field).encode().lower() == address.encode().lower()
    ]
    if len(found) > 1:
        raise PermissionDenied("Several users of the site have the e-mail address that Slack has.")
    return found[0] if found else None


def _tell_privately(click: Click, refusal: str) -> None:
    """Tell whoever clicked why nothing was decided.

    A failure is only logged, since a retry of the notice would try the decision again, long after
    the click.
    """
    message = blocks.private(f"Your click decided nothing. {refusal}")
    try:
        client.call("chat.postEphemeral", channel=click.channel_id, user=click.user_id, **message)
    except Exception as error:
        log.warning("Could not tell %s in Slack why a click was refused. %r", click.user_id, error)
