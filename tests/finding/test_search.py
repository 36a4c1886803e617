"""The search box and the commands find a customer, and rows say whom they concern."""

from functools import partial

import pytest
from django.core import mail
from django.db.models import Q
from playwright.sync_api import expect
from pydantic import BaseModel

import durable_agent
from durable_agent import Review, SendTask, WorkflowTask
from durable_agent.models import Approval, Identifier, Operation, Run, Step
from durable_agent.reports import joins, search
from tests.admin.browser import PHONE, fits
from tests.admin.pages import MODELS, Page, app_index, list_url, url
from tests.admin.test_plans import multiply, scans
from tests.conftest import on_postgresql, on_sqlite, only_on_postgresql
from tests.retention.conftest import NEW_KEY, OLD_KEY
from tests.support.world import approved, drain, pending, started

ADA, BOB = "ada@example.com", "bob@example.com"
VIEWS = [f"view_{model._meta.model_name}" for model in MODELS]


def found(user, model, term):
    """The ids of the runs whose rows the search shows."""
    rows = user.open(list_url(model), q=term).rows
    return {row.pk if model is Run else row.run_id for row in rows}


@pytest.fixture
def texting(task):
    """A send with no review, whose answer is lost unless it is told what to return."""

    def text(number: str, ref: str | None = None) -> str:
        if ref is None:
            raise TimeoutError("No answer.")
        return ref

    return task(SendTask, text, about=lambda number: number, review=None, ref=str)


def test_every_list_finds_a_mail_by_each_thing_that_names_it(database, root, mailing, configure):
    configure(ENCRYPTION_KEYS=[NEW_KEY])
    run = approved(mailing(ADA, title="Refund for Ada", about="T-90210"), root.user)
    mailing(BOB)
    number, message_id = run.approvals.get().pk, mail.outbox[0].extra_headers["Message-ID"]

    for model in MODELS:
        for term in ("ADA@example.com", "t-90210", f"approval {number}", message_id):
            assert found(root, model, term) == {run.pk}, (model, term)
    for term in ("refund FOR ada", "#T-90210", number, f"#{number}", message_id[1:-1].upper()):
        assert found(root, Approval, term) == {run.pk}, term
    for term in ("ada", "Refund", "9" * 30, "<>", "#", "<" * 5_000):
        assert found(root, Run, term) == set(), term
    assert root.open(list_url(Approval), q=ADA, state="pending").rows == []


@on_postgresql
@pytest.mark.parametrize("few", [0, 200])
def test_a_term_that_is_several_things_finds_them_all(
    database, root, mailing, texting, monkeypatch, few
):
    monkeypatch.setattr(joins, "_FEW", few)
    reviewed = mailing(ADA)
    number = pending(reviewed).pk
    ticket = started(texting.s("1", "Msg_1"), about=[number, "team=cards"])
    by_ref = started(texting.s("2", str(number)), labels={"team": "cards"})

    for model in (Run, Step, Operation):
        assert found(root, model, number) == {reviewed.pk, ticket.pk, by_ref.pk}
        assert found(root, model, "team=cards") == {ticket.pk, by_ref.pk}
        assert found(root, model, "<msg_1>") == {ticket.pk}
    assert list(Run.objects.about(number)) == [ticket]


@on_sqlite
def test_a_recipient_finds_only_their_own_send_of_a_run(database, root, task, texting):
    def everyone():
        for number in [*range(12), 0]:
            texting(f"+1555010{number}", f"ref{number}")

    run = started(task(WorkflowTask, everyone).s(), about="campaign")
    page = root.open(list_url(Operation), q="+15550103")
    assert [one.effects for one in page.rows] == [["ref3"]]
    assert "+15550103, campaign" in page.text
    assert len(root.open(list_url(Operation), q="campaign").rows) == 13
    assert "campaign, +15550100, +15550101 and more" in root.open(list_url(Run)).text
    assert root.open(url(run)).text.count("+15550100") == 1


@on_sqlite
def test_without_view_payload_nothing_shows_or_confirms_a_customer(
    database, visitor, texting, manage
):
    run = started(texting.s(ADA), title="Refund for Lovelace", about=BOB)
    user = visitor(*VIEWS, "resolve_operation", "cancel_run")
    call = run.operations.get()
    pages = [user.open(one) for one in [*map(list_url, MODELS), url(run), url(call), app_index()]]
    pages.append(user.open(url(run, "export")))
    for row, action in [(run, "cancel"), (call, "resend"), (call, "happened")]:
        asked = user.post(list_url(type(row)), action=action, _selected_action=row.pk)
        pages.append(Page(user.client.get(asked.response.url)))
    assert {page.status for page in pages} == {200}
    shown = [page.html for page in pages]
    for command in (["list"], ["list", "operations"], ["show", str(run.pk)]):
        ran = manage(*command, "--json", "--user", user.user.username)
        assert str(run.pk) in ran.out
        shown.append(ran.out)

    assert [word for word in (ADA, BOB, "Lovelace") if word in "".join(shown)] == []
    for model in MODELS:
        assert [found(user, model, term) for term in (ADA, BOB, run.title)] == [set()] * 3
    assert "view_payload" in manage("list", "--about", ADA, "--user", user.user.username).err


@on_sqlite
def test_a_reviewer_finds_only_the_approvals_that_they_may_read(
    database, visitor, task, monkeypatch
):
    user = visitor("decide_approval")

    def notice() -> None:
        """Never called."""

    def ask(name, review, **options):
        sending = task(SendTask, notice, name=f"test.{name}", review=review)
        return started(sending.s(), about=ADA, **options).pk

    ask("by_others", Review(who="durable_agent.erase_run"))
    ask("own", Review(exclude_starter=True), by=user.user)
    ask("by_nobody", Review(who=lambda user, run: False))
    theirs = {ask("usual", Review()), ask("chosen", Review(who=lambda user, run: True))}

    assert found(user, Approval, ADA) == theirs
    assert user.open(list_url(Approval)).text.count(ADA) == 1
    monkeypatch.setattr(search, "MAX_ASKED", 1)
    assert "Only the newest 1 matches" in user.open(list_url(Approval), q=ADA).text


@on_postgresql
def test_a_tenant_finds_only_its_own_customers(database, root, mailing, configure, manage):
    own, other = (mailing(ADA, labels={"tenant": tenant}) for tenant in "ab")
    configure(VISIBLE=lambda user: Q(labels__tenant="a"))
    for model in (Run, Operation, Approval):
        assert found(root, model, ADA) == {own.pk}
        assert found(root, model, f"#{pending(other).pk}") == set()
    listed = manage("list", "--about", ADA, "--json", "--user", root.user.username).json
    assert [one["id"] for one in listed["runs"]] == [str(own.pk)]


@on_sqlite
def test_a_process_that_lacks_a_key_says_so(database, root, echo, configure, manage):
    configure(ENCRYPTION_KEYS=[OLD_KEY])
    run = started(echo.s(1), key="k", title="For Ada", about=ADA)
    configure(ENCRYPTION_KEYS=[NEW_KEY])

    assert "so it cannot search them" in root.open(list_url(Run), q=ADA).text
    assert found(root, Run, "k") == {run.pk}
    refused = manage("list", "--about", ADA)
    assert (refused.code, "so it cannot search them" in refused.err) == (2, True)


@on_sqlite
def test_the_commands_describe_find_and_show_runs(database, task, manage, file, mailing):
    class Ticket(BaseModel):
        id: int
        phone: str | None = None

    def answer(ticket: Ticket) -> None:
        """Does nothing."""

    task(durable_agent.StepTask, answer)
    tickets = file(f"id,email,phone\n17,{ADA},\n18,{BOB},+15550100\n")
    start = partial(manage, "start", "test.answer", "--each", tickets)
    assert "needs the field 'mail'" in start("--about", "{mail}").err
    start("--title", "Ticket {id}", *(f"--about={{{name}}}" for name in ("id", "email", "phone")))
    sent = mailing(ADA)

    runs = manage("list", "--about", ADA.upper(), "--json").json["runs"]
    assert [(one["title"], one["about"]) for one in runs] == [
        ("send_email", [ADA]),
        ("Ticket 17", ["17", ADA]),
    ]
    assert "title Ticket 17 chain answer about 17, ada@" in manage("show", runs[1]["id"]).words
    assert manage("list", "--about", "17", "--about", "+15550100", "--json").json["total"] == 2
    assert f"about {ADA}" in manage("list", "approvals", "--search", f"#{pending(sent).pk}").out
    assert ADA in manage("cancel", "--about", ADA, "--dry-run").out
    assert "is blank" in manage("cancel", "--about", "", "--yes").err


@only_on_postgresql
def test_the_search_reads_no_whole_table(database, root, mailing, configure):
    configure(ENCRYPTION_KEYS=[NEW_KEY, OLD_KEY])
    run = approved(mailing(ADA, title="For Ada", about=17), root.user)
    call = run.operations.get()
    multiply(run, due_at="NULL", result_id="n")
    nth = "(SELECT array_agg(id) FROM durable_agent_{})[n]".format
    multiply(call, run_id=nth("run"))
    multiply(call.observations.get(), ref="'ref' || n", operation_id=nth("operation"))
    multiply(Identifier.objects.get(kind="about"), digest="md5(n::text)", run_id=nth("run"))

    for model in (Run, Operation):
        searching = partial(root.open, list_url(model), q=17)
        assert "Seq Scan" not in scans(searching, "run") | scans(searching, "operation")
        for table, index in [("identifier", "digest"), ("observation", "ref")]:
            used = scans(searching, table)
            assert (f"durable_{table}_{index}" in used, "Seq Scan" in used) == (True, False)


@pytest.mark.slow
def test_an_operator_finds_a_customer_and_settles_their_sends(browse, admin_user, texting, mailing):
    for number in range(3):
        durable_agent.start(texting.s(f"+1555010{number}"), title=f"Reminder; <{number}>, 1")
    drain()
    approved(mailing(ADA, about=90210), admin_user)

    page = browse(admin_user, list_url(Approval))
    page.locator("#searchbar").fill("ADA@example.com")
    page.keyboard.press("Enter")
    expect(page.locator("#result_list tbody tr")).to_contain_text([f"{ADA}, 90210"])

    page.goto(app_index())
    expect(page.locator(".da-waits li").first).to_contain_text("+15550100")

    page.goto(list_url(Operation) + "?state__exact=unknown")
    each = [f"+1555010{number} · Reminder; <{number}>, 1" for number in range(3)]
    expect(page.locator("#result_list tbody tr")).to_contain_text(each[::-1])
    page.locator("#action-toggle").check()
    page.locator("select[name=action]").select_option("happened")
    page.locator("button[name=index]").click()
    header, *lines = page.get_by_label("Or paste the records").input_value().splitlines()
    assert [one in line for one, line in zip(each, lines, strict=True)] == [True] * 3
    filled = [f"{line}sms_{number}" for number, line in enumerate(lines)]
    page.get_by_label("Or paste the records").fill("\n".join([header, *filled]))
    page.get_by_label("What you found").fill("The provider's log has them.")
    page.locator("#content form button").first.click()
    expect(page.locator(".da-table tbody tr")).to_contain_text(each)
    page.get_by_role("button", name="Resolve 3 operations").click()

    phone = browse(admin_user, list_url(Run) + "?q=SMS_1", width=PHONE)
    expect(phone.locator("#result_list tbody tr")).to_contain_text(["Reminder; <1>"])
    assert fits(phone)


@on_sqlite
def test_links_between_runs_have_titles_only_with_view_payload(database, root, visitor, task, echo):
    def top():
        durable_agent.start(echo.s(1), title="For Bob")

    origin = started(task(WorkflowTask, top).s(), title="For Ada")
    other, viewer = Run.objects.get(origin_id=origin.pk), visitor(*VIEWS)
    for row, title in [(origin, "For Bob"), (origin.steps.get(), "For Bob"), (other, "For Ada")]:
        assert title in root.open(url(row)).text
        assert title not in viewer.open(url(row)).html
