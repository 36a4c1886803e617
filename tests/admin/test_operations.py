"""Finding an unknown outcome, reading its evidence, and settling it."""

import pytest

import durable_agent
from durable_agent import PaidTask
from durable_agent.models import Decision, Operation
from tests.admin.pages import everything_stored, list_url, url
from tests.conftest import on_sqlite
from tests.site.tasks import draft, main_job
from tests.support.world import advance, drain, fresh, started


@pytest.fixture
def operator(visitor):
    return visitor("resolve_operation", "view_payload")


def logged():
    return list(Decision.objects.filter(approval=None).values_list("username", "action"))


@pytest.mark.usefixtures("database")
def test_unknown_outcomes_are_one_click_away_also_after_a_cancel(operator, in_doubt):
    blocked, cancelled = in_doubt(), in_doubt()
    durable_agent.cancel(cancelled.run)

    everything = operator.open(list_url(Operation))

    assert "2 operations have an unknown outcome." in everything.text
    assert "?state__exact=unknown" in everything.links
    assert operator.open(list_url(Operation), state__exact="unknown").rows == [cancelled, blocked]
    assert operator.open(list_url(Operation), q=str(blocked.pk)).rows == [blocked]


@pytest.mark.usefixtures("database")
def test_the_page_holds_the_five_facts_the_verdict_and_the_payload(operator, in_doubt):
    operation = in_doubt()

    text = operator.open(url(operation)).text

    assert "Verdict: uncertain. Safe action: Ask again, wait, or ask a person." in text
    assert f"Operation {operation.pk} Payload hash {operation.payload_hash}" in text
    assert "Attempt 1 unknown TimeoutError" in text
    assert "scope and expiry None declared" in text
    assert "Distinct effects None is on record." in text
    assert "Repeat Only a person with resolve_operation, from 2" in text
    assert "Payload reply to ada@example.com" in text


@pytest.mark.usefixtures("database")
def test_happened_completes_the_run_with_no_second_send(operator, in_doubt, provider):
    operation = in_doubt()

    page = operator.do(operation, "happened", ref="m-7", result='"m-7"', note="In their log.")
    drain()

    assert (fresh(operation.run).result, provider.count("deliver")) == ("m-7", 1)
    assert "Verdict: healthy" in page.text
    assert "Distinct effects m-7" in page.text
    assert "In their log." in page.text
    assert url(operation, "happened") not in page.forms
    assert logged() == [("user1", "happened")]


@pytest.mark.usefixtures("database")
def test_a_resend_waits_until_the_attempt_has_settled(operator, in_doubt, provider):
    operation = in_doubt()

    early = operator.post(url(operation, "resend"), attempt=1, note="Not in their log.")
    assert (early.status, url(operation, "resend") in early.forms) == (409, False)
    assert "may still land until" in early.text
    assert "What you typed was not saved Not in their log." in early.text

    advance(200)
    assert "may still land until" not in operator.open(url(operation)).text
    operator.do(operation, "resend", note="Not in their log.")
    drain()
    assert (fresh(operation.run).state, provider.count("deliver")) == ("completed", 2)
    assert len(logged()) == 1


@on_sqlite
def test_abandoning_fails_the_run(database, operator, in_doubt):
    operation = in_doubt()

    operator.do(operation, "abandon", note="The customer rang.")
    drain()

    assert (fresh(operation).state, fresh(operation.run).state) == ("abandoned", "failed")
    assert logged() == [("user1", "abandon")]


@on_sqlite
@pytest.mark.parametrize(
    ("action", "typed", "finding"),
    [
        ("happened", {"ref": "m", "note": ""}, "needs a note"),
        ("resend", {"note": ""}, "needs a note"),
        ("abandon", {"note": ""}, "needs a note"),
        ("happened", {"ref": "", "note": "Seen."}, "has no id"),
        ("happened", {"ref": "m", "result": '"m-7', "note": "Seen."}, "is not JSON"),
        ("happened", {"ref": "m", "result": "[" * 100_000, "note": "Seen."}, "is not JSON"),
        ("happened", {"ref": "m", "result": "[1]", "note": "Seen."}, "does not fit its annotation"),
    ],
    ids=range(7),
)
def test_bad_input_is_explained_and_kept(database, operator, in_doubt, action, typed, finding):
    operation = in_doubt()
    advance(200)
    before = everything_stored()

    page = operator.do(operation, action, **typed)

    assert (page.status, everything_stored()) == (400, before)
    assert finding in page.text
    assert typed.items() <= page.forms[url(operation, action)].items()


@on_sqlite
def test_a_form_must_quote_an_attempt(database, operator, in_doubt):
    page = operator.do(in_doubt(), "abandon", attempt="", note="Seen.")

    assert (page.status, "does not say which attempt" in page.text) == (400, True)


@on_sqlite
def test_a_page_that_showed_an_earlier_attempt_resolves_nothing(
    database, operator, in_doubt, provider
):
    operation = in_doubt()
    advance(200)
    stale = operator.open(url(operation))
    provider.after("deliver", TimeoutError())
    operator.do(operation, "resend", note="Not there.")
    drain()
    advance(200)

    page = operator.press(stale, operation, "resend", note="Not there either.")
    drain()

    assert "attempt 2 was made after" in page.text
    assert (fresh(operation).state, provider.count("deliver")) == ("unknown", 2)


@on_sqlite
def test_a_note_survives_somebody_elses_resolution(database, operator, root, in_doubt):
    operation = in_doubt()
    stale = operator.open(url(operation))
    root.do(operation, "abandon", note="Mine.")

    page = operator.press(stale, operation, "happened", ref="m-9", note="Found it.")

    assert "What you typed was not saved m-9 Found it." in page.text


@on_sqlite
def test_a_cancelled_run_offers_no_resend(database, operator, in_doubt):
    operation = in_doubt()
    durable_agent.cancel(operation.run)

    page = operator.open(url(operation))
    assert url(operation, "resend") not in page.forms
    assert "Repeat Nobody: its run has ended." in page.text

    operator.press(page, operation, "happened", ref="m-1", note="It arrived.")
    assert fresh(operation).state == "done"


@pytest.mark.usefixtures("database")
def test_an_unusable_result_is_replaced_by_a_person(root, task, provider):
    def count(context: dict) -> int:
        provider.call("count")
        return "many"

    run = started(draft.s({"text": "Hi"}) | task(PaidTask, count).si({}))
    earlier, operation = run.operations.order_by("steps__position")
    assert run.reason == "unusable_result"
    assert url(earlier, "happened") not in root.open(url(earlier)).forms

    page = root.open(url(operation))
    assert {url(operation, "resend"), url(operation, "abandon")}.isdisjoint(page.forms)
    root.press(page, operation, "happened", result="3", note="Counted them.")
    drain()

    assert (fresh(run).result, provider.count("count")) == (3, 1)


@on_sqlite
def test_a_send_in_review_has_no_attempt_and_nothing_to_resolve(database, operator):
    operation = started(main_job()).operations.get(kind="send")

    page = operator.open(url(operation))

    assert "Attempts None was made." in page.text
    assert url(operation, "abandon") not in page.forms
