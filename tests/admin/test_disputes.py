"""Disputes, compensation, shared operations and outages."""

import pytest

import durable_agent
from durable_agent import Found, KeyConflict, ProviderKey, Review, SendTask
from durable_agent.models import Operation, Receipt, Run
from tests.admin.pages import app_index, everything_stored, list_url, url
from tests.admin.test_needs import a_worker
from tests.conftest import on_sqlite
from tests.support.provider import provider
from tests.support.world import advance, approved, drain, fresh, started

pytestmark = pytest.mark.usefixtures("database")

MARKUP = '<script>"x"</script>'


def pay(amount: int = 1) -> str:
    return f"charge-{provider.call('pay')}"


def undo(charge: str):
    provider.call("undo", charge)


@pytest.fixture
def send(task):
    return lambda **options: task(SendTask, pay, **{"review": None, "ref": str, **options})


@pytest.fixture
def twice(send, task):
    provider.after("pay", TimeoutError())
    both = [Found("charge-1", "charge-1"), Found(MARKUP)]
    paying = send(
        lookup=lambda: both, compensate=task(SendTask, undo), provider_key=ProviderKey(MARKUP, 999)
    )
    return started(paying.s()).operations.get()


def offered(page, operation):
    actions = ("happened", "resend", "abandon", "compensate")
    return [action for action in actions if url(operation, action) in page.forms]


def test_disputes_are_one_click_away_also_after_the_run_has_ended(root, send, twice):
    started(send().s())
    late = durable_agent.observe(started(send().s()).operations.get().id, Found("charge-9"))
    wrong = started(send(outcome=lambda charge: False).s()).operations.get()

    page = root.open(list_url(Operation))

    assert ("3 operations are disputed." in page.text, "?dispute=any" in page.links) == (True, True)
    assert root.open(list_url(Operation), dispute="any").rows == [wrong, late, twice]
    assert root.open(list_url(Operation), dispute="wrong_outcome").rows == [wrong]
    assert "still needs a person. Resolve the duplicate" in root.open(url(late.run)).text


def test_a_duplicate_is_compensated_and_the_other_effect_stays(root, twice, reviewer):
    run_page, page = root.open(url(twice.run)), root.open(url(twice))
    assert "naming the effect that stays. Resolve the duplicate" in run_page.text
    assert url(twice.run, "resume") not in run_page.forms
    assert offered(page, twice) == ["happened", "compensate"]
    assert f"{MARKUP} Reported by its lookup." in page.text
    assert f"Key: {MARKUP}, until" in page.text
    assert MARKUP not in page.html

    after = root.press(page, twice, "compensate", note="Twice.")
    assert "done that already" in root.press(page, twice, "compensate", note="Twice.").text
    undoing = Run.objects.exclude(pk=twice.run_id).get()
    assert (url(undoing) in after.links, twice.decisions.count()) == (True, 1)
    assert after.forms[url(twice, "compensate")]["effect"] == "charge-1"
    drain()
    approved(undoing, reviewer)

    done = root.do(twice, "happened", ref="charge-1", note="The first stays.")
    drain()
    assert (fresh(twice.run).result, provider.received["undo"]) == ("charge-1", [MARKUP])
    assert "A person has accepted its effects" in done.text


@on_sqlite
def test_compensating_needs_the_permission_and_an_effect_on_record(visitor, root, twice):
    reader, undoer = visitor("resolve_operation"), visitor("compensate_operation")
    assert offered(reader.open(url(twice)), twice) == ["happened"]
    assert offered(undoer.open(url(twice)), twice) == ["compensate"]
    before = everything_stored()

    assert reader.post(url(twice, "compensate"), effect="charge-1", note="x").status == 403
    assert root.do(twice, "compensate", effect="charge-9", note="x").status == 409
    long = root.do(twice, "compensate", note="x" * 20_000)
    assert (long.status, len(long.forms[url(twice, "compensate")]["note"])) == (400, 20_000)
    assert everything_stored() == before


@on_sqlite
def test_an_effect_with_no_id_cannot_be_compensated(root, send, task):
    operation = started(send(ref=None, compensate=task(SendTask, undo)).s()).operations.get()

    page = root.open(url(operation))

    assert offered(page, operation) == []
    assert "once the provider's id for an effect is on record" in page.text


@on_sqlite
def test_a_wrong_outcome_can_only_be_accepted(root, send):
    run = started(send(outcome=lambda charge: False).s())
    operation = run.operations.get()
    assert "cancel the run. Check the outcome" in root.open(url(run)).text
    assert offered(root.open(url(operation)), operation) == ["happened"]

    root.do(operation, "happened", note="It will do.")
    drain()
    assert fresh(run).result == "charge-1"


@on_sqlite
def test_a_providers_key_conflict_is_resolved_like_an_unknown(root, send):
    provider.before("pay", KeyConflict())
    operation = started(send().s()).operations.get()
    advance(200)

    text = root.open(url(operation.run)).text
    assert ("Resolve the operation" in text, "holds the key" in text) == (True, False)
    assert offered(root.open(url(operation)), operation) == ["happened", "resend", "abandon"]


@on_sqlite
@pytest.mark.parametrize(("amount", "reason"), [(1, "same_key"), (2, "key_conflict")])
def test_a_run_stopped_at_a_key_links_to_its_holder(root, visitor, send, amount, reason):
    paying = send(key=lambda: "order:1", review=Review())
    holder, run = started(paying.s(1)), started(paying.s(amount))
    operation = holder.operations.get()

    page = root.open(url(run))
    assert (run.reason, "Open the run that holds the key" in page.text) == (reason, True)
    assert {url(holder), url(operation)} <= page.links
    assert url(run, "resume") not in page.forms
    assert url(run) in root.open(url(operation)).links
    assert url(operation) not in visitor("view_run").open(url(run)).links
    assert str(run.pk) not in visitor("view_operation").open(url(operation)).html


@on_sqlite
def test_a_conflict_does_not_offer_the_holders_resolution_as_its_own_way_out(root, send):
    provider.after("pay", TimeoutError())
    paying = send(key=lambda: "order:1")
    _, same, other = (started(paying.s(amount)) for amount in (1, 1, 2))

    assert "Resolve the operation" in root.open(url(same)).text
    assert "Resolve the operation" not in root.open(url(other)).text


@on_sqlite
def test_a_cancelled_runs_key_is_freed_for_the_run_that_waits(root, send):
    provider.before("pay", TimeoutError())
    paying = send(key=lambda: "order:1")
    first, second = started(paying.s()), started(paying.s())
    durable_agent.cancel(first)
    advance(200)

    page = root.do(first.operations.get(), "resend", note="Not in their log.")
    advance(0)

    assert "Its business key is free." in page.text
    assert fresh(second).result == "charge-1"


@on_sqlite
def test_a_key_that_an_abandoned_operation_keeps_is_freed_from_the_blocked_runs_page(root, send):
    provider.before("pay", TimeoutError())
    paying = send(key=lambda: "order:1")
    operation = started(paying.s()).operations.get()
    root.do(operation, "abandon", note="No time to look.")
    advance(200)
    blocked = started(paying.s())

    assert "Resolve the operation" in root.open(url(blocked)).text
    page = root.open(url(operation))
    assert offered(page, operation) == ["happened", "resend"]
    assert "It did not happen. Free its business key." in page.text

    root.press(page, operation, "resend", note="Not in their log.")
    advance(0)
    assert fresh(blocked).result == "charge-1"


@on_sqlite
def test_an_observation_has_a_receipt_page(root, twice):
    first, _ = root.open(list_url(Receipt), kind__exact="observation").rows[::-1]

    text = root.open(url(first)).text

    assert "chain of receipts verifies" in text
    assert "source lookup" in text


@on_sqlite
def test_the_banner_explains_an_outage_but_not_a_persons_pause(root, send):
    provider.after("pay", *[TimeoutError()] * 5)
    for _ in range(6):
        started(send(channel="cards").s())

    assert "Nobody needs to act" not in root.open(app_index()).text  # Nothing is alive to probe.
    a_worker()
    text = root.open(app_index()).text
    assert "cards holds its calls until its provider answers again" in text
    assert "Nobody needs to act" in text

    durable_agent.pause("cards")
    assert "Nobody needs to act" not in root.open(app_index()).text
