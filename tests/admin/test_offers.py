"""Whatever a page or a command offers works, and its advice is advice that can be followed."""

import re
from io import StringIO

import pytest
from celery import Task
from django.core.management import call_command
from django.db import transaction
from django.db.models import Q
from django.urls import reverse

import durable_agent
from durable_agent import (
    Budget,
    Conflict,
    Found,
    KeyConflict,
    PaidTask,
    Refused,
    Review,
    SendTask,
    StepTask,
    WorkflowTask,
    parallel,
    sleep,
    wait_for,
)
from durable_agent.models import Approval, Operation, Run
from tests.admin.pages import Page, list_url, url
from tests.conftest import on_sqlite
from tests.site.tasks import gather, main_job
from tests.support.provider import Crash, provider
from tests.support.world import advance, drain, fresh, pending, started

pytestmark = on_sqlite

LOOKING = ("view_run", "view_operation", "view_approval")
FILLED = {"note": "Checked.", "calls": 9}


def pay(amount: int = 1) -> str:
    return f"charge-{provider.call('pay')}"


def undo(charge: str):
    provider.call("undo", charge)


def add(x: int) -> int:
    provider.call("add")
    return x + 1


@pytest.fixture
def paying(task):
    options = {"review": None, "ref": str, "compensate": task(SendTask, undo)}
    return lambda base=SendTask, **more: task(
        base, pay, **{**(options if base is SendTask else {}), **more}
    )


@pytest.fixture
def lost(database, paying, reviewer):
    """Starts a run whose call's answer is lost and, if asked to, gives that call up."""

    def start(signature=None, *, abandon=False, **options):
        provider.after("pay", TimeoutError())
        run = started(signature or paying().s(), **options)
        if abandon:
            call = Operation.objects.filter(run__in=Run.objects.family([run.pk])).get()
            durable_agent.resolve(call, attempt=1, user=reviewer, note="No.", abandon=True)
            advance(1)
        return fresh(run)

    return start


@pytest.fixture
def runs(lost, paying, task, reviewer):
    """By name: runs that have stopped in as many ways as there are."""

    def flow(function):
        return task(WorkflowTask, function).s()

    def failed(signature=None, name="draft", **options):
        provider.before(name, Refused("No."))
        return started(signature or main_job(), **options)

    def fan_out():
        return parallel([send.s()])

    def catches():
        try:
            send()
        except Refused:
            wait_for("reply")

    def naps():
        sleep(86_400)

    def plain():
        provider.call("plain")

    def miscount() -> int:
        return "many"

    send, keyed = paying(), paying(name="keyed", key=lambda: "order:1")
    found = {"pruned": started(gather.s("a"), key="kept")}
    call_command("durable", "prune", "--older-than", "0s", stdout=StringIO())
    provider.before("plain", Crash())
    found |= {
        "interrupted": started(gather.si("a") | task(Task, plain).si()),
        "completed": started(send.s()),
        "failed": failed(),
        "refused": failed(send.s(), "pay"),
        "caught": failed(flow(catches), "pay"),
        "overdue": failed(deadline=60),
        "erased": failed(),
        "unknown": lost(send.s()),
        "abandoned": lost(send.s(), abandon=True),
        "parent": lost(flow(fan_out), abandon=True),
        "cancelled in doubt": lost(send.s()),
        "cancelled": started(main_job()),
        "rejected": started(main_job()),
        "in review": started(main_job()),
        "asleep": started(flow(naps)),
        "over budget": started(main_job(), budget=Budget(calls=0)),
        "duplicate": started(send.s()),
        "wrong": started(paying(name="wrong", outcome=lambda charge: False).s()),
    }
    found |= {
        "unusable": started(task(PaidTask, miscount).s()),
        "sent otherwise": started(send.s(1)),
        "key holder": started(keyed.s(1)),
        "key taken": started(keyed.s(2)),
    }
    provider.before("pay", KeyConflict())
    found["key refused"] = started(send.s())
    step = task(StepTask, add)
    provider.before("add", None, None, Refused())
    found["input changed"] = started(step.s(1) | step.s() | step.s())
    found["input changed"].steps.filter(position=0).update(result_json="7")
    durable_agent.resume(found["input changed"])
    durable_agent.revise(found["sent otherwise"], input=2)
    found["untrusted"] = durable_agent.start(send.s())
    Run.objects.filter(pk=found["untrusted"].pk).update(signing_key_id="another site's")
    drain()
    provider.before("add", Crash(), Crash(), Crash())
    found["crash loop"] = started(step.s(1))
    for _ in range(3):
        advance(31)
    durable_agent.observe(found["duplicate"].operations.get().pk, Found("charge-99"))
    durable_agent.reject(pending(found["rejected"]), user=reviewer, note="No.")
    for name in ("cancelled", "cancelled in doubt", "wrong"):
        durable_agent.cancel(found[name])
    advance(200)
    durable_agent.erase(found["erased"])
    found["too early"] = lost(send.s())
    found["child"] = found["parent"].children.get()
    found["queued"] = durable_agent.start(main_job())
    return {name: fresh(run) for name, run in found.items()}


def status_of(page):
    box = re.search(r"da-status.*?</p>(.*?</div>)?", page.html, re.DOTALL)[0]
    return " ".join(re.sub(r"<[^>]*>", " ", box).split())


def try_every_button(user, page):
    """Each on the rows as the page found them. Returns the names of the actions."""
    pressed = []
    for address, fields in page.forms.items():
        if address and "durable_agent" in address:
            typed = {**fields, **FILLED, "ref": fields.get("ref") or "charge-0"}
            with transaction.atomic():
                answer = user.client.post(address, typed)
                transaction.set_rollback(True)
            assert answer.status_code == 302, (address, status_of(page))
            pressed.append(address.split("/")[-2])
    return pressed


@pytest.mark.slow
def test_every_button_works_and_every_refusal_is_explained(runs, root, visitor):
    reader, resumer = visitor(*LOOKING), visitor("resume_run")
    offered, said = {}, {}
    for name, run in runs.items():
        page = root.open(url(run))
        offered[name], said[name] = try_every_button(root, page), status_of(page)
        for call in run.operations.all():
            try_every_button(root, root.open(url(call)))
            assert try_every_button(reader, reader.open(url(call))) == []

        read = reader.open(url(run))
        assert try_every_button(reader, read) == [], name
        assert not re.search("Review it|Resolve the [od]\\w+ *$|Revise…", status_of(read)), name
        if "Resuming needs" in read.text:
            assert "resume" in offered[name], name
        if run.state in ("failed", "blocked"):
            assert "Ask somebody" in read.text or "resume" not in offered[name], name
            may_resume = try_every_button(resumer, resumer.open(url(run)))
            assert may_resume == [one for one in offered[name] if one == "resume"], name
        if run.state == "failed" and "resume" not in offered[name]:
            with pytest.raises(Conflict):
                durable_agent.resume(run)

    resumable = {"interrupted", "failed", "refused", "asleep", "over budget"}
    resumable |= {"unusable", "input changed", "untrusted", "crash loop"}
    blocked = {run.reason for run in runs.values() if run.state == "blocked"}
    assert blocked >= {"input_changed", "crash_loop", "untrusted_key", "unusable_result"}
    assert runs["key taken"].reason == runs["key refused"].reason == "key_conflict"
    assert {name for name in runs if "resume" in offered[name]} == resumable
    assert (offered["erased"], offered["pruned"], offered["cancelled in doubt"]) == ([], [], [])
    assert offered["unknown"] == ["cancel"]
    assert "past its deadline. To go on anyway, revise it. Revise…" in said["overdue"]
    assert "revise the run and resend that step" in said["abandoned"]
    assert "Open the run below it" in said["parent"]
    assert "are erased, so it cannot go on" in said["erased"]

    told = {name: status_of(resumer.open(url(runs[name]))) for name in ("abandoned", "unknown")}
    assert "Revising needs the permission revise_run. Sending again needs" in told["abandoned"]
    assert "resolve_operation. Ask somebody who has it." in told["unknown"]

    def send_of(name):
        return root.open(url(runs[name].operations.get(kind="send"))).text

    for name in ("cancelled", "rejected", "caught"):
        assert "Safe action: None: it had no effect, and will not be tried." in send_of(name)
        assert "Repeat Nobody" in send_of(name)
    for name in ("in review", "refused"):
        assert "Safe action: May be tried." in send_of(name)
    assert "Ask again" not in send_of("abandoned")
    assert "cancel the run" not in send_of("wrong")


@pytest.mark.parametrize("base", [SendTask, PaidTask])
def test_the_advice_after_giving_up_can_be_followed(root, lost, paying, base):
    run = lost(paying(base).s(), abandon=True)
    how = "resend" if base is SendTask else "redo"
    assert f"revise the run and {how} that step" in root.open(url(run)).text

    durable_agent.revise(run, **{how: ["pay"]}, user=root.user, note="Never arrived.")
    drain()

    assert (fresh(run).state, provider.count("pay")) == ("completed", 2)


def test_a_hidden_child_in_the_way_is_not_named(lost, paying, task, visitor, configure):
    send = paying()

    def fan_out():
        return parallel([send.s()])

    parent = lost(task(WorkflowTask, fan_out).s(), abandon=True)
    configure(VISIBLE=lambda user: Q(parent=None))

    page = visitor("resume_run").open(url(parent))

    assert "A run below it must be dealt with first." in page.text
    assert str(parent.children.get().pk) not in page.html


def test_a_command_suggests_only_what_its_user_can_do(lost, paying, staff):
    def shown(run, *more):
        call_command("durable", "show", str(run.pk), *more, stdout=(out := StringIO()))
        return " ".join(out.getvalue().split())

    staff("reader")
    provider.before("draft", Refused("No."))
    failed, abandoned, unknown = started(main_job()), lost(abandon=True), lost()

    assert f"durable resume {failed.pk}" in shown(failed)
    assert "durable resume" not in shown(abandoned) + shown(failed, "--user", "reader")
    assert "revise the run and resend that step" in shown(abandoned)
    assert "add --happened REF or --abandon to" in shown(unknown)
    assert "durable resolve" not in shown(unknown, "--user", "reader")
    advance(200)
    assert "add --happened REF, --resend or --abandon to" in shown(unknown)


def test_a_bulk_confirmation_leaves_out_what_would_be_refused(root, lost):
    def confirm(rows, action):
        chosen = {"action": action, "_selected_action": [row.pk for row in rows]}
        address = list_url(type(rows[0]))
        page = Page(root.client.post(address, {**token, **chosen}, follow=True))
        [(target, form)] = [one for one in page.forms.items() if "-many" in (one[0] or "")]
        return page, Page(root.client.post(target, {**form, "note": "No."}, follow=True))

    token = root.open(reverse("admin:index")).forms[reverse("admin:logout")]
    provider.before("draft", Refused("No."))
    failed, abandoned, settled = started(main_job()), lost(abandon=True), lost()
    advance(200)
    early = lost()

    page, report = confirm([failed, abandoned, settled], "resume")
    assert f"{abandoned.pk} pay was abandoned" in page.text
    assert ("Resume 1 run" in page.text, "Resumed 1 run" in report.text) == (True, True)

    page, report = confirm([settled.operations.get(), early.operations.get()], "resend")
    assert "may still reach the provider" in page.text
    assert "Ordered a resend of 1 operation" in report.text
    assert "may still reach" not in report.text


def test_reviewing_is_offered_to_whoever_a_review_names(database, paying, visitor):
    reader, named, usual = (visitor(one) for one in (*["view_approval"] * 2, "decide_approval"))
    run = started(paying(review=Review(lambda user, run: user == named.user)).s())

    for user, is_offered in [(reader, False), (named, True), (usual, True)]:
        text = user.open(list_url(Approval)).text
        assert ("Start reviewing" in text, "Read and approve" in text) == (is_offered, is_offered)
    handed = named.post(reverse("admin:durable_agent_approval_next"))
    assert handed.response.url == url(pending(run))
