"""`approvals/<id>/`: who gets the page, what it says, and what a POST to it decides."""

import asyncio
from contextlib import suppress
from types import SimpleNamespace
from typing import Annotated

import pytest
from django.conf.urls.i18n import i18n_patterns
from django.contrib.auth.models import AnonymousUser
from django.db import DatabaseError, connections, transaction
from django.db.models import Q
from django.test import Client
from django.urls import include, path, reverse
from django.utils import translation
from django.views import View
from pydantic import AfterValidator

import durable_agent
from durable_agent import (
    InvalidValue,
    Rejected,
    Review,
    SendTask,
    StepTask,
    WorkflowTask,
    may_decide,
)
from durable_agent.models import Approval, Decision
from tests.admin.pages import Page, Visitor, everything_stored
from tests.admin.pages import url as in_admin
from tests.admin.reviews import asked, decided, send
from tests.conftest import on_sqlite
from tests.support import tenants
from tests.support.provider import provider
from tests.support.world import advance, approved, drain, fresh, pending, started

pytestmark = [on_sqlite, pytest.mark.usefixtures("database")]

CONFIRM = Review(who="starter")


def address(approval):
    return reverse("durable:approval", args=[approval.pk])


def submit(visitor, page, decision="approve", *, follow=True, **typed):
    """Press a button of the page's form, which posts to the page's own address."""
    fields = {**page.forms[None], "decision": decision, **typed}
    return Page(visitor.client.post(page.response.request["PATH_INFO"], fields, follow=follow))


def decide(visitor, approval, decision="approve", **typed):
    return submit(visitor, visitor.open(address(approval)), decision, **typed)


def site_with(*patterns):
    """A URLconf with this app's pages and no admin."""
    return type("Urls", (), {"urlpatterns": [path("d/", include("durable_agent.urls")), *patterns]})


def only(name):
    return Review(lambda user, run: user.username == name)


def pay_refund(order: str, cents: int) -> int:
    return provider.call("refund", (order, cents))


@pytest.fixture
def person(staff):
    """Signs in a user who is not staff, with these permissions."""

    def sign_in(name, *codenames):
        user = staff(name, *codenames)
        user.is_staff = False
        user.save()
        return Visitor(Client(enforce_csrf_checks=True), user)

    return sign_in


@pytest.fixture
def ada(person):
    return person("ada")


@pytest.fixture
def refund(task, ada):
    """Starts a refund of Ada's, and gives its approval."""

    def ask(review=CONFIRM, labels=None, **options):
        paying = task(SendTask, pay_refund, review=review, **options)
        return pending(started(paying.s("A-17", 1250), by=ada.user, labels=labels))

    return ask


# Who gets the page


def test_a_customer_confirms_their_own_refund_though_they_may_see_no_run(
    ada, refund, configure, settings
):
    configure(VISIBLE=lambda user: Q(pk=None))
    settings.ROOT_URLCONF = site_with()
    approval = refund(score=lambda order, cents: 0.77, preview=lambda order, cents: "12.50 EUR")

    page = ada.open(address(approval))
    assert "Pay refund What you are asked to approve order A-17 cents 1250" in page.text
    assert "Preview 12.50 EUR" in page.text
    assert page.forms[None]["digest"] == approval.digest
    assert "0.77" not in page.html
    assert "admin" not in page.html

    after = submit(ada, page)
    assert "Approved. It has not been carried out yet. You approved" in after.text
    assert (after.forms, decided()) == ({}, ["ada approve"])
    drain()
    assert "Approved. It was carried out on " in ada.open(address(approval)).text
    assert provider.count("refund") == 1


def test_whoever_it_is_not_for_gets_what_a_missing_id_gets(refund, person, configure, settings):
    settings.AUTHENTICATION_BACKENDS = ["django.contrib.auth.backends.AllowAllUsersModelBackend"]
    configure(VISIBLE=tenants.visible)
    approval = refund(Review(lambda user, run: "boss" in user.username), {"tenant": "acme"})
    boss, inactive = person("acme-boss"), person("acme-old-boss")
    inactive.user.is_active = False
    inactive.user.save()
    outsiders = [
        person("acme-stranger", "decide_approval"),
        person("acme-reader", "view_payload"),
        person("rival-boss", *tenants.EVERY_PERMISSION),
        inactive,
    ]
    form = {**boss.open(address(approval)).forms[None], "decision": "approve", "note": "Mine."}

    for one in outsiders:
        one.client.cookies["csrftoken"] = boss.client.cookies["csrftoken"].value
        for ask in (one.client.get, one.client.post):
            real, missing = (ask(f"/durable/approvals/{n}/", form) for n in (approval.pk, 10**30))
            assert (real.status_code, real.content) == (404, missing.content)
        assert not may_decide(approval, one.user)
    assert not may_decide(approval, AnonymousUser())
    assert decided() == []


def test_only_the_starter_confirms_and_being_the_starter_allows_nothing_else(
    ada, refund, person, admin_user, configure
):
    confirmation, reviewed = refund(), refund(Review())
    auditor = person("auditor", "view_approval", "view_payload", "decide_approval")

    assert not may_decide(confirmation, admin_user)
    assert ada.open(address(reviewed)).status == 404
    seen = auditor.open(address(confirmation))
    assert ("It waits for someone else to decide" in seen.text, seen.forms) == (True, {})
    form = auditor.open(address(reviewed)).forms[None]
    fields = {**form, "digest": confirmation.digest, "decision": "approve"}
    assert auditor.client.post(address(confirmation), fields).status_code == 403

    configure(VISIBLE=lambda user: Q(pk=None))
    assert not may_decide(refund(Review(lambda user, run: True)), ada.user)
    assert decided() == []


def test_a_starter_is_known_only_in_their_own_schema(ada, refund, task, monkeypatch):
    def bill_north():
        durable_agent.start(paying.s("Hello"), labels={"schema_name": "north"})

    own, paying = refund(labels={"schema_name": "north"}), task(SendTask, send, review=CONFIRM)
    started(task(StepTask, bill_north).s(), by=ada.user)
    inherited = Approval.objects.exclude(pk=own.pk).get()

    found = {}
    for schema in ("north", "south", "public"):
        monkeypatch.setattr(connections["default"], "schema_name", schema, raising=False)
        found[schema] = [ada.open(address(one)).status for one in (own, inherited)]
    assert found == {"north": [200, 404], "south": [404, 404], "public": [404, 200]}


def test_a_vote_is_not_taken_for_that_of_another_schemas_user(staff, task, monkeypatch):
    north = Visitor(Client(), staff("north", "decide_approval"))
    run = started(task(SendTask, send, review=Review(quorum=2)).s("Hello"))
    approval = run.approvals.get()
    durable_agent.approve(approval, user=north.user, digest=approval.digest)
    assert not Approval.objects.not_decided_by(north.user).exists()

    monkeypatch.setattr(connections["default"], "schema_name", "public", raising=False)
    assert "You have approved this" in north.open(in_admin(approval)).text
    Decision.objects.update(username="somebody with the same id")

    assert list(Approval.objects.not_decided_by(north.user)) == [approval]
    assert "You have approved this" not in north.open(in_admin(approval)).text
    assert "You approved" not in north.open(address(approval)).text


def test_a_starters_review_that_nobody_could_approve_says_so(task):
    for options in ({"quorum": 2}, {"exclude_starter": True}):
        with pytest.raises(InvalidValue, match="could never be approved"):
            Review("starter", **options)

    def flow():
        return durable_agent.approval("Hello", title="Greeting", review=CONFIRM)

    for work in (task(WorkflowTask, flow).s(), task(SendTask, send, review=CONFIRM).s("Hello")):
        run = started(work)
        assert (run.reason, "start it with by=user" in run.detail) == ("held", True)
    assert not Approval.objects.exists()

    task(SendTask, send, review=Review())
    advance(3600)
    assert fresh(run).reason == "approval"


@pytest.mark.parametrize("score", [1, 0.1])
def test_the_starter_declines_without_a_note(ada, refund, score):
    approval = refund(score=lambda order, cents: score)

    assert "Rejected. You rejected" in decide(ada, approval, "reject").text
    drain()
    assert (fresh(approval.run).state, provider.count("refund")) == ("rejected", 0)


def test_the_gate_asks_the_starter_if_the_review_now_names_them(ada, refund, admin_user):
    reviews = [Review()]
    approval = refund(lambda order, cents: reviews[-1])
    reviews.append(CONFIRM)

    run = approved(approval.run, admin_user)
    assert provider.count("refund") == 0
    assert approved(run, ada.user).state == "completed"


@pytest.mark.parametrize("broken", ["who", "VISIBLE"])
def test_code_that_raises_lets_nobody_in(ada, refund, configure, caplog, broken):
    def raising(*_):
        raise RuntimeError("secret")

    approval = refund(Review(raising if broken == "who" else lambda user, run: True))
    configure(VISIBLE=raising if broken == "VISIBLE" else None)

    page = ada.open(address(approval))
    assert (page.status, "secret" in page.html) == (404, False)
    assert "RuntimeError: secret" in caplog.text
    assert not asyncio.run(durable_agent.amay_decide(approval, ada.user))


@pytest.mark.parametrize(
    ("login_url", "urls", "leads_to"),
    [
        (None, "tests.site.urls", "/admin/login/?next=/durable/approvals/1/"),
        (None, site_with(path("accounts/login/", View.as_view())), "/accounts/login/?next=/d/"),
        ("in", site_with(path("in/", View.as_view(), name="in")), "/in/?next=/d/"),
        ("/proxy/start", site_with(), "/proxy/start?next=/d/"),
        ("https://sso.example/", site_with(), "https://sso.example/?next=http%3A//testserver/d/"),
        (None, site_with(), ""),
    ],
)
def test_a_visitor_is_sent_to_a_login_that_exists(client, settings, login_url, urls, leads_to):
    settings.ROOT_URLCONF, settings.LOGIN_URL = urls, login_url or settings.LOGIN_URL

    answer = client.get(address(SimpleNamespace(pk=1)))

    assert answer.status_code == (302 if leads_to else 403)
    assert answer.get("Location", "").startswith(leads_to)


# What a request decides


def test_looking_changes_nothing_and_is_neither_framed_nor_cached(ada, refund):
    approval = refund()
    before = everything_stored()

    for ask in (ada.client.get, ada.client.head):
        answer = ask(address(approval), {"decision": "approve", "digest": approval.digest})
        assert (answer.status_code, answer["X-Frame-Options"]) == (200, "DENY")
        assert "no-store" in answer["Cache-Control"]
    assert everything_stored() == before


def test_a_refused_post_decides_nothing_and_keeps_the_note(ada, refund):
    page = ada.open(address(refund(Review(lambda user, run: True, editable=["cents"]))))
    long = "x" * 10_001

    for status, words, typed in [
        (409, "may not be what is asked here", {"digest": "0" * 64}),
        (409, "may not be what is asked here", {"digest": "", "decision": "reject"}),
        (400, "Choose a button", {"decision": ""}),
        (400, "Choose a button", {"decision": ["reject", "approve"]}),
        (403, "The form was out of date", {"csrfmiddlewaretoken": ""}),
        (400, "needs a note", {"decision": "reject", "note": ""}),
        (400, "10,000 characters at most", {"note": long}),
        (400, "Enter a whole number", {"edit:cents": "many"}),
        (400, "cannot be made as they are", {"edit:order": "B-1"}),
    ]:
        typed = {"note": "</textarea>Mine.", **typed}
        refused = submit(ada, page, **typed)
        assert (refused.status, words in refused.text) == (status, True), typed
        assert refused.forms[None]["note"] == typed["note"]
    assert decided() == []

    assert "Rejected. You rejected" in submit(ada, refused, "reject", note="No\0.").text


def test_a_script_can_post_on_a_site_with_languages_and_strict_settings(
    ada, refund, client, settings, monkeypatch
):
    def after_a_failed_query(user, run):
        with suppress(DatabaseError), transaction.mark_for_rollback_on_error():
            raise DatabaseError
        return True

    monkeypatch.setitem(connections["default"].settings_dict, "ATOMIC_REQUESTS", True)
    settings.MIDDLEWARE = [
        *settings.MIDDLEWARE,
        "django.middleware.locale.LocaleMiddleware",
        "django.contrib.auth.middleware.LoginRequiredMiddleware",
    ]
    patterns = i18n_patterns(*site_with(path("accounts/login/", View.as_view())).urlpatterns)
    settings.ROOT_URLCONF = type("Urls", (), {"urlpatterns": patterns})
    approval = refund(Review(after_a_failed_query))
    url, fields = f"/de/d/approvals/{approval.pk}/", {"decision": "approve"}
    fields["digest"] = approval.digest

    with translation.override(None):  # The middleware leaves its language active.
        assert client.get(url)["Location"] == f"/accounts/login/?next={url}"
        assert client.post(url, fields).status_code == 403
        token = ada.open(url).forms[None]["csrfmiddlewaretoken"]
        answer = ada.client.post(url, fields, headers={"X-CSRFToken": token})

    assert (answer.status_code, answer["Location"], decided()) == (303, url, ["ada approve"])


def test_another_sites_post_cannot_even_fill_in_the_form(ada, refund):
    approval = refund()
    fields = {"decision": "approve", "digest": approval.digest, "note": "Planted."}

    answer = ada.client.post(address(approval), fields, headers={"Origin": "https://other.example"})

    assert (answer.status_code, b"Planted" in answer.content, decided()) == (403, False, [])


def test_careful_review_needs_a_note_and_keeps_its_score_to_itself(person):
    boss, approval = person("boss", "decide_approval"), asked(confidence=0.2)

    refused = decide(boss, approval)
    assert (refused.status, "Check this carefully" in refused.text) == (400, True)
    assert "score" not in refused.text
    assert "Approved." in submit(boss, refused, note="Checked.").text


def test_a_quorum_is_counted_without_the_others_names_or_notes(refund, person):
    approval = refund(Review(quorum=2, expires=3600))
    first, second, late = (person(name, "decide_approval") for name in ("kim", "lee", "max"))
    old_page = late.open(address(approval))

    after = decide(first, approval, note="Private.")
    assert "It has 1 of the 2 approvals that it needs. It expires on" in after.text
    assert ('value="approve"' in after.html, 'value="reject"' in after.html) == (False, True)
    others = [second.open(address(approval)), decide(second, approval)]
    others.append(refused := submit(late, old_page, note="Me too."))

    assert (refused.status, "It came too late. Approved." in refused.text) == (409, True)
    assert "What you typed Me too." in refused.text
    assert not any("Private" in page.text or "kim" in page.text for page in others)
    assert decided() == ["kim approve", "lee approve"]


@pytest.mark.parametrize("typed", [{}, {"decision": "reject"}, {"edit:content": "Hi"}])
def test_a_double_click_decides_once_even_after_the_workflow_has_gone_on(task, person, typed):
    def flow():
        review = Review(lambda user, run: user.username != "eve", editable=["content"])
        return durable_agent.approval("Hello", title="Greeting", review=review)

    kim, lee, eve = person("kim"), person("lee"), person("eve")
    approval = pending(started(task(WorkflowTask, flow).s()))
    page = kim.open(address(approval))

    submit(kim, page, note="Once.", **typed)
    drain()
    decisions = decided()
    again = submit(kim, page, note="Once.", next="/chat/", follow=False, **typed)

    assert (again.status, again.response["Location"], decided()) == (303, "/chat/", decisions)
    assert "What was asked Hello" in lee.open(address(approval)).text
    assert eve.open(address(approval)).status == 404


def test_a_double_click_passes_though_the_review_no_longer_names_the_user(ada, refund):
    page = ada.open(address(refund(Review(lambda user, run: not Decision.objects.exists()))))

    assert [submit(ada, page, follow=False).status for _ in range(2)] == [303, 303]
    assert decided() == ["ada approve"]


def test_next_leads_only_to_this_site(ada, refund):
    approval = refund()
    page = ada.open(address(approval), next="/chat/?id=7")
    assert "/chat/?id=7" in page.links
    assert submit(ada, page, follow=False).response["Location"] == "/chat/?id=7"

    for url in ("https://other.example/", "//other.example", "javascript:alert(1)", "/a\nb"):
        assert submit(ada, page, next=url, follow=False).response["Location"] == address(approval)
        assert ada.open(address(approval), next=url).links == set()


# Edits, and approvals that are closed


def test_an_edit_is_sent_and_the_old_version_leads_to_it(person):
    boss, approval = person("boss", "decide_approval"), asked("Hello")

    after = decide(boss, approval, **{"edit:reply.body": "Good day"})
    drain()

    assert "Approved." in after.text
    assert "Good day" in after.text
    old = boss.open(address(approval))
    assert "Replaced. There is a newer version. Open" in old.text
    assert old.links == {after.response.request["PATH_INFO"]}
    assert Approval.objects.get(state="approved").content["reply"]["body"] == "Good day"
    assert provider.count("deliver") == 1


def test_an_edit_that_changes_the_preview_is_read_again_before_going_back(ada, refund):
    approval = refund(Review("starter", editable=["cents"]), preview=lambda order, cents: cents)

    after = decide(ada, approval, next="/chat/", **{"edit:cents": "900"})

    assert "Your changes are saved, but not approved." in after.text
    assert submit(ada, after, follow=False).response["Location"] == "/chat/"


def test_an_edit_cannot_confirm_what_a_manager_must_approve(ada, refund):
    own = Review("starter", editable=["cents"])
    approval = refund(lambda order, cents: own if cents < 5000 else Review())

    after = decide(ada, approval, **{"edit:cents": "9000"})
    drain()

    assert "a newer version, which is for someone else to decide" in after.text
    assert (after.links, provider.count("refund")) == (set(), 0)


def test_an_error_in_the_new_versions_review_keeps_the_form(ada, refund):
    own, broken = Review("starter", editable=["cents"]), Review(lambda user, run: {}["secret"])
    approval = refund(lambda order, cents: own if cents < 5000 else broken)

    page = decide(ada, approval, note="Mine.", **{"edit:cents": "9000"})

    assert (page.status, "secret" in page.html, decided()) == (503, False, [])
    assert (page.forms[None]["note"], page.forms[None]["edit:cents"]) == ("Mine.", "9000")


def test_an_error_in_a_validator_is_not_quoted(ada, task):
    def pay(order: Annotated[str, AfterValidator(lambda order: {"A-17": order}[order[:4]])]): ...

    paying = task(SendTask, pay, review=Review("starter", editable=["order"]))
    approval = pending(started(paying.s("A-17"), by=ada.user))

    page = decide(ada, approval, **{"edit:order": "secret"})

    assert (page.status, "raised KeyError." in page.text, "'secr'" in page.text) == (
        400,
        True,
        False,
    )


def test_an_expired_a_withdrawn_and_an_erased_approval_say_so(ada, refund, person):
    expiring, cancelled = refund(Review("starter", expires=60)), refund()
    pages = [ada.open(address(one)) for one in (expiring, cancelled)]
    Approval.objects.filter(pk=expiring.pk).update(expires_at=expiring.created_at)
    durable_agent.cancel(cancelled.run)

    expired, withdrawn = (submit(ada, page, note="Mine.") for page in pages)
    assert "Expired. It was not approved by" in expired.text
    assert "Withdrawn." in withdrawn.text
    assert fresh(cancelled).void_because not in withdrawn.text
    for page in (expired, withdrawn):
        assert (page.status, page.forms, "Mine." in page.text) == (409, {}, True)

    advance(60)
    durable_agent.erase(cancelled.run)
    erased = ada.open(address(cancelled))
    assert ("has been erased" in erased.text, "A-17" in erased.text) == (True, False)
    assert person("eve").open(address(cancelled)).status == 404


def test_a_rejected_draft_leads_to_the_next_one(ada, task):
    def flow():
        for draft in ("First", "Second"):
            with suppress(Rejected):
                return durable_agent.approval(draft, title="<b>Reply</b>", review=CONFIRM)
        return None

    run = started(task(WorkflowTask, flow).s(), by=ada.user)
    decide(ada, first := pending(run), "reject", note="Shorter.")
    drain()

    page = ada.open(address(first))
    assert "<b>Reply</b> Rejected. Open the next request" in page.text
    assert page.links == {address(pending(run))}


def test_a_revision_does_not_show_the_old_content_to_its_new_reviewer(task, person):
    def flow(name):
        durable_agent.approval(f"For {name}", title="Letter", review=only(name))

    lee = person("lee")
    old = pending(started(task(WorkflowTask, flow).s("kim")))
    durable_agent.revise(old.run, "lee")
    assert lee.open(address(old)).status == 404
    drain()

    assert [lee.open(address(one)).status for one in (old, pending(old.run))] == [404, 200]


def test_a_deploy_does_not_show_a_closed_approval_to_the_reviewer_of_other_content(task, person):
    def deploy(*names):
        async def flow():
            asking = (
                durable_agent.aapproval(name, title="Letter", review=only(name)) for name in names
            )
            await asyncio.gather(*asking)

        return task(WorkflowTask, flow)

    kim, lee = person("kim"), person("lee")
    run = started(deploy("kim", "max").s())
    closed = run.approvals.earliest("id")
    durable_agent.approve(closed, user=kim.user, digest=closed.digest)
    drain()
    assert may_decide(fresh(closed), kim.user)

    deploy("lee", "max")
    assert lee.open(address(closed)).status == 404
