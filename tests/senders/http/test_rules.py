"""Bad input, the allow-list and the secrets' bindings. No test here may open a connection."""

import os
import socket
import subprocess
import sys

import pytest
from django.core import checks
from django.core.exceptions import ImproperlyConfigured

from durable_agent import InvalidValue, senders
from durable_agent.senders import HttpRequest, Webhook, send_http, verify_http, verify_webhook
from durable_agent.senders.http.checks import provider_key
from tests.senders.http.conftest import KEY, TOKEN, WHSEC

HOST = "api.shop.invalid"
URL = f"https://{HOST}/orders"


@pytest.fixture(autouse=True)
def no_connections(monkeypatch):
    for name in ("create_connection", "getaddrinfo"):
        monkeypatch.setattr(socket, name, lambda *_, **__: pytest.fail("It connected."))


@pytest.mark.django_db
@pytest.mark.parametrize(
    "fields",
    [
        *[
            {"url": url}
            for url in (
                f"http://{HOST}/",
                "http://localhost.invalid/",
                "http://127.0.0.1.invalid/",
                f"ftp://{HOST}/",
                f"//{HOST}/",
                "https:///orders",
                f"https://ada:hunter2@{HOST}/",
                f"https://{HOST}@other.invalid/",
                f"https://@{HOST}/",
                f"https://{HOST}\\@other.invalid/",
                f"https://other.invalid\\.{HOST}/",
                f"https://other.invalid#.{HOST}/",
                f"https://{HOST}./",
                f"https://{HOST}%2eother.invalid/",
                f"https://{HOST}:0/",
                f"https://{HOST}:65979/",
                f"https://{HOST}:hunter2/",
                f"https://{HOST}/a\nb",
                f"https://{HOST}/\u202e",
                f"https://{HOST}/v1/%2e%2e/admin",
            )
        ],
        *[
            {"headers": {name: "hunter2"}}
            for name in (
                *("Authorization", "cookie", "Proxy-Authorization", "X-Api-Key", "X-Auth-Token"),
                *("HOST", "Content-Length", "Transfer-Encoding", "X-Forwarded-Host", "Host "),
                *("Idempotency-Key", "idempotency_key", "Webhook-Id", "X-HTTP-Method-Override"),
            )
        ],
        {"headers": {"X-Note": "hunter2\r\nHost: other.invalid"}},
        {"headers": {"X-Note": "a", "x-note": "b"}},
        {"auth": "Bearer hunter2"},
        {"auth": "sk_live_hunter2"},
        {"method": "GET"},
        {"payload": {"n": float("nan")}},
        {"text": "\ud800"},
        {"text": "a", "form": {}},
        {"verify": False},
    ],
    ids=lambda fields: ascii(fields)[:70],
)
def test_a_bad_request_is_refused_at_the_start_and_not_quoted(fields):
    with pytest.raises(InvalidValue, match=next(iter(fields))) as refusal:
        send_http.delay({"url": URL} | fields)

    assert "hunter2" not in str(refusal.value)


def test_a_signing_key_in_place_of_its_name_is_refused():
    with pytest.raises(ValueError, match="HTTP_SECRETS") as refusal:
        Webhook(url=URL, payload={}, secret=WHSEC.rstrip("="))

    assert "c2lnbm" not in str(refusal.value)


@pytest.mark.parametrize(
    ("entry", "url", "reviewed"),
    [
        (HOST, "HTTPS://API.Shop.invalid:443/a/../b", f"https://{HOST}/b"),
        ("API.shop.invalid:443", URL, URL),
        (f"{HOST}:8443", f"https://{HOST}:8443/?to=a@b", f"https://{HOST}:8443/?to=a@b"),
        ("bücher.invalid", "https://xn--bcher-kva.invalid/", "https://xn--bcher-kva.invalid/"),
        ("xn--bcher-kva.invalid", "https://Bücher.invalid/", "https://xn--bcher-kva.invalid/"),
        ("[::1]:8000", "http://[::1]:8000/", "http://[::1]:8000/"),
        ("localhost:80", "http://localhost/", "http://localhost/"),
    ],
)
def test_an_allowed_host_passes_in_any_spelling(allow, entry, url, reviewed):
    allow(entry)
    request = HttpRequest(url=url, auth="api")

    assert request.url == reviewed
    assert verify_http(request) == {
        "host": "allowed",
        "tls": "verification required" if "https" in reviewed else "waived for loopback",
        "secrets": "bound to the host",
    }


@pytest.mark.parametrize(
    "url",
    [
        f"https://{HOST}.other.invalid/",
        f"https://x{HOST}/",
        f"https://eu.{HOST}/",
        "https://shop.invalid/",
        f"https://{HOST}:8443/",
        "https://\u0430pi.shop.invalid/",
        f"https://other.invalid/{HOST}",
        f"https://other.invalid?@{HOST}",
        "http://127.0.0.1/",
        "https://localhost/",
    ],
)
def test_any_other_host_is_held(allow, url):
    allow(HOST)

    with pytest.raises(ImproperlyConfigured, match="HTTP_HOSTS"):
        verify_http(HttpRequest(url=url))


def test_no_host_is_allowed_by_default():
    with pytest.raises(ImproperlyConfigured, match=f"add '{HOST}'"):
        verify_http(HttpRequest(url=URL))


@pytest.mark.parametrize(
    ("fields", "finding"),
    [
        ({"url": "https://other.invalid/"}, "is not for other.invalid"),
        ({"url": "https://other.invalid/", "auth": "api"}, r"\['api'\] is not for other"),
        ({"auth": "SECRET_KEY"}, "is not set"),
        ({"secret": "SECRET_KEY"}, "is not set"),
        ({"auth": "hooks"}, "only signs"),
        ({"secret": "api"}, "does not sign"),
    ],
)
def test_a_secret_serves_only_its_hosts_and_its_purpose(allow, configure, fields, finding):
    allow(HOST)
    configure(HTTP_HOSTS={HOST: {}, "other.invalid": {}})

    with pytest.raises(ImproperlyConfigured, match=finding):
        verify_webhook(Webhook(**{"url": URL, "payload": {}, "secret": "hooks"} | fields))


@pytest.mark.parametrize("value", [None, " ", "hunter2", "whsec_" + "A" * 25])
def test_a_signing_key_that_is_unfit_is_held(allow, value):
    allow(HOST, signing=value)

    with pytest.raises(ImproperlyConfigured, match=r"no 'value'|not a signing key"):
        verify_webhook(Webhook(url=URL, payload={}, secret="hooks"))


@pytest.mark.parametrize(
    ("value", "headers", "finding"),
    [(f"{TOKEN}\n", {}, "line breaks"), (TOKEN, {"x_pass": "mine"}, "header of the secret")],
)
def test_a_secret_needs_its_header_clean_and_to_itself(configure, value, headers, finding):
    secret = {"value": value, "hosts": [HOST], "header": "X-Pass"}
    configure(HTTP_HOSTS={HOST: {}}, HTTP_SECRETS={"api": secret})

    with pytest.raises(ImproperlyConfigured, match=finding):
        verify_http(HttpRequest(url=URL, auth="api", headers=headers))


@pytest.mark.parametrize(
    ("method", "path", "key"),
    [
        ("POST", "/emails?x=1", KEY),
        ("PUT", "/v2/a/b", KEY),
        ("DELETE", "/emails", None),
        ("POST", "/emails/1/cancel", None),
        ("POST", "/v2/../domains", None),
    ],
)
def test_a_key_holds_only_on_the_declared_endpoints(allow, method, path, key):
    allow(HOST, provider_keys={"POST /emails": KEY, "* /v2/*": KEY})

    assert provider_key(HttpRequest(url=f"https://{HOST}{path}", method=method)) == key
    assert provider_key(Webhook(url=f"https://{HOST}{path}", payload={}, secret="a")) is None


@pytest.mark.parametrize(
    ("values", "code"),
    [
        ({"HTTP_HOSTS": [HOST]}, "E003"),
        ({"HTTP_SECRETS": TOKEN}, "E003"),
        ({"HTTP_HOSTS": {"*.shop.invalid": {}}}, "E009"),
        ({"HTTP_HOSTS": {URL: {}}}, "E009"),
        ({"HTTP_HOSTS": {HOST: {}, HOST.upper(): {}}}, "E009"),
        ({"HTTP_HOSTS": {HOST: {"provider_key": KEY}}}, "E009"),
        ({"HTTP_HOSTS": {HOST: {"provider_keys": {"/orders": KEY}}}}, "E009"),
        ({"HTTP_HOSTS": {HOST: {"provider_keys": {"* /*": senders.brevo_key("live")}}}}, "E009"),
        ({"HTTP_SECRETS": {"api": TOKEN}}, "E009"),
        ({"HTTP_SECRETS": {TOKEN: {}}}, "E009"),
        ({"HTTP_SECRETS": {"api": {"value": TOKEN, "hosts": []}}}, "E009"),
        ({"HTTP_SECRETS": {"api": {"value": TOKEN, "hosts": [HOST], "header": "Host"}}}, "E009"),
    ],
)
def test_a_wrong_setting_is_a_system_check_that_quotes_no_secret(configure, values, code):
    configure(**values)

    [error] = checks.run_checks(tags=["durable_agent"])

    assert error.id == f"durable_agent.{code}"
    assert TOKEN not in str(error)


@pytest.mark.parametrize(
    ("name", "hours"), [("stripe_v1", 24), ("stripe_v2", 720), ("resend", 24), ("brevo", 0.25)]
)
def test_a_ready_made_key_is_scoped_to_an_account_that_is_no_secret(name, hours):
    key = getattr(senders, f"{name}_key")

    assert key("live").retention.total_seconds() == hours * 3600
    assert key("live").scope == f"{name.replace('_', '-')}:live"
    for account in ("", "sk_live_123"):
        with pytest.raises(InvalidValue, match="account's id"):
            key(account)


WITHOUT_EXTRAS = """
import sys
sys.modules.update(httpx=None, standardwebhooks=None, anymail=None)
import django, tests.site
django.setup()
django.core.management.call_command("check", tags=["durable_agent"])
tests.site.app.tasks["durable_agent.send_webhook"]
tests.site.app.tasks["durable_agent.send_http"].delay({"url": "https://shop.invalid/"})
"""


def test_without_the_extras_a_site_starts_and_a_sender_names_the_fix(tmp_path):
    settings = "from durable_agent.senders import resend_key\nfrom tests.settings import *"
    (tmp_path / "bare.py").write_text(settings)
    environment = os.environ | {"DJANGO_SETTINGS_MODULE": "bare", "PYTHONPATH": str(tmp_path)}

    ended = subprocess.run(
        [sys.executable, "-c", WITHOUT_EXTRAS], env=environment, capture_output=True, text=True
    )

    assert "no issues" in ended.stdout
    assert "Run: pip install 'httpx>=" in ended.stderr.splitlines()[-1]
