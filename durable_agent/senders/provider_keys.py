"""The idempotency contracts that providers publish, as `provider_key=` values.

Each takes a name for the place where its keys hold, such as an account's id. The name is stored
in the ledger, so it must not be an API key. Change it when you change the account.
"""

import re
from datetime import timedelta

from durable_agent.errors import InvalidValue
from durable_agent.rules.policies import ProviderKey

API_KEY = re.compile(r"[sr]k_(live|test|org)_|whsec_|re_\w{20}|xkeysib-")


def stripe_v1_key(account: str) -> ProviderKey:
    """Stripe's `/v1` API keeps a key for 24 hours. A repeat gets the first answer, even a 500."""
    return _key("stripe-v1", account, timedelta(hours=24))


def stripe_v2_key(account: str) -> ProviderKey:
    """Stripe's `/v2` API keeps a key for 30 days, in one account or sandbox.

    A repeat finishes work that had failed. Do not count on changed parameters being refused.
    """
    return _key("stripe-v2", account, timedelta(days=30))


def resend_key(account: str) -> ProviderKey:
    """Resend's `/emails` and `/emails/batch` keep the header `Idempotency-Key` for 24 hours.

    Anymail's Resend backend does not send that HTTP header, so this does not hold for `send_email`.
    """
    return _key("resend", account, timedelta(hours=24))


def brevo_key(account: str) -> ProviderKey:
    """Brevo's transactional e-mail keeps the body's `headers.idempotencyKey` for 15 minutes.

    `send_http` cannot put the key there, so write a task that does.
    """
    return _key("brevo", account, timedelta(minutes=15))  # Brevo has published both 15 and 30.


def _key(provider: str, account: str, retention: timedelta) -> ProviderKey:
    if not isinstance(account, str) or not account.strip() or API_KEY.match(account):
        raise InvalidValue(
            f"The account of a {provider} key is blank, is not text, or looks like an API key. "
            "It is stored in the ledger: give the account's id, or a name such as 'live'."
        )
    return ProviderKey(f"{provider}:{account}", retention)
