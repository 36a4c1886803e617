"""What each way for an exchange to end means, judged by the requests that the server saw."""

import base64
import gzip
import json
import logging
import socket
import threading

import pytest
import trustme
from django.apps import apps

import durable_agent
from durable_agent import InvalidValue, NotSent, SendTask
from durable_agent.reports import verification
from durable_agent.senders import HttpReply, HttpRequest, HttpTask, deliver_http, send_http
from durable_agent.senders.http.exchange import MAX_BODY
from tests.senders.http.conftest import KEYED, TOKEN, outcomes
from tests.senders.web import DROP, answer, raw
from tests.support.world import advance, approved, fresh, started

OK = b"HTTP/1.1 200 OK\r\n"


@pytest.fixture
def hasty(task):
    def body(request: HttpRequest) -> HttpReply:
        return deliver_http(request)

    return task(HttpTask, body, timeout=2)


@pytest.mark.parametrize(
    ("fields", "body", "media_type"),
    [
        ({"payload": {"b": "é", "a": [1]}}, '{"b":"é","a":[1]}', "application/json"),
        ({"form": {"a": 1, "b": "x y"}}, "a=1&b=x+y", "application/x-www-form-urlencoded"),
        ({"text": "<a/>", "headers": {"content-type": "text/xml"}}, "<a/>", "text/xml"),
        ({"method": "DELETE"}, "", None),
    ],
)
def test_an_approved_request_arrives_once(web, call, fields, body, media_type):
    run = call(**fields)

    [seen] = web.seen
    assert (seen.method, seen.path) == (fields.get("method", "POST"), "/orders")
    assert (seen.body.decode(), seen.headers["Content-Type"]) == (body, media_type)
    assert seen.headers["Authorization"] == f"Bearer {TOKEN}"
    assert "Idempotency-Key" not in seen.headers
    assert (run.result.status, run.result.data()) == (200, {"id": "e-1"})
    assert verification.problems(run) == []


def test_a_reviewer_edits_the_body_and_nothing_else(database, web, reviewer):
    run = started(send_http.s({"url": web.url, "payload": {"amount": 9}}))
    with pytest.raises(InvalidValue, match="may not be edited"):
        approved(run, reviewer, edits={"url": f"{web.url}/other"})

    approved(run, reviewer, edits={"payload.amount": 5})

    assert [seen.body for seen in web.seen] == [b'{"amount":5}']


@pytest.mark.parametrize(
    ("options", "ref"),
    [
        ({"ref": "data.0.id"}, "7"),
        ({"ref": "absent", "ref_header": "Location"}, "/orders/7"),
        ({"ref": "data"}, None),
    ],
)
def test_the_providers_id_names_the_effect(web, call, allow, options, ref):
    allow(web.host, **options)
    web.will(answer(201, {"data": [{"id": 7}]}, Location="/orders/7"))

    run = call()

    [effect] = run.operations.get().effects
    assert run.result.ref == ref
    assert effect == ref or (ref is None and effect.startswith("unnamed:"))


def test_loopback_is_held_until_it_is_allowed_and_needs_no_tls(call, listen, allow):
    plain = listen()
    run = call(url=plain.url)
    assert (run.reason, plain.seen) == ("held", [])
    assert f"add '{plain.host}': {{}} to DURABLE_AGENT['HTTP_HOSTS']" in run.detail

    allow(plain.host)
    advance(60)

    assert (fresh(run).state, len(plain.seen)) == ("completed", 1)


@pytest.mark.parametrize("change", ["url", "headers"])
def test_the_body_checks_again_whatever_the_task_did(web, call, listen, task, change):
    other = listen()

    def careless(request: HttpRequest):
        setattr(request, change, {"url": other.url, "headers": {"Host": "other"}}[change])
        return deliver_http(request)

    assert (outcomes(call(task(SendTask, careless))), web.seen + other.seen) == (["not_sent"], [])


def test_each_host_is_its_own_channel(web, call, listen, configure):
    other = listen()
    configure(HTTP_HOSTS={web.host: {}, other.host: {}})
    durable_agent.pause(f"http:{web.host}")

    assert (call().reason, call(url=other.url, auth=None).state) == ("paused", "completed")


@pytest.mark.parametrize("flaw", ["authority", "name"])
def test_nothing_goes_to_a_server_that_cannot_prove_itself(call, listen, tls, allow, flaw):
    server = listen(tls("other.test") if flaw == "name" else tls(authority=trustme.CA()))
    allow(server.host)

    run = call(url=server.url)

    assert (outcomes(run), server.seen) == (["refused"], [])
    assert "SSL_CERT_FILE" in run.detail


def test_a_proxy_in_the_environment_is_not_used(web, call, listen, monkeypatch):
    monkeypatch.setenv("https_proxy", listen().url)
    monkeypatch.setenv("no_proxy", "")

    assert (call().state, len(web.seen)) == ("completed", 1)


@pytest.mark.parametrize("listens", [False, True], ids=["closed port", "no handshake"])
def test_no_connection_is_not_sent(call, allow, hasty, listens):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        if listens:
            ours.listen()
        allow(host := f"127.0.0.1:{ours.getsockname()[1]}")

        assert outcomes(call(hasty, url=f"https://{host}/")) == ["not_sent"]


def test_a_connection_made_after_the_deadline_carries_nothing(web, call, hasty, monkeypatch):
    resolve, go_on, threads = socket.getaddrinfo, threading.Event(), []

    def slowly(*args):
        threads.append(threading.current_thread())
        go_on.wait(60)
        return resolve(*args)

    monkeypatch.setattr(socket, "getaddrinfo", slowly)
    run = call(hasty)
    go_on.set()
    threads[0].join()

    assert (outcomes(run), web.seen) == (["not_sent"], [])


@pytest.mark.parametrize(
    "busy",
    [answer(429, Retry_After=500), answer(503, Retry_After=500), answer(529, Retry_After_Ms=5e5)],
)
def test_a_busy_server_is_tried_again_when_it_says(web, call, busy):
    web.will(busy)

    run = call()
    advance(100)
    assert len(web.seen) == 1

    advance(500)
    assert outcomes(run) == ["not_sent", "success"]


@pytest.mark.parametrize("options", [{}, KEYED])
@pytest.mark.parametrize("status", [400, 422])
def test_a_refusal_fails_the_run_and_is_quoted(web, call, allow, options, status):
    allow(web.host, **options)
    web.will(answer(status, b"No such\nproduct"))

    run = call()

    assert (run.state, outcomes(run)) == ("failed", ["refused"])
    assert f"{status} (No such product)" in run.detail


@pytest.mark.parametrize("status", [None, 302, 303, 307, 308, 408, 409, 499, 500, 503, 504, 529])
def test_what_proves_nothing_is_unknown_and_never_repeated(web, call, status):
    web.will(answer(status, Location=f"{web.url}/elsewhere") if status else DROP)

    run = call()
    advance(86_400)

    assert (fresh(run).reason, outcomes(run), len(web.seen)) == ("unknown_outcome", ["unknown"], 1)


def test_a_body_cannot_take_a_bare_503_for_not_sent(web, call, task):
    def with_a_fallback(request: HttpRequest) -> HttpReply:
        try:
            return deliver_http(request)
        except NotSent:
            return deliver_http(request)

    web.will(answer(503))

    assert (call(task(HttpTask, with_a_fallback)).reason, len(web.seen)) == ("unknown_outcome", 1)


def test_under_a_key_a_bare_503_is_repeated(web, call, allow):
    allow(web.host, **KEYED)
    web.will(answer(503))

    run = call()
    advance(60)

    assert (fresh(run).state, outcomes(run)) == ("completed", ["unknown", "success"])


@pytest.mark.parametrize(("quote_key", "form"), [(False, "{}"), (True, '"{}"')])
def test_under_a_key_a_lost_reply_and_a_409_are_repeated(web, call, allow, quote_key, form):
    allow(web.host, **KEYED, quote_key=quote_key)
    web.will(DROP, answer(409))

    run = call(payload={"b": 1, "a": 2})
    advance(60)
    advance(60)

    operation = run.operations.get()
    assert (outcomes(run), operation.verdict) == (["unknown", "unknown", "success"], "healthy")
    sent = [(seen.headers["Idempotency-Key"], seen.body) for seen in web.seen]
    assert sent == [(form.format(operation.id), b'{"b":1,"a":2}')] * 3


def test_a_key_that_has_expired_repeats_nothing(web, call, allow):
    allow(web.host, **KEYED)
    web.will(DROP)

    run = call()
    advance(3600)

    assert (fresh(run).reason, len(web.seen)) == ("unknown_outcome", 1)


@pytest.mark.parametrize(
    "answers",
    [
        [DROP, answer(422)],
        [answer(422, {"title": "Idempotency-Key is already used"})],
        [answer(400, {"error": {"type": "idempotency_error"}})],
    ],
)
def test_a_key_that_the_provider_knows_with_other_content_blocks(web, call, allow, answers):
    allow(web.host, **KEYED)
    web.will(*answers)

    run = call()
    advance(60)
    advance(60)

    assert (fresh(run).reason, len(web.seen)) == ("key_conflict", len(answers))


@pytest.mark.parametrize(
    ("start", "outcome"), [(OK + b"X-Slow: ", "unknown"), (OK + b"\r\n", "success")]
)
def test_a_dripping_server_is_given_up_on(web, call, hasty, start, outcome):
    web.will(raw(start, then=b"x", pause=0.05))

    run = call(hasty)

    assert (outcomes(run), len(web.seen)) == ([outcome], 1)
    assert outcome == "unknown" or not run.result.is_complete


@pytest.mark.parametrize(
    ("reply", "length", "is_complete"),
    [
        (answer(200, gzip.compress(b"x" * 9), Content_Encoding="gzip"), 9, True),
        (answer(200, gzip.compress(b"x" * 9_000_000), Content_Encoding="gzip"), MAX_BODY, False),
        (raw(OK + b"\r\n", then=b"x" * 65_536), MAX_BODY, False),
        (answer(200, b"not brotli", Content_Encoding="br"), 0, False),
        (answer(200, b"xxx", Content_Length=9), 3, False),
        (answer(204), 0, True),
    ],
    ids=["gzip", "bomb", "endless", "unreadable", "broken off", "empty"],
)
def test_any_body_of_a_success_is_kept_within_bounds(web, call, reply, length, is_complete):
    web.will(reply)

    result = call().result

    assert (result.text, result.is_complete) == ("x" * length, is_complete)


@pytest.mark.parametrize(
    "echo",
    [
        answer(200, {"id": TOKEN}, X_Echo=TOKEN, Set_Cookie="session=0123456789"),
        answer(200, json.dumps(TOKEN).replace("/", "\\/").encode()),
        answer(200, TOKEN[:-2].encode(), Content_Length=99),
        answer(401, f"Wrong key: ***{TOKEN[6:]}".encode()),
        answer(500, TOKEN.encode()),
        raw(f"{TOKEN}\r\n\r\n".encode()),
    ],
    ids=["result", "escaped", "cut", "401", "500", "not HTTP"],
)
def test_an_echoed_secret_is_not_stored_and_nothing_is_logged(web, call, allow, caplog, echo):
    caplog.set_level(logging.DEBUG)
    allow(web.host, ref="id")
    web.will(echo)

    run = call(url=f"{web.url}/ada?to=lovelace", payload={"name": "lovelace"})

    models = apps.get_app_config("durable_agent").get_models()
    stored = str([list(model.objects.values()) for model in models])
    signed = b"".join(
        base64.b64decode(json.loads(one.envelope)["payload"]) for one in run.receipts.all()
    ).decode()
    assert len(web.seen) == 1
    assert "0123456789" not in stored + signed + caplog.text
    assert "lovelace" not in signed + caplog.text
