"""Real clients against a server on loopback."""

import asyncio
import socket
import threading
import time
import urllib.request
from datetime import UTC, datetime, timedelta

import aiohttp
import botocore.config
import botocore.exceptions
import botocore.session
import httpx
import httpx2
import openai
import pytest
import requests
import sendgrid
import slack_sdk
import stripe
import twilio.rest
from requests.adapters import HTTPAdapter, Retry
from slack_sdk import http_retry
from slack_sdk.http_retry.builtin_async_handlers import AsyncConnectionErrorRetryHandler
from slack_sdk.http_retry.builtin_interval_calculators import FixedValueRetryIntervalCalculator
from slack_sdk.web.async_client import AsyncWebClient
from twilio.http.http_client import TwilioHttpClient

from durable_agent import KeyConflict, NotSent, Refused, Unavailable, http_errors
from durable_agent.rules.http import retry_after
from durable_agent.rules.outages import says_away
from tests.senders.web import DROP, Web, answer, raw

AWS = botocore.session.Session()
GARBLED = raw(b"Not HTTP\r\n\r\n")
AT_ONCE = FixedValueRetryIntervalCalculator(0)


def with_openai(url, timeout=30, max_retries=0):
    client = openai.OpenAI(base_url=url, api_key="none", max_retries=max_retries, timeout=timeout)
    client.chat.completions.create(model="m", messages=[])


def with_twilio(url, timeout=30):
    client = twilio.rest.Client("AC1", "none", http_client=TwilioHttpClient(timeout=timeout))
    client.api.base_url = url
    client.messages.create(to="+15005550001", from_="+15005550006", body="Hi")


def with_slack(url, timeout=30, handlers=()):
    handlers = None if handlers is None else list(handlers)  # None gives the client's default.
    client = slack_sdk.WebClient("none", f"{url}/", timeout, retry_handlers=handlers)
    client.chat_postMessage(channel="C1", text="Hi")


def with_async_slack(url, timeout=30, handlers=()):
    client = AsyncWebClient("none", f"{url}/", timeout, retry_handlers=list(handlers))
    asyncio.run(client.chat_postMessage(channel="C1", text="Hi"))


def with_sendgrid(url, timeout=30):
    client = sendgrid.SendGridAPIClient("none", host=url)
    client.client.mail.send.post(request_body={"subject": "Hi"}, timeout=timeout)


def with_botocore(url, timeout=30, tries=1, message="Hi"):
    retries = {"total_max_attempts": tries}
    config = botocore.config.Config(
        defaults_mode="legacy", proxies={}, read_timeout=timeout, retries=retries
    )
    login = {"aws_access_key_id": "a", "aws_secret_access_key": "b"}
    client = AWS.create_client("sqs", "us-east-1", endpoint_url=url, config=config, **login)
    client.send_message(QueueUrl=url, MessageBody=message)


def with_aiohttp(url, timeout=30, method="POST"):
    async def call():
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout)) as session:
            (await session.request(method, url)).raise_for_status()

    asyncio.run(call())


def with_patient_requests(url):
    with requests.Session() as session:
        retries = Retry(1, allowed_methods=None, status_forcelist=[429])
        session.mount("http://", HTTPAdapter(max_retries=retries))
        session.post(url).raise_for_status()


def with_stripe(url, retries=1, is_async=False, **options):
    client = stripe.StripeClient("none", base_addresses={"api": url}, max_network_retries=retries)
    if is_async:
        asyncio.run(client.v1.refunds.create_async({"charge": "ch_1"}, options))
    else:
        client.v1.refunds.create({"charge": "ch_1"}, options)


def with_async_stripe(url, **options):
    with_stripe(url, is_async=True, **options)


def posting(library, **options):
    return lambda url, timeout=30: library.post(url, timeout=timeout, **options).raise_for_status()


CLIENTS = {
    "aiohttp": with_aiohttp,
    "botocore": with_botocore,
    "httpx": posting(httpx, follow_redirects=True, verify=False),  # Loading roots is slow.
    "httpx2": posting(httpx2, follow_redirects=True, verify=False),
    "openai": with_openai,
    "requests": posting(requests),
    "sendgrid": with_sendgrid,
    "slack": with_slack,
    "slack, async": with_async_slack,
    "twilio": with_twilio,
    "urllib": lambda url, timeout=30: urllib.request.urlopen(url, b"Hi", timeout),
}
RETRYING = {
    "aiohttp": lambda url: with_aiohttp(url, method="DELETE"),
    "botocore": lambda url: with_botocore(url, tries=2),
    "openai": lambda url: with_openai(url, max_retries=1),
    "requests": with_patient_requests,
    "slack": lambda url: with_slack(url, handlers=None),
    "slack, async": lambda url: with_async_slack(
        url, handlers=[AsyncConnectionErrorRetryHandler(interval_calculator=AT_ONCE)]
    ),
}
each_client = pytest.mark.parametrize("client", CLIENTS)


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    """Only in this thread. Those that earlier tests have started would spin without their sleep."""
    ours, sleep = threading.get_ident(), time.sleep
    monkeypatch.setattr(time, "sleep", lambda wait: threading.get_ident() == ours or sleep(wait))


@pytest.fixture
def web():
    with Web() as server:
        yield server


@pytest.fixture
def nobody():
    """The URL of a port that is ours, and refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{closed.getsockname()[1]}"


def failure(status, body=None, **headers):
    body = {"ok": False, "message": "No"} | (body or {})
    return answer(status, body, Content_Type="application/json", **headers)


def error_of(call, *args, **options):
    try:
        CLIENTS.get(call, call)(*args, **options)
    except Exception as error:
        return error
    raise AssertionError("The call succeeded.")


@each_client
def test_each_status_means_what_the_table_says(web, client):
    table = {
        **dict.fromkeys([425, 429], NotSent),
        **dict.fromkeys([503, 529], Unavailable),
        **dict.fromkeys([400, 401, 404, 422], Refused),
        **dict.fromkeys([408, 409, 499, 500, 502, 504], None),
    }
    web.will(*map(failure, table))

    errors = {status: error_of(client, web.url) for status in table}

    assert {status: http_errors(error) for status, error in errors.items()} == table
    not_away = {status for status, error in errors.items() if not says_away(error)}
    assert not_away == {400, 401, 404, 409, 422, 499}
    assert len(web.seen) == len(table)


@each_client
@pytest.mark.parametrize("reply", [DROP, GARBLED, lambda handler: handler.rfile.read(1)])
def test_a_drop_a_garbled_answer_and_silence_are_unknown(web, client, reply):
    web.will(reply)

    assert http_errors(error := error_of(client, web.url, timeout=0.2)) is None
    assert says_away(error) or reply is GARBLED


@each_client
def test_a_refused_connection_never_left(nobody, client):
    assert http_errors(error_of(client, nobody)) is NotSent


@each_client
def test_a_name_that_does_not_resolve_never_left(monkeypatch, nobody, client):
    def fail(*_, **__):
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

    monkeypatch.setattr(socket, "getaddrinfo", fail)

    assert http_errors(error_of(client, nobody.replace("127.0.0.1", "localhost"))) is NotSent


@pytest.mark.parametrize("client", [name for name in CLIENTS if name != "twilio"])
def test_retry_after_makes_a_503_a_deliberate_refusal(web, client):
    """Twilio's errors keep no headers."""
    web.will(failure(503, Retry_After=7), failure(529, retry_after_ms=1500, Retry_After=2))
    web.will(failure(502, Retry_After=7))

    errors = [error_of(client, web.url) for _ in range(3)]

    found = [(http_errors(error), retry_after(error)) for error in errors]
    assert found == [(NotSent, 7), (NotSent, 1.5), (None, 7)]


@pytest.mark.parametrize(
    "form",
    [
        "%a, %d %b %Y %H:%M:%S GMT",
        "%A, %d-%b-%y %H:%M:%S GMT",
        "%a %b %e %H:%M:%S %Y",
        "%a, %d %b %Y %H:%M:%S -0000",
        "%Y-%m-%dT%H:%M:%SZ",
    ],
)
def test_retry_after_may_be_a_date_in_any_form(web, form):
    web.will(failure(503, Retry_After=(datetime.now(UTC) + timedelta(hours=5)).strftime(form)))

    error = error_of("requests", web.url)

    assert (http_errors(error), round(retry_after(error) / 3600)) == (NotSent, 5)


@pytest.mark.parametrize(
    ("header", "meaning", "wait"),
    [
        *[(odd, Unavailable, 0) for odd in ("", "soon", "nan", "-1", f"1 Jan {'9' * 30} 0:0 GMT")],
        *[(now, NotSent, 0) for now in ("0", "Sun, 06 Nov 1994 08:49:37 GMT")],
        ("9" * 400, NotSent, 86_400),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_odd_retry_after(web, header, meaning, wait):
    web.will(failure(503, Retry_After=header))

    error = error_of("requests", web.url)

    assert (http_errors(error), retry_after(error)) == (meaning, wait)


@pytest.mark.parametrize("client", CLIENTS)
def test_nothing_after_a_redirect_is_proof(web, nobody, client):
    """A 303 is how a server says that it has applied a POST."""
    web.will(failure(303, Location=nobody))
    assert http_errors(error_of(client, web.url)) is None

    if "slack" not in client:  # Its answers do not show a redirect, and its API makes none.
        web.will(failure(303, Location="/done"), failure(404))
        assert http_errors(error_of(client, web.url)) is None


@pytest.mark.parametrize("client", RETRYING)
@pytest.mark.parametrize(("status", "meaning"), [(400, None), (429, Unavailable)])
def test_a_refusal_of_the_clients_own_retry_is_no_proof(web, client, status, meaning):
    web.will(DROP, failure(status))
    if (client, status) == ("requests", 429):
        meaning = None  # Its RetryError has no status.

    assert http_errors(error_of(RETRYING[client], web.url)) is meaning
    assert len(web.seen) == 2


@pytest.mark.parametrize(
    "call",
    [*RETRYING.values(), with_stripe, with_async_stripe],
    ids=[*RETRYING, "stripe", "stripe, async"],
)
def test_a_retry_that_cannot_connect_is_no_proof(web, call):
    def go_down(handler):
        web.shutdown()
        web.socket.shutdown(socket.SHUT_RDWR)  # It stops listening, and the port stays ours.

    web.will(go_down)

    assert (http_errors(error_of(call, web.url)), len(web.seen)) == (Unavailable, 1)


@pytest.mark.parametrize("call", [with_stripe, with_async_stripe])
def test_a_429_from_stripe_is_proof_only_with_its_retries_off(web, nobody, call):
    """Its rate limiter answers before the key is looked up. A 400 is the key's first answer."""
    busy, invalid = (failure(status, {"error": {"message": "No"}}) for status in (429, 400))
    web.will(DROP, busy, DROP, busy, busy, busy, invalid)

    assert http_errors(error_of(call, web.url)) is Unavailable
    assert http_errors(error_of(call, web.url, retries=0, max_network_retries=1)) is Unavailable
    assert http_errors(error_of(call, web.url, retries=0)) is NotSent
    assert http_errors(error_of(call, web.url, max_network_retries=0)) is NotSent
    assert http_errors(error_of(call, web.url)) is Refused
    assert http_errors(error_of(call, nobody, retries=0)) is NotSent


def test_stripes_module_retries_by_default(web, monkeypatch):
    monkeypatch.setattr(stripe, "api_base", web.url)
    web.will(DROP, failure(429, {"error": {"message": "No"}}))

    error = error_of(stripe.Refund.create, charge="ch_1", api_key="none")

    assert (http_errors(error), len(web.seen)) == (Unavailable, 2)


@pytest.mark.parametrize("client", ["botocore", "openai", "requests"])
def test_a_retry_that_was_allowed_but_not_made_takes_no_proof_away(web, client):
    web.will(failure(400))

    assert http_errors(error_of(RETRYING[client], web.url)) is Refused


def test_a_retry_after_a_plain_refusal_takes_no_proof_away(web, nobody):
    web.will(*[failure(429, Retry_After=0), failure(400)] * 2)
    handlers = [http_retry.RateLimitErrorRetryHandler()]

    assert http_errors(error_of(with_patient_requests, web.url)) is Refused
    assert http_errors(error_of(with_slack, web.url, handlers=handlers)) is Refused
    assert http_errors(error_of(with_patient_requests, nobody)) is NotSent
    assert http_errors(error_of(RETRYING["aiohttp"], nobody)) is NotSent


@pytest.mark.parametrize("client", ["slack", "slack, async"])
@pytest.mark.parametrize(
    ("code", "meaning"),
    [("channel_not_found", Refused), ("ratelimited", NotSent), ("fatal_error", None), ([], None)],
)
def test_slack_refuses_with_a_200(web, client, code, meaning):
    web.will(failure(200, {"error": code}))

    assert http_errors(error_of(client, web.url)) is meaning


@pytest.mark.parametrize(
    ("status", "code", "meaning"),
    [
        (400, "ThrottlingException", NotSent),
        (503, "SlowDown", NotSent),
        (400, "IdempotentParameterMismatch", KeyConflict),
        (400, "RequestTimeout", None),
        (400, "QueueDoesNotExist", Refused),
    ],
)
def test_the_code_of_an_aws_error_counts_before_its_status(web, status, code, meaning):
    web.will(failure(status, {"__type": code}))

    assert http_errors(error_of("botocore", web.url)) is meaning


def test_a_request_that_botocore_cannot_build_is_refused(web):
    assert (http_errors(error_of("botocore", web.url, message=7)), web.seen) == (Refused, [])
    assert http_errors(botocore.exceptions.NoCredentialsError()) is Refused


def test_twilios_newer_errors_are_read_too(web):
    web.will(failure(400, {"type": "invalid", "title": "No", "status": 400, "code": 21211}))

    error = error_of("twilio", web.url)

    assert (type(error).__name__, http_errors(error)) == ("TwilioServiceException", Refused)


def test_an_error_raised_while_handling_a_refusal_is_unknown(web):
    web.will(failure(429))
    later = TimeoutError()
    later.__context__ = error_of("requests", web.url)

    assert http_errors(later) is None
