"""What the project's web process and its beat do. It notes what came of each part."""

import asyncio
import json
import sys
import time
from contextlib import contextmanager, suppress
from unittest.mock import Mock
from uuid import uuid4

import django
import httpx

django.setup()

import sentry_sdk  # noqa: E402
import structlog  # noqa: E402
from asgiref.sync import async_to_sync  # noqa: E402
from celery import signals  # noqa: E402
from django.contrib.auth.models import Permission, User  # noqa: E402
from django.core.asgi import get_asgi_application  # noqa: E402
from django.core.management import call_command  # noqa: E402
from django.core.wsgi import get_wsgi_application  # noqa: E402
from django.db import connection  # noqa: E402
from django.http import Http404  # noqa: E402
from django.test import Client, RequestFactory  # noqa: E402
from django.urls import resolve  # noqa: E402
from django_guid import set_guid  # noqa: E402
from django_tenants.utils import schema_context  # noqa: E402
from opentelemetry import trace  # noqa: E402
from tenant_schemas_celery.scheduler import TenantAwareScheduler  # noqa: E402

from durable_agent import Conflict, astart, cancel, erase, erase_about, follow, notify, start  # noqa: E402
from durable_agent.models import Approval, Notice, Run, SlackMessage  # noqa: E402
from durable_agent.slack import clicks  # noqa: E402
from tests.context.site import tasks  # noqa: E402
from tests.context.site.celery import app, note  # noqa: E402
from tests.context.site.customers.models import Customer, Domain  # noqa: E402
from tests.context.site.shop.models import Shop  # noqa: E402
from tests.support.slack import WORKSPACE  # noqa: E402

TENANTS = ("north", "south")


def set_up():
    call_command("migrate_schemas", "--shared", verbosity=0)
    call_command("check")
    with connection.schema_editor() as editor:
        editor.create_model(Customer)
        editor.create_model(Domain)
    for name in TENANTS:
        customer = Customer.objects.create(schema_name=name)
        Domain.objects.create(tenant=customer, domain=f"{name}.example.com")
        connection.cursor().execute(f"CREATE SCHEMA {name}")
        with schema_context(name):
            with connection.schema_editor() as editor:
                editor.create_model(Shop)
            Shop.objects.create(name=name)


@contextmanager
def request_to(tenant):
    set_guid(uuid4().hex)
    structlog.contextvars.bind_contextvars(request_id=uuid4().hex)
    with (
        schema_context(tenant),
        sentry_sdk.isolation_scope(),
        sentry_sdk.start_span(name="request", parent_span=None),
        trace.get_tracer("tests").start_as_current_span("request"),
    ):
        yield


def settle(count):
    """Wait until there are so many runs, and none of them will go on soon."""
    give_up_at = time.monotonic() + 120
    moving = Run.objects.filter(finished_at=None).exclude(reason__in=["held", "approval"])
    moving |= Run.objects.exclude(finished_at=None).exclude(due_at=None)  # Not reported yet.
    while Run.objects.count() < count or moving.exists():
        assert time.monotonic() < give_up_at, list(Run.objects.values_list("chain", "detail"))
        time.sleep(0.05)


def pass_context():
    for tenant in TENANTS:
        with request_to(tenant):
            note("request", tasks.context())
            (tasks.plain.si("plain") | tasks.step.si("after a plain task")).delay()
            tasks.flow.delay()
            app.send_task("step", ["send_task"])
            tasks.broken.apply_async(link_error=tasks.on_error.s())
            tasks.step.apply(["apply"])
            tasks.look("request, after apply")
    settle(18)


def use_keys():
    for tenant in TENANTS * 2:
        with request_to(tenant):
            start(tasks.bill.s("start key"), key="invoice:1")
            tasks.bill.delay("business key")
    for _ in range(2):
        scheduler = TenantAwareScheduler(app, lazy=True)
        signals.beat_init.send(sender=Mock(scheduler=scheduler))
        entry = {"task": tasks.bill.name, "args": ["tick"], "schedule": 10 * 365 * 86_400}
        scheduler.merge_inplace({"nightly": entry})
        scheduler.apply_entry(*scheduler.schedule.values())
    run = start(tasks.bill_everyone.s("from public"))
    settle(29)
    note("bill_everyone", Run.objects.get(pk=run.pk).result)


def start_in_async_code():
    """The schema comes from sync middleware around the view, or from the view itself."""

    async def view():
        tasks.step.delay("async code")
        await astart(tasks.step.s("async code"))

    async def choosing(tenant):
        with schema_context(tenant):
            await view()

    for tenant in TENANTS:
        with schema_context(tenant):
            async_to_sync(view)()
        asyncio.run(choosing(tenant))
    settle(39)


def lose_a_tenant():
    errbacks = [tasks.step.si("its errback"), tasks.on_error.s()]
    run = start(tasks.step.s("gone").set(headers={"_schema_name": "gone"}, link_error=errbacks))
    settle(30)
    note("gone", Run.objects.values("state", "detail").get(pk=run.pk))
    cancel(run)
    settle(31)
    note("its errback", Run.objects.values("state", "detail").latest("created_at"))


def look_across_tenants():
    user = User.objects.create_user("ada")
    user.user_permissions.add(Permission.objects.get(codename="notify_run"))
    run = Run.objects.get(key="invoice:1", labels__schema_name="north")
    for schema in ("public", *TENANTS):
        with schema_context(schema):
            try:
                notify(run, "paid", user=user)
                note("visible from", schema)
            except Conflict:
                pass
    # Its starter's id may be somebody else's in another schema.
    Run.objects.filter(pk=run.pk).update(started_by=user)
    for schema in ("public", *TENANTS):
        with schema_context(schema):
            events = follow(run, user=user)
        with suppress(Conflict):
            next(events)
            note("followed from", schema)


def status_of(user, url, **fields):
    request = RequestFactory().post(url, fields) if fields else RequestFactory().get(url)
    request.user, request._dont_enforce_csrf_checks = user, True
    view = resolve(url)
    try:
        return view.func(request, **view.kwargs).status_code
    except Http404:
        return 404


def approve_across_tenants():
    """Each schema gets users of its own, and one of them has the same id in all three."""
    users, count = {}, Run.objects.count()
    for schema in (*TENANTS, "public"):
        with schema_context(schema):
            if schema in TENANTS:
                with connection.schema_editor() as editor:
                    editor.create_model(User)
            users[schema] = User.objects.create(pk=500, username=f"{schema}-user")
    with schema_context("north"):
        for who in ("starter", "north-user"):
            start(tasks.mail_invoice.s(b"%PDF", who), by=users["north"])
    settle(count + 2)
    for approval in Approval.objects.all():
        url = f"/durable/approvals/{approval.pk}/"
        for schema in (*TENANTS, "public"):  # The others come once it has a decision by this id.
            with schema_context(schema):
                posted = status_of(users[schema], url, decision="approve", digest=approval.digest)
                got = [status_of(users[schema], one) for one in (url, f"{url}files/1")]
            note(f"answers in {schema}", [posted, *got])


def over_wsgi(url, headers):
    transport = httpx.WSGITransport(get_wsgi_application())
    return httpx.Client(transport=transport).get(url, headers=headers)


def over_asgi(url, headers):
    transport = httpx.ASGITransport(get_asgi_application())
    return asyncio.run(httpx.AsyncClient(transport=transport).get(url, headers=headers))


def stream_across_tenants():
    """The users with the same id each log in to their own site, and ask for a run of the north."""
    for get in (over_wsgi, over_asgi):
        with schema_context("north"):
            run = start(tasks.step.s("streamed").set(countdown=1), by=User.objects.get(pk=500))
        for schema in ("south", "north"):
            with schema_context(schema):
                (browser := Client()).force_login(User.objects.get(pk=500))
            cookie = {"Cookie": f"sessionid={browser.cookies['sessionid'].value}"}
            response = get(f"http://{schema}.example.com/durable/runs/{run.pk}/events", cookie)
            data = [line for line in response.text.splitlines() if line.startswith("data:")]
            types = [json.loads(line.removeprefix("data:"))["type"] for line in data]
            note(f"streamed in {schema}", [response.status_code, *types[-1:]])
        connection.set_schema_to_public()  # The middleware leaves it in the last tenant's.


def tell_each_tenants_manager():
    """The managers have the same id. In Slack each presses Approve for the other tenant first."""

    def until_told():
        give_up_at = time.monotonic() + 30
        while Notice.objects.exclude(due_at=None).exclude(approval_id=None).exists():
            assert time.monotonic() < give_up_at, list(Notice.objects.all())
            time.sleep(0.05)

    count = Run.objects.count()
    for schema in TENANTS:
        with schema_context(schema):
            User.objects.create_superuser(f"{schema}-manager", f"{schema}@example.com", pk=501)
            start(tasks.refund.s(f"{schema}-order"))
    settle(count + 2)
    until_told()
    for is_own in (False, True):
        for message in SlackMessage.objects.all():
            approval = message.approval
            click = clicks.Click(
                workspace=WORKSPACE,
                user_id="U1" if (approval.run.labels["schema_name"] == "north") == is_own else "U2",
                channel_id=message.channel_id,
                ts=message.ts,
                pressed_at="1.1",
                action="approve",
                value=f"{approval.pk}:{approval.digest}",
            )
            clicks.accept(click)
        until_told()


def erase_across_tenants():
    """Both tenants have the same customer."""
    count = Run.objects.count()
    for schema in TENANTS:
        with schema_context(schema):
            start(tasks.step.s("to be erased"), about="ada@example.org")
    settle(count + 2)
    with schema_context("north"):
        erase_about("ada@example.org")
    erase_about("ada@example.org", labels={"schema_name": "south"})
    erase(Run.objects.filter(labels__schema_name="gone").earliest("pk"))


if __name__ == "__main__":
    for part in sys.argv[1:]:
        globals()[part]()
