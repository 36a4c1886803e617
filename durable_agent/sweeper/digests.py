"""The e-mail to `ALERT_EMAILS`: counts and links, and nothing that a task or a person wrote."""

from collections import defaultdict
from functools import partial

from django.conf import settings
from django.core.mail import EmailMessage

from durable_agent import conf, mail_backends
from durable_agent.errors import DurableError
from durable_agent.models import Notice
from durable_agent.rules.states import Reason
from durable_agent.sweeper import outbox

MAX_LINKS = 10
_TIMEOUT_SECONDS = 30


def compose(news: list[Notice]) -> outbox.Letter | None:
    """One e-mail for all that is new and still waits. If it fails, the next one covers that too."""
    if not (addresses := conf.ALERT_EMAILS()):
        outbox.mark_told(news)
        return None
    subject = f"{settings.EMAIL_SUBJECT_PREFIX}{len(news):,} more waiting for a person"
    message = EmailMessage(subject, _body(news), settings.SERVER_EMAIL, list(addresses))
    return outbox.Letter(news, partial(send, message))


def send(message: EmailMessage) -> None:
    """Raise unless the project's backend takes it. By default, SMTP would wait for ever."""
    message.extra_headers["Auto-Submitted"] = "auto-generated"  # So that no auto-reply comes back.
    backend = mail_backends.default()
    if getattr(backend, "timeout", 0) is None:
        backend.timeout = _TIMEOUT_SECONDS  # type: ignore[attr-defined]
    if not backend.send_messages([message]):
        raise DurableError(f"The mail backend {type(backend).__module__} sent no message.")


def link(notice: Notice) -> str | None:
    """The admin's page on which a person ends this wait."""
    model, pk = _subject(notice)
    return _url(f"{model}/{pk}/change/")


def _body(news: list[Notice]) -> str:
    groups = defaultdict(list)
    for notice in news:
        groups[_heading(notice)].append(notice)
    lines = []
    for heading, group in sorted(groups.items()):
        lines.append(f"{heading}: {len(group):,}")
        lines += [f"  {link(one) or ' '.join(_subject(one))}" for one in group[:MAX_LINKS]]
        if len(group) > MAX_LINKS:
            lines.append(f"  and {len(group) - MAX_LINKS:,} more")
        lines.append("")
    return "\n".join([*lines, f"All that waits: {_url('') or 'manage.py durable status'}", ""])


def _heading(notice: Notice) -> str:
    if notice.reason == Reason.APPROVAL:
        return "Approvals"
    what = "Operations of ended runs" if notice.operation_id else "Blocked runs"
    return f"{what} ({notice.reason.replace('_', ' ')})"


def _subject(notice: Notice) -> tuple[str, str]:
    if notice.approval_id:
        return "approval", str(notice.approval_id)
    if notice.operation_id:
        return "operation", str(notice.operation_id)
    return "run", str(notice.run_id)


def _url(path: str) -> str | None:
    admin = conf.ADMIN_URL()
    return admin and f"{admin.rstrip('/')}/durable_agent/{path}"
