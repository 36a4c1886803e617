"""An action is taken on the state that the person saw, or not at all."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connections
from playwright.sync_api import expect

import durable_agent
from durable_agent import (
    Budget,
    Found,
    PaidTask,
    SendTask,
    StepTask,
    WorkflowTask,
    sleep,
    wait_for,
)
from durable_agent.models import BudgetUsage, Run
from durable_agent.store import claims, pauses
from tests.admin.browser import PHONE, fits
from tests.admin.pages import Page, app_index, everything_stored, list_url, logged, url
from tests.admin.test_bulk import choose, confirm, upload
from tests.admin.test_overview import switch
from tests.commands import flows
from tests.conftest import on_sqlite, only_on_postgresql
from tests.site.tasks import gather, main_job
from tests.support.races import race
from tests.support.world import advance, approved, drain, fresh, started

pytestmark = pytest.mark.usefixtures("database")

DAYS = 3 * 86_400


@pytest.fixture
def reminder(task):
    """A run in the first of two equal sleeps, after which it sends."""

    def remind() -> str:
        sleep(DAYS)
        sleep(DAYS)
        return flows.post({})

    return started(task(WorkflowTask, remind).s())


@pytest.fixture
def paying(task):
    """A run that its budget has blocked."""

    def think() -> None: ...

    return started(task(PaidTask, think).s(), budget=Budget(calls=0))


def refusal(visitor, page, row, action, **typed):
    """The text of the page that refuses this form, which must have changed nothing."""
    before = everything_stored()
    answer = visitor.press(page, row, action, **typed)
    assert (answer.status, everything_stored()) == (409, before)
    assert "This request changed nothing, because" in answer.text
    return answer.text


def test_a_second_resume_does_not_end_the_next_sleep(root, reminder, provider):
    page = root.open(url(reminder))
    root.press(page, reminder, "resume")
    drain()

    assert "You have done that already" in root.press(page, reminder, "resume").text
    drain()
    assert provider.count("post") == 0

    root.do(reminder, "resume")
    drain()
    assert provider.count("post") == 1


def test_a_sleep_that_ended_by_itself_is_not_the_next_one(root, reminder):
    page = root.open(url(reminder))
    advance(DAYS)
    assert "has gone on from where it stood" in refusal(root, page, reminder, "resume")


@on_sqlite
def test_a_countdown_is_not_the_sleep_after_it(root):
    run = started(flows.doze.s([DAYS]).set(countdown=60))
    page = root.open(url(run))
    advance(61)
    refusal(root, page, run, "resume")


@on_sqlite
def test_one_wait_for_a_retry_is_not_the_next(root, task):
    def fetch() -> None:
        raise ConnectionError

    run = started(task(StepTask, fetch).s())
    page = root.open(url(run))
    advance(60)
    assert fresh(run).reason == run.reason == "retry"
    refusal(root, page, run, "resume")


@pytest.mark.parametrize("action", ["resume", "cancel"])
@pytest.mark.parametrize("is_checking", [False, True])
@on_sqlite
def test_a_held_run_that_checks_again_stands_where_it_stood(root, task, action, is_checking):
    def pay() -> None: ...

    run = started(task(SendTask, pay, review=None, verify=lambda: False).s())
    page = root.open(url(run))
    advance(16)
    assert (fresh(run).reason, fresh(run).queued_at > run.queued_at) == ("held", True)
    if is_checking:
        Run.objects.update(state="queued", reason="")
        claims.claim(run_id=run.pk)

    assert root.press(page, run, action).status == 200
    assert (fresh(run).state == "cancelled") == (action == "cancel")


@pytest.mark.parametrize("is_asleep", [False, True])
def test_a_run_that_merely_made_progress_can_be_cancelled(root, is_asleep):
    run = durable_agent.start(gather.s("Hi") | flows.doze.si([5, 5, 5]))
    if is_asleep:
        drain()
    page, asked = root.open(url(run)), choose(root, list_url(Run), "cancel")
    durable_agent.notify(run, "news")
    advance(6)

    if is_asleep:
        root.press(page, run, "cancel")
    else:
        confirm(root, asked)
    assert fresh(run).state == "cancelled"


@on_sqlite
def test_an_error_in_an_option_is_shown_and_refuses_no_cancel(root, task):
    def pay() -> None: ...

    paying = task(SendTask, pay, review=None, ref=lambda answer: answer["id"])
    run = durable_agent.start(paying.s() | flows.doze.si([DAYS]))
    page = root.open(url(run))
    drain()

    answer = root.press(page, run, "cancel")

    assert fresh(run).state == "cancelled"
    assert "Error in the site's code: ref= of test.pay raised TypeError" in answer.text


@on_sqlite
def test_a_run_whose_answer_has_come_is_not_cancelled_unseen(root, reviewer):
    unpaid = started(flows.listen.s() | flows.doze.si([DAYS]))
    in_review = started(main_job() | flows.doze.si([DAYS]))
    pages = [root.open(url(run)) for run in (unpaid, in_review)]
    asked = choose(root, list_url(Run), "cancel")
    durable_agent.notify(unpaid, "reply")
    assert "was sent an event" in refusal(root, pages[0], unpaid, "cancel")
    approved(in_review, reviewer)

    assert "somebody decided" in refusal(root, pages[1], in_review, "cancel")
    assert "Cancelled 0 runs" in confirm(root, asked).text


@on_sqlite
def test_a_run_that_a_colleague_has_resumed_is_not_cancelled_unseen(root, reminder, staff):
    page = root.open(url(reminder))
    durable_agent.resume(reminder, user=staff("bo", "resume_run"))
    assert "bo resumed the run" in refusal(root, page, reminder, "cancel")


@on_sqlite
def test_an_event_does_not_answer_the_wait_after_one_that_timed_out(root, task):
    def ask_twice() -> object:
        try:
            return wait_for("reply", 60)
        except TimeoutError:
            return wait_for("reply")

    run = started(task(WorkflowTask, ask_twice).s())
    page = root.open(url(run))
    advance(61)
    assert 'not saved "Yes"' in refusal(root, page, run, "notify", data='"Yes"')


@on_sqlite
def test_results_that_nobody_saw_are_not_erased(root):
    run = started(gather.s("Hi"))
    page = root.open(url(run))
    durable_agent.revise(run, "Bye")
    drain()
    assert "a program revised the run" in refusal(root, page, run, "erase")


@on_sqlite
def test_a_refused_revision_keeps_its_note_though_its_form_is_gone(root):
    run = started(flows.post.s({}) | flows.doze.si([DAYS]))
    page = root.open(url(run))
    durable_agent.cancel(run)
    assert "not saved They asked." in refusal(root, page, run, "revise", note="They asked.")


def test_a_budget_that_a_colleague_has_set_is_not_overwritten(root, paying):
    page = root.open(url(paying))
    durable_agent.set_budget(paying, Budget(calls=50))
    assert "not saved Paid calls: 7" in refusal(root, page, paying, "budget", calls="7")


@on_sqlite
def test_spending_does_not_outdate_the_form_of_a_budget(root, task):
    def think() -> None: ...

    paid = task(PaidTask, think)
    run = started(flows.doze.s([5]) | paid.si() | flows.doze.si([DAYS]), budget=Budget(calls=5))
    page = root.open(url(run))
    advance(6)
    root.press(page, run, "budget", calls="7")
    assert BudgetUsage.objects.values_list("calls", "max_calls").get() == (1, 7)


def test_two_people_do_not_each_undo_one_of_two_effects(root, task, provider):
    def pay() -> str:
        return "charge-1"

    def undo(charge: str) -> None:
        provider.call("undo", charge)

    undoing = task(SendTask, undo, review=None)
    call = started(
        task(SendTask, pay, review=None, ref=str, compensate=undoing).s()
    ).operations.get()
    before_the_duplicate = root.open(url(call))
    durable_agent.observe(call.id, Found("charge-2"))
    assert "new evidence" in refusal(root, before_the_duplicate, call, "compensate", note="Wrong.")

    page = root.open(url(call))
    root.press(page, call, "compensate", effect="charge-1", note="Twice.")
    text = refusal(root, page, call, "compensate", effect="charge-2", note="A duplicate.")
    drain()
    assert ("not saved A duplicate." in text, provider.count("undo")) == (True, 1)


@on_sqlite
def test_a_resolution_that_a_colleague_has_made_is_not_overruled_unseen(root, task, provider):
    def pay() -> None:
        provider.call("pay")

    provider.after("pay", TimeoutError())
    run = started(task(SendTask, pay, review=None, key=lambda: "order-1").s())
    advance(3_600)
    call = run.operations.get()
    page = root.open(url(call))
    asked = upload(root, f"operation,resolution\n{call.pk},resend")
    durable_agent.resolve(call, attempt=1, user=root.user, note="Cannot tell.", abandon=True)

    assert "not saved Not there." in refusal(root, page, call, "resend", note="Not there.")
    assert "Resolved 0 operations" in confirm(root, asked).text
    assert fresh(call).held_key


@on_sqlite
def test_a_form_that_quotes_nothing_is_refused(root, reminder):
    page = root.open(url(reminder))
    for quote in ("", "reason=timer", "\0=%"):
        assert "does not say what was shown" in refusal(root, page, reminder, "resume", seen=quote)
    for quote in ("", "switch=x", f"switch={'9' * 5_000}"):
        root.post(switch("pause"), channel="mail", seen=quote)
    assert pauses.paused() == {}


def flip(visitor, page, verb, name):
    form = {**page.forms[switch(verb)], "channel": name}
    return Page(visitor.client.post(switch(verb), form, follow=True)).text


@pytest.mark.parametrize(("lifted", "paused"), [("mail", "mail"), ("*", "sms")])
def test_an_unpause_does_not_lift_a_pause_that_came_later(root, lifted, paused):
    durable_agent.pause(lifted)
    page = root.open(app_index())
    durable_agent.pause(paused)

    assert f"a program paused {paused} after" in flip(root, page, "unpause", lifted)
    assert set(pauses.paused()) == {lifted, paused}


@on_sqlite
def test_a_pause_is_refused_only_for_a_persons_word_on_that_channel(root):
    page = root.open(app_index())
    durable_agent.pause("sms", user=root.user)
    durable_agent.unpause("sms", user=root.user)
    durable_agent.pause("mail")
    durable_agent.unpause("mail")

    assert "admin unpaused sms after" in flip(root, page, "pause", "sms")
    flip(root, page, "pause", "mail")
    flip(root, page, "pause", "*")
    assert set(pauses.paused()) == {"mail", "*"}


def sending(visitor, page, address, **typed):
    """Opens the page now, and gives a function that sends its form."""
    form = {**visitor.open(page).forms[address], **typed}
    return lambda: visitor.client.post(address, form).status_code


@pytest.mark.parametrize(
    "actions", [("resume", "resume"), ("resume", "cancel"), ("cancel", "resume")]
)
@only_on_postgresql
def test_of_two_posts_at_once_only_the_first_acts(visitor, reminder, actions):
    first, second = (
        sending(visitor(f"{one}_run"), url(reminder), url(reminder, one)) for one in actions
    )

    won, lost = race(first, second, after="INSERT durable_agent_activity")

    assert (won.result(), lost.result()) == (302, 409)
    assert logged() == [("user1", actions[0], str(reminder.pk))]


@only_on_postgresql
def test_of_two_budgets_at_once_only_the_first_is_set(visitor, paying):
    posts = [
        sending(visitor("set_budget"), url(paying), url(paying, "budget"), calls=n) for n in (3, 9)
    ]
    won, lost = race(*posts, after="UPDATE durable_agent_purse SET")
    assert (won.result(), lost.result(), BudgetUsage.objects.get().max_calls) == (302, 409, 3)


@only_on_postgresql
def test_an_unpause_waits_for_a_pause_that_is_being_made(root):
    durable_agent.pause()
    unpause = sending(root, app_index(), switch("unpause"))
    race(lambda: durable_agent.pause("sms"), unpause, after="INSERT durable_agent_activity")
    assert set(pauses.paused()) == {"*", "sms"}


@on_sqlite
def test_a_double_click_on_resume_ends_one_sleep(reminder, browse, admin_user, provider):
    def work():
        """In another thread, as a workflow would take Playwright's event loop for its own."""
        with ThreadPoolExecutor(1) as worker:
            worker.submit(drain).result()
            worker.submit(connections.close_all)

    page, posts = browse(admin_user, url(reminder), width=PHONE), []
    page.route("**/resume/", lambda route: posts.append(route))
    box = page.get_by_role("button", name="Go on now").bounding_box()

    def click():
        with page.expect_request("**/resume/"):
            page.mouse.click(box["x"] + 9, box["y"] + 9)
        while not posts:
            page.wait_for_timeout(10)
        return posts.pop()

    # The server takes the first click and a worker goes on, before its answer reaches the browser.
    assert click().fetch(max_redirects=0).status == 302
    work()
    click().continue_()

    expect(page.locator(".messagelist")).to_contain_text("You have done that already")
    assert fits(page)
    work()
    assert (fresh(reminder).reason, provider.count("post")) == ("timer", 0)
