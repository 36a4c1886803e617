"""Every request that the admin's URLs admit, found from the URLconf, for rows of every kind."""

import re
from typing import NamedTuple

from django.contrib import admin
from django.test import RequestFactory
from django.urls import URLResolver, get_resolver, reverse

import durable_agent
from durable_agent import Refused, Review, SendTask, WorkflowTask, approval, parallel, wait_for
from durable_agent.admin.lists import bulk
from durable_agent.models import Approval, BudgetUsage, Operation, Receipt, Run, Step
from durable_agent.reports import quotes
from tests.admin.pages import app_index
from tests.site.tasks import gather, main_job
from tests.support.provider import provider
from tests.support.world import advance, approved, drain, pending, started

PLANTED = "planted-payload"
PREFIX = "durable_agent_"
MODELS = {model._meta.model_name: model for model in (Approval, Operation, Receipt, Run, Step)}


class Request(NamedTuple):
    #: The URL's name, as `run_resume`, or a list's action, as `run:resume`.
    view: str
    method: str
    address: str
    fields: dict

    def by(self, client):
        return getattr(client, self.method)(self.address, self.fields)


def patterns(resolver=None):
    """By name: whether the URL takes a row's id."""
    found = {}
    for one in (resolver or get_resolver()).url_patterns:
        if isinstance(one, URLResolver):
            found |= patterns(one)
        elif (one.name or "").startswith(PREFIX):
            found[one.name.removeprefix(PREFIX)] = any(
                name in one.pattern.converters for name in ("object_id", "approval_id")
            )
    return found


def list_actions(root):
    (request := RequestFactory().get("/")).user = root
    return [
        f"{name}:{action}"
        for name, model in MODELS.items()
        for action in admin.site.get_model_admin(model).get_actions(request)
    ]


def fill(task, tenant, reviewer):
    """Runs that wait, are blocked, have failed and have ended, with payloads wherever they fit."""

    def undo(effect: str):
        pass

    def charge(card: str) -> str:
        provider.call("charge")
        return PLANTED

    def ask(text: str):
        parallel([gather.s(text)])
        approval({"text": wait_for("reply")}, title=PLANTED, review=Review())

    options = {"review": None, "ref": lambda _: "ch-1", "compensate": task(SendTask, undo)}
    charging = task(SendTask, charge, channel=f"{tenant}-cards", **options)

    def start(name, signature):
        return started(signature, key=f"{tenant}:{name}", labels={"tenant": tenant})

    start("done", charging.s(PLANTED))
    provider.after("deliver", TimeoutError(PLANTED))
    approved(start("unknown", main_job(PLANTED)), reviewer, note=PLANTED)
    provider.before("draft", Refused(PLANTED))
    start("failed", main_job(PLANTED))
    durable_agent.reject(pending(start("rejected", main_job(PLANTED))), user=reviewer, note=PLANTED)
    start("waiting", main_job(PLANTED))
    asking = start("asking", task(WorkflowTask, ask).s(PLANTED))
    for name in ("reply", "spare"):
        durable_agent.notify(asking, name, PLANTED)
    drain()
    advance(200)


class Walk:
    """The requests of `user` about one tenant's rows. Each POST has a form that would serve."""

    def __init__(self, tenant, user, root):
        self.tenant, self.user, self.actions = tenant, user, list_actions(root)
        runs = Run.objects.filter(labels__tenant=tenant)
        self.rows = {
            name: list(runs if model is Run else model.objects.filter(run_id__in=runs.values("pk")))
            for name, model in MODELS.items()
        }
        self.unknown = next(one for one in self.rows["operation"] if one.state == "unknown")
        self.pending = next(one for one in self.rows["approval"] if one.state == "pending")
        self.failed = runs.get(state="failed")
        self.quotes = {
            row.pk: quotes.of(row)
            for model in (Run, Operation)
            for row in quotes.quotable(model.objects.all())
        }

    def requests(self, *, every_row=False):
        yield Request("index", "get", reverse("admin:index"), {})
        yield Request("overview", "get", app_index(), {})
        for view, takes_id in patterns().items():
            form = self._form(view)
            for ids in self._ids(view, every_row) if takes_id else [[]]:
                address = reverse(f"admin:{PREFIX}{view}", args=ids)
                yield Request(view, "get", address, {})
                if view.endswith("_changelist"):
                    yield from (Request(view, "get", address, query) for query in self._queries())
                else:
                    yield Request(view, "get", address, form)
                    yield Request(view, "post", address, form)
        for view in self.actions:
            name, _, action = view.partition(":")
            ticked = {"action": action, "_selected_action": [row.pk for row in self.rows[name]]}
            for across in (0, 1):
                address = reverse(f"admin:{PREFIX}{name}_changelist")
                yield Request(view, "post", address, {**ticked, "select_across": across})
            for ids in ("all", ",".join(str(row.pk) for row in self.rows[name])):
                yield Request(view, "get", address, {"confirm": action, "rows": ids})

    def _ids(self, view, every_row):
        name, _, kind = view.partition("_")
        if kind == "file":
            return [[self.pending.pk, 1]]
        if every_row and kind in ("change", "export", "conversation"):
            return [[row.pk] for row in self.rows[name]]
        chosen = {"approval": self.pending, "operation": self.unknown, "run": self.failed}
        return [[chosen.get(name, self.rows[name][-1]).pk]]

    def _queries(self):
        terms = [self.unknown.pk, self.unknown.run_id, f"{self.tenant}:waiting"]
        yield from ({"q": term} for term in [*terms, f"tenant={self.tenant}"])
        yield {"label": f"tenant={self.tenant}"}
        yield {"channel": f"{self.tenant}-cards"}

    def _form(self, view):
        name, _, verb = view.removesuffix("_many").partition("_")
        form = {
            **{"digest": self.pending.digest, "item": f"{self.pending.pk}:{self.pending.digest}"},
            **{"attempt": 1, "ref": "m-1", "effect": "ch-1", "note": "Checked."},
            **{"name": "reply", "channel": "mail", "calls": 1000},
            "text": f"operation,ref\n{self.unknown.pk},m-1",
        }
        if name == "channel":
            form["seen"] = quotes.of_channels()
        elif verb == "budget":
            form["seen"] = quotes.of(BudgetUsage.objects.get(pk=self.failed.pk))
        elif name in ("run", "operation"):
            form["seen"] = self.quotes[(self.failed if name == "run" else self.unknown).pk]
        if verb == "next":
            form["after"] = self.pending.pk
        if view.endswith("_many"):
            shown = [
                [str(row.pk), getattr(row, "attempt_count", None), self.quotes[row.pk]]
                for row in self.rows[name]
            ]
            form["shown"] = bulk.pack(self, verb, shown)
        return form


def gist(response):
    """All that a response tells, but for tokens and the time of day."""
    tokens = r'name="(csrfmiddlewaretoken|shown)" value="[^"]*"|\d\d:\d\d(:[\d.]+)?'
    text = re.sub(tokens, "", response.content.decode())
    return response.status_code, response.get("Location"), text
