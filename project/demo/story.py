"""What the demo does, in order."""

import os
import select
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from django.conf import settings
from django.db import connection
from django.db.models import Q
from django.urls import reverse

from durable_agent.models import Operation
from project import celery_app
from project.demo import audit, inbox, screen, stand_ins
from project.demo.audit import Count
from project.demo.mailserver import HOST, MailServer
from project.demo.processes import Service, Trouble
from project.demo.shift import Shift
from project.demo.stage import Stage

PATIENCE_SECONDS = 150  # Longer than one draft may take.


def tell(stage: Stage, path: str, *, limit: int, stay: bool) -> bool:
    """Whether every count was right."""
    messages, total = inbox.read(path, limit)
    with stage.servers(), Shift(stage.name) as shift, stage.worker() as worker:
        screen.opening(
            database=connection.display_name,
            broker=celery_app.connection().transport.driver_type,
            model=settings.OPENAI_MODEL if settings.OPENAI_BASE_URL else None,
            port=stage.mail.port,
        )
        story = Story(shift, stage.mail, worker)
        shift.start(messages)
        story.draft(len(messages), total)
        approved = story.approve_some()
        story.crash_in_a_send()
        is_right = story.count(arrivals=approved + 1)
        if is_right and stay:
            story.leave_open(*stage.web_server())
    screen.closing()
    return is_right


@dataclass
class Story:
    shift: Shift
    mail: MailServer
    worker: Service

    def draft(self, started: int, total: int) -> None:
        self.wait_until(self.shift.is_at_rest, "Drafting replies")
        if stuck := self.shift.runs.exclude(reason="approval").first():
            raise Trouble(f"A ticket got no draft. {stuck.detail}")
        screen.drafts(list(self.shift.tickets.order_by("pk")), started, total)

    def approve_some(self) -> int:
        """Some, and not all: one is for the crash, and the rest are for the visitor."""
        waiting = list(self.shift.waiting)
        chosen = waiting[: min(4, (len(waiting) - 1) // 2)]
        if chosen:
            self.shift.approve(chosen)
            self.wait_until(self.shift.is_at_rest, "Sending")
            screen.approved(len(chosen), self.shift.user.username, len(self.mail.arrivals))
        return len(chosen)

    def crash_in_a_send(self) -> None:
        approval = self.shift.waiting[0]
        self.mail.withhold_next_reply()
        self.shift.approve([approval])
        self.wait_until(self.mail.is_withholding.is_set, "Sending")
        self.worker.kill()
        screen.killed(self.shift.tickets.get(run_id=approval.run_id))
        self.worker.start()
        self.wait_until(self.shift.is_at_rest, "Waiting for a new worker to notice")
        screen.noticed(self.shift.runs.get(pk=approval.run_id))

    def count(self, arrivals: int) -> bool:
        unknown = self.shift.runs.filter(state="blocked", reason="unknown_outcome")
        counts = [
            Count("Messages at the mail server", len(self.mail.arrivals), arrivals),
            *audit.of_mail(self.shift, self.mail),
            Count("Blocked as unknown", unknown.count(), 1),
            *audit.of_receipts(self.shift),
        ]
        is_right = not any(count.is_wrong for count in counts)
        screen.verdict(audit.table(counts), is_right)
        return is_right

    def leave_open(self, web: Service, port: int) -> None:
        unknown = Operation.objects.get(run__in=self.shift.runs, state="unknown")
        customer = self.shift.add_user("ada", stand_ins.CUSTOMER)
        os.environ["SITE_URL"] = site = f"http://{HOST}:{port}"
        with ExitStack() as stack:
            if not settings.OPENAI_BASE_URL:
                os.environ.update(stack.enter_context(stand_ins.Model()).environment)
            payments = stack.enter_context(stand_ins.Payments())
            if not settings.STRIPE_API_KEY:
                os.environ.update(payments.environment)
            self.worker.restart()  # It is idle, and only a new one reads these variables.
            stack.enter_context(web)
            self.wait_until(lambda: _answers(web, port), "Starting the site")
            shown = len(self.mail.arrivals)
            screen.chat_invitation(
                # A browser keeps cookies by host name, so both users can be logged in at once.
                chat=f"http://localhost:{port}{reverse('chat')}",
                customer=customer.username,
                password=self.shift.password,
                model=settings.OPENAI_MODEL if settings.OPENAI_BASE_URL else None,
                has_stripe=bool(settings.STRIPE_API_KEY),
            )
            screen.invitation(
                approvals=site + reverse("admin:durable_agent_approval_changelist"),
                waiting=self.shift.waiting.count(),
                unknown=site + reverse("admin:durable_agent_operation_change", args=[unknown.pk]),
                message_id=self.mail.arrivals[shown - 1].message_id,
                username=self.shift.user.username,
                password=self.shift.password,
            )
            with suppress(KeyboardInterrupt):
                self.serve(web, payments, mail_shown=shown)

    def serve(self, web: Service, payments: stand_ins.Payments, mail_shown: int) -> None:
        refunds_shown = 0
        while True:
            for arrival in self.mail.arrivals[mail_shown:]:
                screen.arrival(arrival, self.mail.copies()[arrival.ticket])
                mail_shown += 1
            for refund in payments.refunds[refunds_shown:]:
                screen.refund(refund["amount"], payments.charge["currency"])
                refunds_shown += 1
            if select.select([sys.stdin], [], [], 0)[0] and sys.stdin.readline():
                self.worker.restart()
                web.restart()
                screen.restarted()
            web.check()
            self.worker.check()
            time.sleep(0.2)

    def wait_until(self, is_done: Callable[[], bool], doing: str) -> None:
        """Gives up when the worker dies, or when no run has changed for a long time."""
        before, deadline = None, 0.0
        with screen.console.status(f"{doing}…"):
            while not is_done():
                self.worker.check()
                if (now := set(self.shift.runs.values_list("pk", "state"))) != before:
                    before, deadline = now, time.monotonic() + PATIENCE_SECONDS
                self.stop_if_held(doing)
                if time.monotonic() > deadline:
                    raise Trouble(f"{doing} made no progress. The log is {self.worker.log}.")
                time.sleep(0.1)
        self.stop_if_held(doing)  # A run that is held is at rest too.

    def stop_if_held(self, doing: str) -> None:
        """A site would wait out an outage for a day, which nobody wants of a demo."""
        is_held = Q(reason__in=["paused", "held"]) | Q(reason="retry", restarts__gte=5)
        if held := self.shift.runs.filter(is_held).first():
            raise Trouble(f"{doing} cannot go on. {held.detail}")


def _answers(web: Service, port: int) -> bool:
    web.check()
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
