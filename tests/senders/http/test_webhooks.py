"""Our webhooks, as the standard's own library and its test vector judge them."""

import json
from datetime import UTC, datetime, timedelta
from io import StringIO
from pathlib import Path
from unittest import mock

import pytest
import standardwebhooks
from django.core.management import call_command

from durable_agent import current
from durable_agent.senders import HttpReply, Webhook, WebhookTask, deliver_webhook
from durable_agent.senders.http import credentials, delivery
from durable_agent.senders.http.config import Secret
from tests.senders.conftest import freeze_until_resent
from tests.senders.http.conftest import KEY, KEYED, TOKEN, WHSEC, outcomes
from tests.senders.web import DROP, answer
from tests.support.world import advance, approved, fresh, started

VECTOR = Path(__file__).parents[4] / "shared/data/vectors/standard-webhooks.json"
OTHER = "whsec_YW5vdGhlciBrZXksIGZvciByb3RhdGlvbg=="


def verified(seen, key=WHSEC):
    return standardwebhooks.Webhook(key).verify(seen.body, dict(seen.headers))


def test_a_webhook_verifies_under_its_key_alone(web, post):
    payload = {"type": "paid", "data": {"name": "Zoë \u2028 😀", "sum": 1.5, "$uuid": None}}

    run = post(payload=payload, auth="api")

    [seen] = web.seen
    assert verified(seen) == payload
    assert seen.headers["webhook-id"] == str(run.operations.get().id)
    assert seen.headers["Authorization"] == f"Bearer {TOKEN}"
    assert WHSEC[6:] not in str(seen.headers)
    with pytest.raises(standardwebhooks.WebhookVerificationError):
        verified(seen, OTHER)


def test_during_a_rotation_it_verifies_under_both_keys(web, post, allow):
    allow(web.host, signing=f"{OTHER} {WHSEC}")

    post()

    assert verified(web.seen[0]) == verified(web.seen[0], OTHER) == {"type": "paid"}


def test_a_retry_has_the_same_id_and_a_fresh_timestamp(web, post):
    web.will(answer(429))
    with mock.patch.object(delivery, "datetime") as clock:
        clock.now.return_value = datetime.now(UTC) - timedelta(hours=1)
        post()

    advance(60)

    first, second = web.seen
    assert (first.headers["webhook-id"], first.body) == (second.headers["webhook-id"], second.body)
    assert verified(second) == {"type": "paid"}
    with pytest.raises(standardwebhooks.WebhookVerificationError, match="too old"):
        verified(first)


@pytest.mark.parametrize(
    ("options", "state", "attempts"),
    [(KEYED, "blocked", ["unknown"]), ({"webhook_key": KEY}, "completed", ["unknown", "success"])],
)
def test_only_a_receiver_that_de_duplicates_gets_a_repeat(
    web, post, allow, options, state, attempts
):
    allow(web.host, **options)
    web.will(DROP)

    run = post(url=f"{web.url}/orders")
    advance(60)

    assert (fresh(run).state, outcomes(run), len(web.seen)) == (state, attempts, len(attempts))
    assert "Idempotency-Key" not in web.seen[0].headers


@pytest.mark.parametrize("options", [{}, {"ref": "id"}], ids=["no ref", "our id as the ref"])
def test_two_deliveries_of_one_id_are_a_duplicate(database, web, allow, task, reviewer, options):
    def hook(webhook: Webhook) -> HttpReply:
        web.will(answer(200, {"id": current().idempotency_key}))
        reply = deliver_webhook(webhook)
        freeze_until_resent(reviewer)
        return reply

    allow(web.host, **options)
    event = {"url": web.url, "secret": "hooks", "payload": {}}

    run = approved(started(task(WebhookTask, hook).s(event)), reviewer)

    assert (len(web.seen), run.operations.get().verdict) == (2, "duplicate")


@pytest.mark.skipif(not VECTOR.exists(), reason="The standard's vector is public data, not here.")
def test_the_standards_own_vector():
    vector = json.loads(VECTOR.read_text())
    secret = Secret(value=vector["secret"], hosts=["hooks.invalid"])
    at = datetime.fromtimestamp(vector["timestamp"], UTC)

    assert credentials.signed(secret, vector["id"], at, vector["payload"].encode()) == {
        "webhook-id": vector["id"],
        "webhook-timestamp": str(vector["timestamp"]),
        "webhook-signature": vector["signature"],
    }


def test_an_unknown_webhook_is_shown_with_the_id_that_its_receiver_got(web, post):
    web.will(DROP)
    run = post()

    call_command("durable", "show", str(run.pk), "--json", stdout=(out := StringIO()))

    [seen], [shown] = web.seen, json.loads(out.getvalue())["operations"]
    assert shown["look_for"] == {
        "webhook-id": seen.headers["webhook-id"],
        "URL": f"{web.url}/events",
    }
