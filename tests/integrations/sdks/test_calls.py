"""The real SDKs against a model on loopback, which counts their requests."""

import socket
import subprocess
import sys
from decimal import Decimal

import anthropic
import openai
import pytest
from django.apps import apps

from durable_agent import Budget, PaidTask, StepTask, WorkflowTask, resolve, start
from durable_agent.integrations import model_calls
from durable_agent.integrations.anthropic import request_message
from durable_agent.integrations.model_calls import Answer, ModelTask, ToolCall, text_streamed
from durable_agent.integrations.openai import request_chat, request_response
from durable_agent.models import Attempt, BudgetUsage, Charge, Observation
from durable_agent.reports import spending
from tests.conftest import on_postgresql
from tests.integrations.sdks.apis import APIS, HELLO, asking, each_api
from tests.support.model_server import Reply
from tests.support.world import fresh

pytestmark = [on_postgresql, pytest.mark.usefixtures("database")]

each_way = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


@pytest.fixture
def run(durable, server):
    def to_rest(signature):
        run = start(signature)
        durable.drain()
        run.refresh_from_db()
        return run

    return to_rest


@pytest.fixture
def pieces():
    def hear(run_id, attempt, text, **_):
        heard.append((run_id, attempt, text))

    heard = []
    text_streamed.connect(hear)
    yield heard
    text_streamed.disconnect(hear)


def outcomes():
    return [attempt.result for attempt in Attempt.objects.order_by("number")]


def everything_stored():
    tables = apps.get_app_config("durable_agent").get_models()
    return str([list(table.objects.values()) for table in tables])


@each_api
@each_way
def test_an_answer_is_stored_with_its_request_id_and_cost(run, server, task, api, stream):
    def read(answer: Answer):
        return answer.text, [(call.name, call.arguments) for call in answer.tool_calls]

    calls = [("find", {"order": "A 1"}), ("wave", {})]
    server.script = lambda _: Reply("Let me look.", calls, 1_000, 100, cached_tokens=800)

    done = run(asking(api, stream=stream, top_k=3) | task(StepTask, read).s())

    assert done.result == ["Let me look.", [["find", '{"order": "A 1"}'], ["wave", "{}"]]]
    [request] = server.requests
    assert (request.body["top_k"], request.body["stream"]) == (3, stream)
    assert request.body.get("messages", request.body.get("input")) == HELLO
    assert "key-for-tests" in str(request.headers)
    assert 500 < float(request.headers["x-stainless-read-timeout"]) < 600
    assert Observation.objects.get(kind=Observation.EFFECT).ref == "req_1"
    charge = Charge.objects.get()
    usd = Decimal("0.00234" if api == "messages" else "0.0025")
    assert (charge.tokens, charge.nano_usd) == (1_100, usd * 10**9)
    assert "key-for-tests" not in everything_stored()


@each_api
def test_the_next_request_quotes_a_streamed_answer_as_a_plain_one(run, server, api):
    server.script = lambda _: Reply("Let me look.", [("find", {"order": "A 1"}), ("wave", {})])
    quoted = []
    for stream in (False, True):
        server.requests.clear()
        quoted.append(run(asking(api, stream=stream)).result.with_results(["Found", {"a": 1}]))

    run(asking(api, HELLO + quoted[1]))

    assert quoted[0] == quoted[1]
    assert server.requests[-1].results == ["Found", '{"a":1}']


@each_api
def test_a_stubbed_answer_is_quoted_as_a_real_one(run, durable, server, api):
    def essentials(quoted):
        """Without what only a provider adds."""
        return [{k: v for k, v in one.items() if k not in ("id", "status")} for one in quoted]

    server.script = lambda _: Reply("Let me look.", [("find", {"order": "A 1"})])
    real = run(asking(api)).result
    [call] = real.tool_calls
    by_hand = ToolCall(id=call.id, name="find", arguments='{"order": "A 1"}')
    durable.stub(APIS[api][0], [Answer(text="Let me look.", tool_calls=[by_hand])])

    stubbed = run(asking(api)).result

    assert essentials(stubbed.with_results(["Found"])) == essentials(real.with_results(["Found"]))
    assert len(server.requests) == 1


@each_api
@pytest.mark.parametrize(
    ("failure", "outcome"),
    [
        ({"status": 400}, "refused"),
        ({"status": 429}, "not_sent"),
        ({"status": 500}, "not_sent"),
        ({"status": 504}, "not_sent"),
        ({"status": 504, "fault": "page"}, "unknown"),
        ({"status": 307}, "unknown"),
        ({"fault": "drop"}, "unknown"),
        ({"fault": "cut"}, "unknown"),
    ],
    ids=str,
)
def test_an_attempt_is_one_request(run, durable, server, api, failure, outcome):
    server.fail_next(**failure)

    run(asking(api))
    durable.advance(3_600)

    assert outcomes() == [outcome] + ["success"] * (outcome != "refused")
    assert len(server.requests) == len(outcomes())


@each_api
@each_way
def test_the_apis_own_errors_never_need_a_person(run, durable, server, api, stream):
    for _ in range(7):
        server.fail_next(**{"fault": "early error"} if stream else {"status": 500})

    asked = run(asking(api, stream=stream))
    durable.advance(120)

    assert (fresh(asked).state, len(server.requests)) == ("completed", 8)
    assert BudgetUsage.objects.get().calls == 1


def test_a_lost_answer_is_counted_and_shown(run, durable, server):
    server.fail_next(fault="drop")

    asked = run(asking("chat"))
    durable.advance(2)

    assert (fresh(asked).state, BudgetUsage.objects.get().calls) == ("completed", 2)
    assert "1 call of unknown cost" in str(spending.bill(asked).total)


def test_it_is_not_bought_again_beyond_the_budget(durable, server):
    server.fail_next(fault="drop")

    asked = start(asking("chat"), budget=Budget(calls=1))
    durable.advance(60)

    assert (fresh(asked).reason, len(server.requests)) == ("budget", 1)


def test_after_a_second_a_person_may_pay_again_at_once(run, durable, server, reviewer):
    for _ in range(2):
        server.fail_next(fault="drop")
    asked = run(asking("chat"))
    durable.advance(60)
    assert ("was lost 2 times" in fresh(asked).detail, len(server.requests)) == (True, 2)

    resolve(asked.operations.get(), attempt=2, user=reviewer, note="Pay.", resend=True)
    durable.drain()

    assert (fresh(asked).state, len(server.requests)) == ("completed", 3)


@pytest.mark.parametrize(
    ("base", "options", "failure"),
    [(ModelTask, {"repeat_unknown": 0}, {"fault": "drop"}), (PaidTask, {}, {"status": 500})],
)
def test_a_task_of_ones_own_may_ask_a_person(run, durable, server, task, base, options, failure):
    def ask() -> Answer:
        return request_chat(openai.OpenAI(), HELLO, model="m")

    server.fail_next(**failure)
    asked = run(task(base, ask, **options).s())
    durable.advance(3_600)

    assert (fresh(asked).reason, len(server.requests)) == ("unknown_outcome", 1)


@each_api
@pytest.mark.parametrize("fault", ["cut", "short", "error"])
def test_a_stream_that_breaks_off_is_never_a_result(run, server, pieces, api, fault):
    server.script = lambda _: "word " * 20
    server.fail_next(fault=fault)

    waiting = run(asking(api, stream=True))

    assert pieces
    assert (waiting.reason, outcomes(), len(server.requests)) == ("retry", ["unknown"], 1)
    assert waiting.steps.get().result_json is None


@each_api
def test_pieces_are_heard_and_a_failing_listener_loses_nothing(run, pieces, api):
    def fail(**_):
        raise ConnectionError

    text_streamed.connect(fail)
    done = run(asking(api, stream=True))
    text_streamed.disconnect(fail)

    assert pieces == [(done.pk, 1, "Hello "), (done.pk, 1, "there.")]
    assert done.result.text == "Hello there."


def test_a_stream_ends_at_the_deadline(run):
    def let_time_run_out(**_):
        model_calls.context.active().deadline = 0

    text_streamed.connect(let_time_run_out)
    waiting = run(asking("chat", stream=True))
    text_streamed.disconnect(let_time_run_out)

    assert (waiting.reason, outcomes()) == ("retry", ["unknown"])


@each_api
def test_a_variant_has_its_own_client_timeout_and_repeats(run, durable, server, task, api):

    client, request = {
        "chat": (openai.OpenAI, request_chat),
        "responses": (openai.OpenAI, request_response),
        "messages": (anthropic.Anthropic, request_message),
    }[api]
    ours = client(api_key="our-own-key")

    def ask() -> Answer:
        return request(ours, HELLO, **APIS[api][1])

    run(task(ModelTask, ask).s())  # The SDK loads its types on first use, which takes a while.
    server.fail_next(fault="hang")
    hasty = run(task(ModelTask, ask, timeout=1, repeat_unknown=1).s())
    durable.advance(3_600)

    hasty.refresh_from_db()
    assert (hasty.result.request_id, len(server.requests)) == ("req_3", 3)
    assert "our-own-key" in str(server.requests[-1].headers)


def test_settings_come_before_the_environment_and_no_connection_is_not_sent(run, server, settings):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        settings.OPENAI_BASE_URL = f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"
        run(asking("chat"))

    assert (outcomes(), server.requests) == (["not_sent"], [])


def test_a_compatible_server_may_give_no_request_id_and_no_usage(run, server):
    server.script = lambda _: Reply("Hi", input_tokens=None, headers={"x-request-id": None})

    assert run(asking("chat")).result.text == "Hi"
    assert Observation.objects.get(kind=Observation.EFFECT).ref == "chatcmpl-1"
    assert Charge.objects.get().is_unpriced


@each_api
def test_no_argument_reaches_the_client(run, server, api):
    for name in ("base_url", "extra_headers", "extra_query", "client"):
        failed = run(asking(api, **{name: server.openai_url}))
        assert (failed.state, f"{name}= belongs to the client" in failed.detail) == ("failed", True)
    assert not server.requests

    run(asking(api, model="../../other", extra_body={"base_url": "/other", "stream": True}))

    [request] = server.requests
    assert ("other" in request.path, request.body["stream"]) == (False, False)


@pytest.mark.parametrize(
    ("api", "key", "options", "finding"),
    [
        ("chat", "", {}, "OPENAI_API_KEY is not set"),
        ("messages", "", {}, "ANTHROPIC_API_KEY is not set"),
        ("chat", "secret-one\nsecret-two", {}, "Copy it again"),
        ("chat", "k", {"temperature": Decimal(1)}, "not JSON"),
        ("responses", "k", {"background": True}, "Use stream=True"),
    ],
)
def test_what_cannot_be_sent_fails_with_no_doubt(
    run, server, monkeypatch, api, key, options, finding
):
    for maker in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{maker}_API_KEY", key)
        if not key:
            monkeypatch.delenv(f"{maker}_BASE_URL")
            for sdk in ("openai.OpenAI", "anthropic.Anthropic"):
                monkeypatch.setattr(f"durable_agent.integrations.{sdk}", None)

    failed = run(asking(api, **options))

    assert (failed.state, outcomes(), server.requests) == ("failed", ["refused"], [])
    assert finding in failed.detail
    assert "secret-one" not in everything_stored()


@each_api
def test_an_error_that_quotes_the_key_is_stored_without_it(run, server, api):
    server.fail_next(status=401, text="Wrong key: key-for-tests")

    assert "Wrong key: [key]" in run(asking(api)).detail
    assert "key-for-tests" not in everything_stored()


@pytest.mark.parametrize("base", [StepTask, WorkflowTask])
def test_a_request_outside_the_ledger_is_refused(run, server, task, base):
    def ask():
        request_chat(openai.OpenAI(), HELLO, model="m")

    assert "base=ModelTask" in run(task(base, ask).s()).detail
    assert not server.requests


def test_the_app_imports_no_sdk():
    code = (
        "import sys, django, django.conf as c; c.settings.configure(INSTALLED_APPS=["
        "'django.contrib.auth', 'django.contrib.contenttypes', 'durable_agent']); django.setup();"
        "from durable_agent.integrations import model_calls, prices;"
        "assert not {'openai', 'anthropic', 'genai_prices'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
