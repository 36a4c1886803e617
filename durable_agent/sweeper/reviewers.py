"""Mailing the people who may decide an approval. The mail has links, and none of the content.

First each approval becomes one notice for each of its reviewers. Then each reviewer gets one mail
for all of theirs, so a bad address affects nobody else and a burst of approvals is no flood.
"""

import time
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from itertools import islice
from typing import Any, TypeAlias

from django.contrib.auth import get_backends, get_user_model
from django.contrib.auth.backends import ModelBackend
from django.contrib.auth.models import Permission
from django.core.exceptions import ImproperlyConfigured
from django.core.mail import EmailMessage
from django.db.models import QuerySet
from django.template.loader import render_to_string

from durable_agent import db, tenants
from durable_agent.models import Approval, Notice
from durable_agent.models.notices import Medium
from durable_agent.rules.policies import STARTER
from durable_agent.runs import deciding
from durable_agent.steps import option_errors
from durable_agent.store import notices
from durable_agent.sweeper import digests, links, outbox
from durable_agent.text import short_name

MAX_CANDIDATES = 1_000  # For one approval.
MAX_LINKS = 1_000  # In one mail. The rest go into the next.
_HOLDERS_SECONDS = 10

Holders: TypeAlias = Callable[[str], list[Any]]


def find(medium: Medium) -> None:
    """The approvals of a burst share one search for the holders of their permission."""
    search = lru_cache(maxsize=16)(lambda permission, *_: _holders(permission))

    def holders(permission: str) -> list[Any]:
        return search(permission, tenants.schema(), time.monotonic() // _HOLDERS_SECONDS)

    def deliver(notice: Notice) -> None:
        assert notice.approval_id is not None
        approval = _approvals().get(pk=notice.approval_id)
        found = outbox.as_tenant_of(approval.run, partial(_notices_for, approval, notice, holders))
        with db.transaction():  # Together, or a repeat would tell some of them twice.
            if Notice.objects.filter(pk=notice.pk).delete()[0]:
                notices.add(found)

    outbox.one_by_one(medium, deliver, only_while_waiting=True)


def _notices_for(approval: Approval, notice: Notice, holders: Holders) -> list[Notice]:
    links.check()
    users = _first(_candidates(approval, notice, holders))
    if len(users) > MAX_CANDIDATES:
        raise ImproperlyConfigured(
            f"Nobody is mailed about {approval}, since it has over {MAX_CANDIDATES:,} possible "
            "reviewers. Give its Review a mail= function that returns fewer."
        )
    found = [_notice_for(approval, user) for user in users if _may_be_for(approval, user)]
    if not found and notice.target != Notice.BY_FUNCTION:  # A function may choose nobody.
        why = "no user who may decide it was found with an e-mail address"
        option_errors.report_finding(approval.run_id, f"Nobody is mailed about {approval}: {why}")
    return found


def _notice_for(approval: Approval, user: Any) -> Notice:
    """Each schema numbers its users anew, so an id alone would mix up two people."""
    about = {"approval_id": approval.pk, "target": f"{tenants.schema() or ''}:{user.pk}"}
    return notices.build(Medium.REVIEWER, approval.run_id, list(about.values()), **about)


def _candidates(approval: Approval, notice: Notice, holders: Holders) -> Iterable[Any]:
    """Those who are worth asking about. The review's own rule has the last word on each."""
    if notice.target == Notice.BY_FUNCTION and callable(mail := deciding.review_of(approval).mail):
        return _chosen_by(mail, approval)
    if approval.permission == STARTER:
        return _users().filter(pk=approval.run.started_by_id)
    return holders(approval.permission) if approval.permission else []


def _chosen_by(mail: Callable[[Any], Any], approval: Approval) -> list[Any]:
    given = outbox.ask_site("mail= of a review", mail, approval.run)
    users = _first(given) if isinstance(given, Iterable) else None
    if users is None or not all(isinstance(one, get_user_model()) for one in users):
        raise ImproperlyConfigured(
            f"mail= of the review of {approval} gave something other than users. "
            "Return a list or a queryset of users."
        )
    return users


def _holders(permission: str) -> list[Any]:
    """The users who may have it, or one more than the limit.

    Django's `with_perm` runs a subquery for each user. These queries start from the permission.
    """
    app_label, _, codename = permission.partition(".")
    granted = Permission.objects.filter(content_type__app_label=app_label, codename=codename)
    ids, users = list(granted.values_list("pk", flat=True)), _users()
    fields = {field.name for field in users.model._meta.get_fields()}
    if "is_active" in fields:
        users = users.filter(is_active=True)
    ways: list[tuple[str, dict[str, Any]]] = [
        ("user_permissions", {"user_permissions__in": ids}),
        ("groups", {"groups__permissions__in": ids}),
        ("is_superuser", {"is_superuser": True}),
    ]
    sources = [users.filter(**condition) for field, condition in ways if field in fields]
    for backend in get_backends():
        if getattr(type(backend), "with_perm", None) not in (None, ModelBackend.with_perm):
            sources.append(backend.with_perm(permission))  # type: ignore[attr-defined]
    return _first(dict.fromkeys(user for source in sources for user in _first(source)))


def _first(users: Iterable[Any]) -> list[Any]:
    """Enough to tell whether there are too many."""
    if isinstance(users, QuerySet):
        return list(users[: MAX_CANDIDATES + 1])
    return list(islice(users, MAX_CANDIDATES + 1))


def _may_be_for(approval: Approval, user: Any) -> bool:
    """If the site's code raises for one user, only that user's mail waits for a better answer."""
    try:
        return bool(_address(user)) and deciding.is_decider(approval, user)
    except Exception:
        return True


def compose(due: list[Notice]) -> outbox.Letter | None:
    """One user's mail. Everything is asked again, since a retry may come much later."""
    due, user_id = due[:MAX_LINKS], due[0].target.partition(":")[2]
    user = outbox.as_tenant_of(due[0].run, _users().filter(pk=user_id).first)
    approvals = _approvals().in_bulk([notice.approval_id for notice in due])
    undecided = outbox.as_tenant_of(due[0].run, partial(_not_decided_by, user, approvals))
    covered, items, unwanted = [], [], []
    for notice in due:
        approval = approvals[notice.approval_id]
        try:
            is_wanted = user and _address(user) and approval.pk in undecided
            item = is_wanted and outbox.as_tenant_of(approval.run, partial(_item, approval, user))
        except Exception as error:
            outbox.retry_later([notice], error)
            continue
        if item:
            covered.append(notice)
            items.append(item)
        else:
            unwanted.append(notice)
    outbox.mark_told(unwanted)
    if not items:
        return None
    send = partial(outbox.as_tenant_of, covered[0].run, partial(_send, user, items))
    return outbox.Letter(covered, send)


def _not_decided_by(user: Any, approval_ids: Iterable[int]) -> set[int]:
    if user is None:
        return set()
    rows = Approval.objects.not_decided_by(user).values_list("pk", flat=True)
    return {pk for ids in db.chunks(list(approval_ids)) for pk in rows.filter(pk__in=ids)}


def _item(approval: Approval, user: Any) -> dict[str, str] | None:
    """The step's name stands in for the title, which may quote the content."""
    if not deciding.is_decider(approval, user):
        return None
    return {"step": short_name(approval.operation.step_name), "url": links.to_approval(approval)}


def _send(user: Any, items: list[dict[str, str]]) -> None:
    text = render_to_string("durable_agent/reviewer_mail.txt", {"user": user, "approvals": items})
    subject, _, body = text.strip().partition("\n")
    digests.send(EmailMessage(subject.strip(), f"{body.strip()}\n", to=[_address(user)]))


def _approvals() -> QuerySet[Approval]:
    rows = Approval.objects.select_related("run", "operation")
    return rows.defer("content_json", "preview_json")


def _users() -> QuerySet[Any]:
    return get_user_model()._default_manager.all()


def _address(user: Any) -> str:
    return getattr(user, user.get_email_field_name(), None) or ""
