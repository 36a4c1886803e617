"""One demo's share of the database: its runs and its users. Other rows are never touched."""

import secrets
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

from django.contrib.auth.models import Permission, User
from django.db.models import Q, QuerySet

import durable_agent
from durable_agent.models import Approval, Run
from project.desk.models import Ticket
from project.desk.schemas import Message
from project.desk.tasks import answer

# A run in one of these goes on with no person.
_MOVING = Q(state__in=["queued", "running"]) | Q(reason="retry")


class Shift:
    def __init__(self, name: str) -> None:
        self.name = name
        self.password = secrets.token_urlsafe(9)

    def __enter__(self) -> Self:
        self._users: list[User] = []
        self.user = self.add_user("demo", "demo@example.com", is_staff=True)
        ours = Permission.objects.filter(content_type__app_label__in=["durable_agent", "desk"])
        self.user.user_permissions.set(ours)
        return self

    def __exit__(self, *_: object) -> None:
        """No worker will serve these runs again, and no login should be left behind."""
        try:
            chats = Run.objects.filter(started_by__in=self._users)
            for run in (self.runs | chats).filter(finished_at=None):
                with suppress(durable_agent.Conflict):
                    durable_agent.cancel(run, user=self.user)
        finally:
            for user in self._users:
                user.delete()

    def add_user(self, username: str, email: str, *, is_staff: bool = False) -> User:
        if User.objects.filter(username=username).exists():
            username = f"{username}-{secrets.token_hex(4)}"
        user = User.objects.create_user(username, email, self.password, is_staff=is_staff)
        self._users.append(user)
        return user

    @property
    def runs(self) -> QuerySet[Run]:
        return Run.objects.filter(labels__demo=self.name)

    @property
    def tickets(self) -> QuerySet[Ticket]:
        return Ticket.objects.filter(run_id__in=self.runs.values("pk"))

    @property
    def waiting(self) -> QuerySet[Approval]:
        return Approval.objects.filter(run__in=self.runs, state="pending").order_by("run_id")

    def is_at_rest(self) -> bool:
        return not self.runs.filter(_MOVING).exists()

    def start(self, messages: Iterable[Message]) -> None:
        for message in messages:
            durable_agent.start(
                answer(message),
                labels={"demo": self.name},
                title=message.title,
                about=message.about,
            )

    def approve(self, approvals: Iterable[Approval]) -> None:
        for approval in approvals:
            durable_agent.approve(approval, user=self.user, digest=approval.digest)
