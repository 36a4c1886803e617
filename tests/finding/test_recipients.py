"""Identifiers that a run gains on its way: from a call's `about=`, and from `describe()`."""

import pytest

import durable_agent
from durable_agent import InvalidValue, Review, SendTask, StepTask, Unsupported, WorkflowTask
from durable_agent.models import Identifier, Operation, Run
from durable_agent.senders import EmailTask
from tests.admin.pages import list_url
from tests.conftest import on_postgresql
from tests.retention.conftest import NEW_KEY, traces
from tests.support.provider import provider
from tests.support.world import advance, approved, drain, fresh, pending, started


def about(identifier):
    return set(Run.objects.about(identifier))


def text(number: str, body: str = "Hello") -> None:
    provider.call("text", number)


def test_a_mail_concerns_all_its_recipients_before_it_leaves(database, mailing, configure):
    configure(ENCRYPTION_KEYS=[NEW_KEY])
    run = mailing('"Lovelace, Ada" <Ada@example.com>', ["bob@example.com"], ["cy@example.com"])
    mailing("other@example.com")

    for address in ("ada@example.com", "BOB@example.com", "Cy <cy@example.com>"):
        assert about(address) == {run}
    assert traces("example.com") == set()


@on_postgresql
def test_an_edit_shows_the_new_recipient_and_keeps_the_old_one_findable(database, task, root):
    texting = task(SendTask, text, about=lambda number: number, review=Review(editable=["number"]))
    run = started(texting.s("+15550100"))
    with pytest.raises(InvalidValue, match="the limit is 1,000"):
        approved(run, root.user, edits={"number": "1" * 1001})
    approved(run, root.user, edits={"number": "+15550199"})

    assert about("+15550100") == about("+15550199") == {run}
    listed = root.open(list_url(Operation)).text
    assert ("+15550100" in listed, "+15550199" in listed) == (False, True)
    assert provider.count("text") == 1


@on_postgresql
def test_a_run_that_shares_a_business_key_is_found_too(database, task):
    options = {"about": lambda number: [number], "key": lambda number: number, "review": None}
    texting = task(SendTask, text, **options)
    runs = {started(texting.s("+15550100")) for _ in range(2)}
    assert (about("+15550100"), provider.count("text")) == (runs, 1)


@on_postgresql
def test_a_wrong_about_holds_the_send_until_it_is_mended(database, task):
    run = started(task(SendTask, text, about=lambda number: 1.5, review=None).s("+15550100"))
    assert (run.state, provider.count("text")) == ("waiting", 0)
    assert "about= is a float" in run.detail

    task(SendTask, text, about=lambda number: None, review=None)
    advance(3600)
    assert (fresh(run).state, Identifier.objects.count()) == ("completed", 0)


@on_postgresql
def test_a_mail_task_that_takes_no_email_names_nobody(database, task):
    run = started(task(EmailTask, text, review=Review(), score=None, verify=None).s("+15550100"))
    assert (pending(run).state, Identifier.objects.count()) == ("pending", 0)


@on_postgresql
@pytest.mark.parametrize("kind", ["plain", "atomic", "async"])
def test_a_step_describes_its_run_and_what_stems_from_it_afterwards(database, task, echo, kind):
    def look_up():
        for _ in range(2):
            durable_agent.describe(title="Ticket 17", about=[17, "ada@example.com"])

    async def look_up_async():
        look_up()

    body = look_up_async if kind == "async" else look_up
    looking_up = task(StepTask, body, atomic=kind == "atomic")

    def answer():
        looking_up.call()
        durable_agent.parallel([echo.s(1)])
        durable_agent.start(echo.s(2))

    result = task(WorkflowTask, answer).delay()
    drain()
    run = Run.objects.get(result_id=result.id)
    assert (run.state, run.title, run.identifiers.count()) == ("completed", "Ticket 17", 3)
    assert len(about(17)) == 3


@on_postgresql
def test_describing_is_refused_outside_a_steps_body_and_as_an_option_of_a_call(database, task):
    def flow():
        durable_agent.describe(about=17)

    with pytest.raises(Unsupported, match="outside the body of a step"):
        flow()
    workflow = task(WorkflowTask, flow)
    assert "outside the body of a step" in started(workflow.s()).detail
    with pytest.raises(Unsupported, match="not an option of a call"):
        workflow.apply_async(about=17)
