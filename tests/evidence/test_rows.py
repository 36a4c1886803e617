"""`verify` and the pages hold the rows against the receipts."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import count

import pytest
from django.db import connections, transaction
from django.db.models import F, Value
from django.db.models.functions import Replace
from django.test import Client
from django.test.utils import CaptureQueriesContext

import durable_agent
from durable_agent import Found, NotSent, PaidTask, ProviderKey, Review, SendTask, WorkflowTask, db
from durable_agent.models import (
    Approval,
    Attempt,
    Decision,
    Observation,
    Operation,
    Payload,
    Receipt,
    Run,
)
from durable_agent.templatetags import durable_receipts
from tests.admin.pages import Visitor, url
from tests.commands.flows import keep_values_in
from tests.conftest import on_sqlite
from tests.support.provider import provider
from tests.support.races import closing_connections
from tests.support.world import advance, approved, drain, fresh, pending, started

pytestmark = pytest.mark.usefixtures("database")


def refund(amount: int, trace: str) -> str:
    return f"re_{provider.call('refund', amount)}"


@pytest.fixture
def send(task):
    def start(amount=5, trace="t1", **options):
        options = {
            "ref": str,
            "volatile": ["trace"],
            "review": Review(editable=["amount"]),
            "preview": lambda amount: f"{amount} EUR",
            **options,
        }
        return started(task(SendTask, refund, **options).s(amount, trace))

    return start


@pytest.fixture
def eventful(send, reviewer, staff):
    """Edited, approved, in doubt, sent again by order, and then seen to have happened twice."""
    provider.after("refund", TimeoutError())
    boss = staff("boss@example.com", "decide_approval")
    run = approved(send(4), boss, edits={"amount": 5}, note="Checked.")
    advance(1000)
    operation = run.operations.get()
    durable_agent.resolve(operation, attempt=1, resend=True, user=reviewer, note="Not there.")
    drain()
    durable_agent.observe(operation.id, Found("re_1"))
    assert (fresh(run).state, fresh(operation).dispute) == ("completed", "duplicate")
    return fresh(run)


@pytest.fixture
def root(admin_user):
    return Visitor(Client(), admin_user)


def findings(manage):
    ran = manage("verify", "--json")
    assert ran.code == bool(ran.json["problems"])
    return " ".join(one for problem in ran.json["problems"] for one in problem["findings"])


def swap(rows, column, old, new):
    assert rows.filter(**{f"{column}__contains": old}).update(
        **{column: Replace(column, Value(old), Value(new))}
    )


def copy(row, **changes):
    vars(row).update(id=None, **changes)
    row.save(using=db.connection().alias)


def rewrite_with_fitting_hashes():
    swap(Payload.objects, "arguments_json", ":5", ":500")
    payload = Payload.objects.get()
    for rows in (Operation.objects, Attempt.objects):
        rows.update(payload_hash=payload.hash_of(payload.arguments))


def hide_the_amount_as_volatile():
    Payload.objects.update(volatile=["amount", "trace"])
    swap(Payload.objects, "arguments_json", ":5", ":500")


def delete_the_operation():
    with db.connection().cursor() as cursor:
        cursor.execute("DELETE FROM durable_agent_step")
    Receipt.objects.update(operation=None)
    Operation.objects.all().delete()


def add_an_operation():
    operation, payload = Operation.objects.get(), Payload.objects.get()
    operation.id = payload.operation_id = operation.run_id
    operation.attempt_count, operation.dispute = 0, ""
    for row in (operation, payload):
        row.save(using=db.connection().alias)


def decision(action):
    return Decision.objects.filter(action=action)


def attempt(number):
    return Attempt.objects.filter(number=number)


def approval(state):
    return Approval.objects.filter(state=state)


TAMPERING = [
    (lambda: swap(Payload.objects, "arguments_json", ":5", ":500"), "do not give its payload hash"),
    (lambda: swap(Payload.objects, "arguments_json", "t1", "t2"), "not the content of approval"),
    (rewrite_with_fitting_hashes, "It has another payload hash"),
    (hide_the_amount_as_volatile, "do not give its payload hash"),
    (lambda: Payload.objects.update(salt="0" * 32), "do not give its payload hash"),
    (lambda: Payload.objects.update(arguments_json="{"), "not in the form"),
    (lambda: Payload.objects.update(arguments_json="[7]", position=0), "Its content"),
    (lambda: Payload.objects.update(arguments_json="@erased"), "marked as erased"),
    (lambda: Payload.objects.all().delete(), "payload is missing"),
    (lambda: swap(Approval.objects, "content_json", ":4", ":400"), "do not give its digest"),
    (lambda: swap(Approval.objects, "preview_json", "5 EUR", "1 EUR"), "do not give its digest"),
    (lambda: approval("approved").update(digest="0" * 64), "another approval"),
    (lambda: approval("void").update(state="approved"), "is approved, which its receipts"),
    (lambda: approval("approved").update(state="rejected"), "is rejected, which its receipts"),
    (lambda: approval("approved").update(state="void"), "not the one that it left with"),
    (lambda: copy(approval("approved").get()), "is approved, which its receipts"),
    (lambda: approval("approved").delete(), "The approval that it left with is missing"),
    (lambda: decision("resend").update(username="mallory"), "Decision 3 has another user"),
    (lambda: decision("resend").update(user_id="0"), "Decision 3 has another user"),
    (lambda: decision("approve").update(username="mallory"), "Decision 2 has another user"),
    (lambda: decision("approve").update(username="m@example.com"), "Decision 2 has another name"),
    (lambda: decision("resend").update(action="happened"), "another action"),
    (lambda: decision("approve").update(note="Never checked."), "another note"),
    (lambda: decision("approve").update(note=""), "another note"),
    (lambda: decision("approve").update(approval=approval("void").get()), "another approval"),
    (lambda: decision("approve").update(run_id=Operation.objects.get().pk), "another run"),
    (lambda: decision("edit").delete(), "decisions number 2 in the database, but 3"),
    (lambda: copy(decision("approve").get()), "decisions number 4 in the database, but 3"),
    (lambda: attempt(1).update(reported="not_sent"), "Attempt 1 has another outcome"),
    (lambda: attempt(1).update(lost_at=F("deadline")), "Attempt 1 has another outcome"),
    (lambda: attempt(1).update(error_type="Harmless"), "Attempt 1 has another error"),
    (lambda: attempt(2).update(number=7), "Attempt 2 has another number"),
    (lambda: attempt(2).update(payload_hash="0" * 64), "Attempt 2 has another payload hash"),
    (lambda: attempt(2).update(presumed="retry"), "Attempt 2 has another clearance"),
    (lambda: attempt(2).update(clearance_json="{"), "Attempt 2 has another clearance"),
    (lambda: attempt(2).update(key_number=1), "Attempt 2 has another idempotency key"),
    (lambda: attempt(2).update(key_scope="bank"), "Attempt 2 has another provider key"),
    (lambda: attempt(2).update(started_at=F("started_at") - timedelta(1)), "is dated after"),
    (lambda: attempt(1).delete(), "attempts number 1 in the database, but 2"),
    (lambda: copy(attempt(2).get(), number=3), "attempts number 3 in the database, but 2"),
    (lambda: swap(Observation.objects, "ref", "re_1", "re_2"), "another effect id"),
    (lambda: Observation.objects.update(is_stand_in=True), "another effect id"),
    (lambda: Observation.objects.update(source="person"), "another source"),
    (lambda: Observation.objects.update(kind="absence"), "another finding"),
    (lambda: Observation.objects.update(attempt_number=9), "another attempt"),
    (lambda: Observation.objects.filter(ref="re_1").delete(), "effects number 2 in the database"),
    (lambda: copy(Observation.objects.last(), ref="re_9"), "effects number 4 in the database"),
    (lambda: Operation.objects.update(task="test.harmless"), "It has another task"),
    (lambda: Operation.objects.update(step_name="harmless"), "It has another step"),
    (lambda: Operation.objects.update(kind="paid"), "It has another kind"),
    (lambda: Operation.objects.update(channel="elsewhere"), "It has another channel"),
    (lambda: Operation.objects.update(state="refused"), "It is refused, which its receipts"),
    (lambda: Operation.objects.update(attempt_count=1), "another count of attempts"),
    (lambda: Operation.objects.update(dispute=""), "another dispute"),
    (lambda: Operation.objects.update(accepted_effects=2), "another count of accepted effects"),
    (delete_the_operation, "its row has another operation"),
    (add_an_operation, "It is done, which its receipts"),
    (lambda: Run.objects.update(state="cancelled"), "no closing receipt says so"),
    (lambda: Run.objects.update(state="queued", finished_at=None), "closing receipt says comp"),
    (lambda: Receipt.objects.filter(sequence=1).update(kind="intent"), "row has another kind"),
    (lambda: Receipt.objects.filter(sequence=1).update(hash="0" * 64), "row has another hash"),
]


@pytest.mark.slow
def test_each_change_to_a_row_is_named(eventful, manage, database):
    assert findings(manage) == ""
    missed = []
    for number, (tamper, finding) in enumerate(TAMPERING):
        with transaction.atomic(db.connection().alias):
            tamper()
            if finding not in (found := findings(manage)):
                missed.append((number, finding, found))
            transaction.set_rollback(True, db.connection().alias)
    assert missed == []


@on_sqlite
class TestOnOneDatabase:
    def test_no_page_says_verifies_beside_a_changed_row(self, send, reviewer, root):
        run = approved(send(), reviewer)
        pages = [url(run), url(run.operations.get()), url(run.receipts.first())]
        for address in pages:
            assert "chain of receipts verifies" in root.open(address).text
        swap(Payload.objects, "arguments_json", ":5", ":500")
        Decision.objects.update(username="mallory")
        for address in pages:
            text = root.open(address).text
            assert "verifies" not in text
            assert "Decision 1 has another user than was signed" in text
            assert "Its arguments were changed" in text
        assert "Do not rely on this page" in root.open(url(run)).text

    def test_the_pages_of_an_operation_with_no_receipts_left_say_so(self, send, root):
        run = send(review=None)
        run.receipts.all().delete()
        for row in (run, run.operations.get()):
            assert "does not verify" in root.open(url(row)).text

    def test_an_operation_is_checked_however_long_its_chain(self, send, root, monkeypatch):
        monkeypatch.setattr(durable_receipts, "MAX_CHAIN", 2)
        address = url(send(review=None).operations.get())
        assert "This operation matches its own receipts" in root.open(address).text
        swap(Payload.objects, "arguments_json", ":5", ":500")
        assert "This operation does not verify" in root.open(address).text

    def test_a_page_names_the_arguments_that_nothing_covers(self, send, reviewer, root):
        unreviewed, reviewed = send(review=None), approved(send(), reviewer)
        caveat = "nor the volatile argument trace"
        assert caveat in root.open(url(unreviewed.operations.get())).text
        assert caveat not in root.open(url(reviewed.operations.get())).text

    def test_a_receipt_is_shown_with_the_time_that_it_states(self, send, root):
        run = send(review=None)
        Receipt.objects.update(created_at="1999-06-15T12:00Z")
        assert "1999-06" not in root.open(url(run.receipts.first())).text

    @pytest.mark.parametrize(
        "change",
        [{"state": "abandoned"}, {"state": "pending"}, {"state": "pending", "cleared_count": 1}],
    )
    def test_a_doubt_cannot_be_edited_away(self, send, manage, change):
        provider.after("refund", TimeoutError())
        send(review=None)
        Operation.objects.update(**change)
        assert "which its receipts do not bear out" in findings(manage)

    def test_an_approval_cannot_be_given_in_the_database(self, send, manage):
        send()
        assert manage("verify").out == "Checked 0 receipts of 0 runs: all verify.\n"
        Approval.objects.update(state="approved")
        assert "is approved, which its receipts do not bear out" in findings(manage)

    def test_the_life_of_a_provider_key_cannot_be_stretched(self, send, manage):
        send(review=None, provider_key=ProviderKey("bank", 1000))
        Attempt.objects.update(key_expires_at=F("key_expires_at") + timedelta(1))
        assert "another provider key" in findings(manage)

    def test_an_operation_cannot_be_moved_to_another_run(self, send, manage):
        first, second = send(review=None), send()
        first.operations.update(run=second)
        assert "It has receipts, but its row is missing" in findings(manage)

    def test_an_approval_cannot_be_moved_to_another_run(self, send, manage):
        first, second = send(), send()
        first.approvals.update(run=second)
        assert len(manage("verify", "--json").json["problems"]) == 2

    def test_what_an_erasure_leaves_is_still_held(self, send, reviewer, staff, manage):
        run = approved(send(), staff("boss@example.com", "decide_approval"), note="Checked.")
        durable_agent.erase(run)
        assert findings(manage) == ""
        durable_agent.observe((operation := run.operations.get()).id, Found("re_2"))
        durable_agent.resolve(operation, attempt=1, happened="re_1", user=reviewer, note="Seen.")
        assert findings(manage) == ""
        decision("approve").update(note="Made up.")
        decision("happened").update(username="mallory")
        Approval.objects.update(content_json=json.dumps({"amount": 500}))
        for finding in ("1 has another note", "2 has another user", "marked as erased"):
            assert finding in findings(manage)

    def test_values_are_compared_wherever_and_however_they_are_kept(
        self, send, reviewer, manage, configure, settings, tmp_path
    ):
        keep_values_in(tmp_path, settings)
        configure(ENCRYPTION_KEYS=["o" * 32])
        approved(send(trace="t" * 200_000), reviewer, note="Checked.")
        configure(ENCRYPTION_KEYS=["n" * 32])
        assert "Add that key to" in findings(manage)
        configure(ENCRYPTION_KEYS=["n" * 32, "o" * 32])
        assert (findings(manage), manage("reencrypt").code, findings(manage)) == ("", 0, "")
        for path in tmp_path.rglob("*.fernet"):
            path.write_text("{}")
        assert "does not match its hash" in findings(manage)

    def test_evidence_that_comes_after_a_run_with_no_receipts_is_no_alarm(self, send, manage):
        durable_agent.cancel(run := send())
        durable_agent.observe(run.operations.get().id, Found("re_1"))
        assert manage("verify").out == "Checked 1 receipt of 1 run: all verify.\n"

    def test_shared_keys_and_revised_children_are_no_alarm(self, task, reviewer, manage):
        sender = task(SendTask, refund, review=None, key=lambda amount: f"order:{amount}")

        def fan_out():
            return durable_agent.parallel([sender.s(1, "t")])

        run = started(task(WorkflowTask, fan_out).s())
        assert started(sender.s(1, "t")).state == "completed"
        durable_agent.revise(
            run, resend=[run.steps.get(kind="children").name], user=reviewer, note="Again."
        )
        drain()
        assert (run.children.count(), findings(manage)) == (2, "")

    def test_a_page_makes_no_more_queries_for_more_calls(self, task, root):
        def think(history: list[str]) -> str:
            return "thought " * 500

        think = task(PaidTask, think)

        def talk(turns):
            history = ["Hello " * 1000]
            for _ in range(turns):
                history = [*history, think(history)]

        counts = []
        for turns in (11, 22):
            run = started(task(WorkflowTask, talk).s(turns))
            with CaptureQueriesContext(connections["default"]) as queries:
                for row in (run, run.operations.latest("created_at"), run.receipts.last()):
                    assert "receipts verifies" in root.open(url(row)).text
            counts.append(len(queries))
        assert counts[1] <= counts[0]


@pytest.mark.parametrize("first_move", range(1, 8))
@on_sqlite
@pytest.mark.slow
def test_a_run_that_moves_while_it_is_read_is_no_alarm(send, reviewer, manage, first_move):
    """From one query on, the run takes a step before every third, as a worker might."""
    provider.before("refund", NotSent(), NotSent())
    run = send(review=Review(editable=["amount"]))
    moves = [
        lambda: durable_agent.approve(
            pending(run), user=reviewer, digest=pending(run).digest, edits={"amount": 6}, note="Ok"
        ),
        drain,
        lambda: advance(600),
        lambda: advance(600),
        lambda: durable_agent.erase(run),
    ]
    numbers = count(1)

    def move_first(execute, *query):
        number = next(numbers)
        if moves and number > first_move and number % 3 == first_move % 3:
            worker.submit(closing_connections, moves.pop(0)).result()
        return execute(*query)

    with ThreadPoolExecutor(1) as worker, db.connection().execute_wrapper(move_first):
        while moves:
            assert findings(manage) == ""
    assert provider.received["refund"] == [6]
