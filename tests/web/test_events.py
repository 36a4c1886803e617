"""What `runs/<id>/events` says and refuses. `test_events_served.py` has real servers."""

import json
from datetime import date
from decimal import Decimal
from uuid import uuid4

import pytest
from django.db import OperationalError
from django.test import Client
from django.urls import reverse

import durable_agent
from durable_agent import Review, SendTask, WorkflowTask
from durable_agent.feed import following, poller, reading
from durable_agent.models import Approval
from tests.conftest import on_sqlite
from tests.support import tenants
from tests.support.world import approved, drain, fresh, pending, started
from tests.web.feeds import add, chatting, customer, refund, tell


def address(run):
    return reverse("durable:events", args=[getattr(run, "pk", run)])


def visitor(user, **options):
    client = Client(**options)
    if user:
        client.force_login(user)
    return client


def parsed(text):
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: ")]


def get(user, run):
    return parsed(visitor(user).get(address(run)).getvalue().decode())


def post(user, run, *resume, client=None, **more):
    body = {"threadId": "t", "runId": "r", "messages": [], "resume": resume, **more}
    return (client or visitor(user)).post(address(run), body, content_type="application/json")


def answer(approval, digest=None, **payload):
    name = f"{approval.pk}:{digest or approval.digest}"
    return {"interruptId": name, "status": "resolved", "payload": payload}


def state_in(events):
    return [one for one in events if one["type"] == "STATE_SNAPSHOT"][-1]["snapshot"]["durable"]


@pytest.fixture
def ada(db, durable):
    return customer()


def test_a_customer_never_gets_a_result_an_error_or_a_draft(ada, reviewer):
    tell(run := chatting(ada), "reply")
    waiting = get(ada, run)
    assert state_in(waiting) == {"status": "waiting", "waitingFor": "approval", "approvals": []}
    tell(approved(run, reviewer), "fail")
    failed = get(ada, run)
    assert failed[-1] == {"type": "RUN_ERROR", "message": "The run failed.", "code": "failed"}
    tell(run := chatting(ada), "end")
    completed = get(ada, run)
    assert completed[-1]["outcome"] == {"type": "success"}
    durable_agent.cancel(run := chatting(ada))
    assert get(ada, run)[-1]["outcome"] == {"type": "cancelled"}
    assert "secret" not in json.dumps([waiting, failed, completed])


def test_strangers_are_told_what_they_would_be_of_a_run_that_does_not_exist(
    ada, staff, configure, settings, provider
):
    settings.MIDDLEWARE = [
        *settings.MIDDLEWARE,
        "django.contrib.auth.middleware.LoginRequiredMiddleware",
    ]
    configure(VISIBLE=tenants.visible)
    tell(run := chatting(ada, labels={"tenant": "acme"}), "refund")
    yes = answer(pending(run), approved=True)
    rival = staff("rival-eve", *tenants.EVERY_PERMISSION)
    for user, pk in [(ada, uuid4()), (None, run.pk), (customer("eve"), run.pk), (rival, run.pk)]:
        for response in (visitor(user).get(address(pk)), post(user, pk), post(user, pk, yes)):
            assert response.status_code == 404
            assert response.json() == {"error": f"No run has the id {pk}."}
    assert pending(run)


def test_a_request_with_no_user_is_not_taken_for_the_sites_own_code(ada, settings):
    settings.MIDDLEWARE = []
    assert Client().get(address(chatting(ada))).status_code == 404


def test_values_arrive_as_json_and_text_cannot_forge_an_event(ada):
    data = [Decimal("1.50"), date(2030, 1, 2), b"\xff", 2**60, float("inf"), {1: "\ud800"}]
    add(run := chatting(ada), "event", "found", data=data)
    add(run, "answer", forged := 'a\r\n\ndata: {"type": "RUN_ERROR"}\n\n')
    _, _, found, _, text, _, _ = get(ada, run)
    assert found["value"] == ["1.50", "2030-01-02", "_w==", str(2**60), "inf", [[1, "\\ud800"]]]
    assert text["delta"] == forged


def test_content_that_is_too_large_is_left_to_the_approvals_page(ada, task):
    def send(text: str) -> None: ...

    send = task(SendTask, send, review=Review(who="starter"))
    run = started(send.s("x" * 200_000), by=ada)
    [approval] = state_in(get(ada, run))["approvals"]
    assert approval["content"] is None
    assert visitor(ada).get(approval["url"]).status_code == 200


def test_a_viewer_gets_a_limited_number_of_approvals_at_a_time(ada, task, monkeypatch):
    def ask_often() -> None:
        durable_agent.parallel(refund.s(amount) for amount in range(3))

    def amounts():
        return [one["content"]["amount"] for one in state_in(get(ada, run))["approvals"]]

    monkeypatch.setattr(reading, "MAX_APPROVALS", 2)
    run = started(task(WorkflowTask, ask_often).s(), by=ada)
    first = amounts()
    oldest = Approval.objects.earliest("id")
    durable_agent.approve(oldest, user=ada, digest=oldest.digest)
    assert (len(first), len(then := amounts()), {*first, *then}) == (2, 2, {0, 1, 2})


def test_an_event_source_that_has_had_the_end_is_stopped_unless_the_run_goes_on(ada):
    tell(run := chatting(ada), "fail")
    text = visitor(ada).get(address(run)).getvalue().decode()
    again = {"Last-Event-ID": text.rpartition("\nid: ")[2].strip()}
    assert visitor(ada).get(address(run), headers=again).status_code == 204
    durable_agent.resume(run)
    assert visitor(ada).get(address(run), headers=again).status_code == 200


def test_in_an_outage_an_event_source_is_told_to_come_back(ada, monkeypatch):
    def away(*_):
        raise OperationalError("secret-host")

    run = chatting(ada)
    monkeypatch.setattr(poller, "heads", away)
    response = visitor(ada).get(address(run))
    assert (response.status_code, response.text) == (200, "retry: 1000\nid\n\n")
    assert post(ada, run).status_code == 503


def test_a_rejection_reaches_the_run_with_its_note(ada, provider):
    tell(run := chatting(ada), "refund")
    assert post(ada, run, answer(pending(run), approved=False, note="Keep it.")).status_code == 200
    drain()
    assert (fresh(run).state, provider.received["refund"]) == ("rejected", [])
    assert run.approvals.get().decisions.get().note == "Keep it."


def test_a_cancelled_interrupt_decides_nothing_and_comes_again(ada):
    tell(run := chatting(ada), "refund")
    cancelled = {**answer(pending(run), approved=True), "status": "cancelled"}
    [again] = parsed(post(ada, run, cancelled).getvalue().decode())[-1]["outcome"]["interrupts"]
    assert again["id"] == cancelled["interruptId"]


def test_a_clients_copy_of_an_answer_goes_once_the_feed_no_longer_has_it(ada):
    add(run := chatting(ada), "answer", "Kept", position=2)
    theirs = [{"id": f"{run.pk}:{n}", "role": "assistant", "content": "Kept"} for n in (1, 2)]
    _, snapshot, _ = parsed(post(ada, run, messages=theirs).getvalue().decode())
    assert snapshot["messages"] == theirs[1:]


def test_what_is_refused_decides_nothing(ada, provider):
    tell(run := chatting(ada), "refund")
    tell(other := chatting(ada), "reply")
    asked = pending(run)
    yes = answer(asked, approved=True)
    for response, status, words in [
        (post(ada, run, answer(asked, "0" * 64, approved=True)), 409, "content has changed"),
        (post(ada, run, answer(asked, "0" * 64, approved=False, note="No")), 409, "has changed"),
        (post(ada, run, answer(asked, "\0", approved=True)), 400, "interruptId"),
        (post(ada, other, yes), 409, "This run has no open approval"),
        (post(ada, other, answer(pending(other), approved=True)), 403, "may not decide"),
        (post(ada, run, answer(asked, approved="no")), 400, "approved: Input should be"),
        (post(ada, run, answer(asked, approved=True, edits={})), 400, "edits: Extra inputs"),
        (post(ada, run, answer(asked, approved=False, note="x" * 10_001)), 400, "10,000"),
        (post(ada, run, {**yes, "interruptId": "9" * 99 + ":a"}), 400, "interruptId"),
        (post(ada, run, yes, messages=None), 400, "RunAgentInput: messages"),
        (post(ada, run, yes, state="x" * 1_000_000), 413, "limit of 1,000,000 bytes"),
    ]:
        assert (response.status_code, words in response.json()["error"]) == (status, True), words
    assert (pending(run), provider.received["refund"]) == (asked, [])


def test_a_post_needs_the_csrf_token_even_without_the_middleware(ada, settings):
    settings.MIDDLEWARE = [one for one in settings.MIDDLEWARE if "csrf" not in one]
    tell(run := chatting(ada), "refund")
    careful = visitor(ada, enforce_csrf_checks=True)
    assert post(ada, run, answer(pending(run), approved=True), client=careful).status_code == 403
    assert pending(run)


def test_an_answer_to_content_that_was_edited_since_is_a_conflict(ada, provider):
    tell(run := chatting(ada), "refund")
    shown = pending(run)
    durable_agent.approve(shown, user=ada, digest=shown.digest, edits={"amount": 4})
    response = post(ada, run, answer(shown, approved=True))
    assert (response.status_code, "edited" in response.text) == (409, False)


@on_sqlite
def test_a_quiet_stream_is_kept_alive_until_its_viewer_logs_out(database, monkeypatch):
    monkeypatch.setattr(following, "RECHECK_SECONDS", 0.01)
    monkeypatch.setattr(following, "IDLE_RECHECK_SECONDS", 0.05)
    client = visitor(ada := customer())
    chunks = iter(client.get(address(chatting(ada))))
    assert b"STATE_SNAPSHOT" in next(chunks)
    assert next(chunks) == b":\n\n"
    client.logout()
    assert [one["code"] for one in parsed(b"".join(chunks).decode())] == ["not_found"]
