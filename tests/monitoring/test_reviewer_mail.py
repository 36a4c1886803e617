"""Whoever may decide an approval gets a mail with its link, and nobody else does."""

import re
import smtplib

import pytest
from django.contrib.auth.backends import BaseBackend
from django.contrib.auth.models import Group, Permission, User
from django.core import checks
from django.core.mail.backends import locmem
from django.urls import set_script_prefix

import durable_agent
from durable_agent import InvalidValue, Review, SendTask, WorkflowTask
from durable_agent.models import Activity, Notice
from durable_agent.sweeper import reviewers, sweeps
from tests.conftest import on_sqlite
from tests.site.tasks import main_job
from tests.support import tenants
from tests.support.world import advance, approved, drain, pending, started

SITE = "https://example.com"


@pytest.fixture
def told(database, configure, mailoutbox):
    """Lets time pass, and gives the names of those who were mailed since the last call."""

    def names(seconds=0):
        advance(seconds)
        mails = [mailoutbox.pop() for _ in list(mailoutbox)]
        return sorted(address.partition("@")[0] for one in mails for address in one.to)

    configure(SITE_URL=SITE)
    return names


@pytest.fixture
def refund(task):
    def refund(cents: int) -> None: ...

    return lambda **review: task(SendTask, refund, review=Review(**review)).s(1250)


def person(name, *, decides=True, **fields):
    user = User.objects.create(username=name, **{"email": f"{name}@example.com", **fields})
    if decides:
        user.user_permissions.add(Permission.objects.get(codename="decide_approval"))
    return user


def test_one_setting_mails_the_link_and_none_of_the_draft(told, configure, mailoutbox, client):
    ada = person("ada")
    started(main_job())
    assert (Notice.objects.count(), told()) == (0, [])

    configure(MAIL_REVIEWERS=True)
    approval = pending(started(main_job("Where is my card?")))
    sweeps.sweep()
    [mail] = mailoutbox
    assert (mail.to, mail.subject) == ([ada.email], "An approval waits for your decision")
    assert "card" not in mail.body
    [path] = re.findall(rf"^deliver: {SITE}(/durable/approvals/{approval.pk}/)$", mail.body, re.M)
    client.force_login(ada)
    assert "Where is my card?" in client.get(path).text
    assert (told(), told(3600), Notice.objects.count()) == (["ada"], [], 0)


@on_sqlite
def test_exactly_those_who_may_decide_are_mailed(told, refund, configure):
    group = Group.objects.create(name="managers")
    group.permissions.add(Permission.objects.get(codename="decide_approval"))
    group.user_set.add(person("grouped", decides=False), person("acme-twice"))
    person("root", decides=False, is_superuser=True)
    person("customer", decides=False)
    person("left", is_active=False)
    person("unreachable", email="")
    person("globex-manager")
    configure(VISIBLE=tenants.visible)
    job = refund(mail=True, exclude_starter=True)
    started(job, by=person("starter"), labels={"tenant": "acme"})
    assert told() == ["acme-twice", "grouped", "root"]


class OnCall(BaseBackend):
    def has_perm(self, user, perm, obj=None):
        return user.username == "oncall"

    def with_perm(self, perm, **_):
        return User.objects.filter(username="oncall")


@on_sqlite
def test_another_backend_can_name_the_holders(told, refund, settings):
    settings.AUTHENTICATION_BACKENDS = [f"{__name__}.OnCall"]
    person("oncall", decides=False)
    person("ada")
    started(refund(mail=True))
    assert told() == ["oncall"]


@on_sqlite
def test_a_customer_is_mailed_only_if_the_review_says_so(told, refund, configure):
    configure(MAIL_REVIEWERS=True)
    customer, _ = person("customer", decides=False), person("manager")
    for review in [{"who": "starter"}, {"who": lambda user, run: True}, {"mail": False}]:
        started(refund(**review), by=customer)
    assert told() == []
    started(refund(who="starter", mail=True), by=customer)
    assert told() == ["customer"]


@on_sqlite
def test_a_function_offers_candidates_and_an_error_delays_only_one_of_them(told, task):
    answers = {"ada": True, "bob": False}
    review = Review(lambda user, run: answers[user.username], mail=lambda run: User.objects.all())

    def plan() -> None:
        durable_agent.approval("A plan", title="Plan", review=review)

    for name in ("ada", "bob", "cy"):
        person(name)
    started(task(WorkflowTask, plan).s())
    assert told() == ["ada"]
    answers["cy"] = True
    assert told(10) == ["cy"]


@on_sqlite
def test_a_bad_address_is_retried_alone_and_ever_more_rarely(told, refund, monkeypatch):
    send, refused = locmem.EmailBackend.send_messages, []

    def send_messages(backend, messages):
        if messages[0].to == ["bad@example.com"] and len(refused) < 4:
            refused.append(1)
            raise smtplib.SMTPRecipientsRefused({})
        return send(backend, messages)

    monkeypatch.setattr(locmem.EmailBackend, "send_messages", send_messages)
    for name in ("ada", "bad", "cy"):
        person(name)
    started(refund(mail=True))
    assert [told(), told(4), told(8), told(16)] == [["ada", "cy"], [], [], []]
    assert (len(refused), told(4), told(32), told(3600)) == (4, [], ["bad"], [])


@on_sqlite
def test_a_burst_is_one_mail_of_what_still_waits_for_that_person(told, refund, mailoutbox):
    ada, bob, cy = person("ada"), person("bob"), person("cy")
    job = refund(mail=True, quorum=2)
    started(job)
    assert told() == ["ada", "bob", "cy"]

    waiting = [pending(started(job)) for _ in range(12)]
    voted, cancelled = started(job), started(job)
    expired = pending(started(refund(mail=True, expires=60)))
    assert told() == []
    approved(voted, ada)
    durable_agent.cancel(cancelled)
    cy.user_permissions.clear()
    advance(301)

    links = {one.to[0]: re.findall(r"approvals/(\d+)/", one.body) for one in mailoutbox}
    expected = [str(one.pk) for one in waiting]
    assert links == {ada.email: expected, bob.email: [*expected, str(pending(voted).pk)]}
    assert f"/{expired.pk}/" not in mailoutbox[0].body
    assert (len(mailoutbox), Notice.objects.count()) == (2, 0)


@on_sqlite
def test_an_edit_asks_the_others_again(told, refund):
    ada, _ = person("ada"), person("bob")
    run = started(refund(mail=True, quorum=2, editable=["cents"]))
    assert told() == ["ada", "bob"]
    approved(run, ada, edits={"cents": 1})
    assert told(301) == ["bob"]


@on_sqlite
def test_what_the_site_must_mend_shows_on_the_run(told, refund, configure, monkeypatch):
    monkeypatch.setattr(reviewers, "MAX_CANDIDATES", 1)
    person("ada")
    bob = person("bob")
    configure(SITE_URL=None)
    started(refund(mail=True))
    assert told() == []
    configure(SITE_URL=SITE)
    assert told(10) == []
    first, second = Activity.objects.filter(action="error").order_by("pk")
    assert ("no SITE_URL" in first.subject, "over 1 possible" in second.subject) == (True, True)
    bob.delete()
    assert told(20) == ["ada"]


@on_sqlite
def test_so_does_any_other_reason_why_nobody_is_mailed(told, refund):
    person("unreachable", email="")
    for mail, said in [
        (True, "no user who may decide it was found with an e-mail address"),
        (lambda run: run.labels["team"], "mail= of a review raised KeyError at test_reviewer_mail"),
        (lambda run: ["ada@example.com"], "Return a list or a queryset of users"),
        (lambda run: None, "Return a list or a queryset of users"),
    ]:
        run = started(refund(mail=mail))
        assert told() == []
        assert said in Activity.objects.get(run_id=run.pk, action="error").subject


@on_sqlite
def test_each_tenant_may_have_its_own_address(told, refund, configure, mailoutbox, request):
    configure(SITE_URL=lambda run: f"https://{run.labels['tenant']}.example.com/shop/")
    set_script_prefix("/shop/")
    request.addfinalizer(lambda: set_script_prefix("/"))
    person("ada")
    started(refund(mail=True), labels={"tenant": "acme"})
    sweeps.sweep()
    assert "https://acme.example.com/shop/durable/approvals/" in mailoutbox[0].body


@pytest.mark.parametrize(
    "options",
    [
        {"mail": True, "who": lambda user, run: True},
        {"mail": "ada@example.com"},
        {"slack": True},
        {"slack": ""},
        {"slack_content": "no"},
    ],
)
def test_a_review_refuses_what_it_could_not_honour(options):
    with pytest.raises(InvalidValue, match=next(iter(options))):
        Review(**options)


@pytest.mark.parametrize(
    ("values", "urls", "said"),
    [
        ({"MAIL_REVIEWERS": True}, None, "no SITE_URL"),
        ({"SITE_URL": SITE}, "durable_agent.monitoring.urls", 'include("durable_agent.urls")'),
        ({"SITE_URL": "example.com"}, None, "'SITE_URL'] cannot be called with a run"),
        ({"SITE_URL": SITE, "SLACK_BOT_TOKEN": "xoxb-1"}, None, "no SLACK_SIGNING_SECRET and no"),
        ({"SLACK_BOT_TOKEN": "xoxb-1\n"}, None, "'SLACK_BOT_TOKEN'] is a str."),
    ],
)
def test_a_system_check_names_what_is_missing(configure, settings, values, urls, said):
    configure(**values)
    settings.ROOT_URLCONF = urls or settings.ROOT_URLCONF
    [error] = checks.run_checks(tags=["durable_agent"])
    assert said in error.msg


def test_the_deploy_check_finds_a_review_that_cannot_be_told(refund):
    refund(mail=True)
    found = checks.run_checks(tags=["durable_agent"], include_deployment_checks=True)
    [warning] = [one for one in found if one.id == "durable_agent.W011" and "test." in one.msg]
    assert ("test.refund" in warning.msg, "SITE_URL" in warning.hint) == (True, True)


def test_nobody_is_mailed_about_a_held_approval_until_it_stands_again(told, refund, mailoutbox):
    person("ada")
    durable_agent.revise(started(refund(mail=True)))

    sweeps.sweep()
    assert mailoutbox == []
    drain()
    assert told() == ["ada"]
