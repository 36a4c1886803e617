"""Every request to Stripe. The key is read here, when it is needed, and goes nowhere else."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import stripe
from django.conf import settings

from durable_agent import NotSent, current
from project.refunds.schemas import Claim

CHECK_SECONDS = 10  # For a request outside an attempt, which has no deadline.


def get_charge(claim: Claim) -> stripe.Charge:
    with _client() as client:
        return client.v1.charges.retrieve(claim.charge)


def list_charges(email: str) -> list[stripe.Charge]:
    """The last 20 charges of each customer with exactly this address, newest first."""
    if not email:  # With no address to filter by, Stripe could list every customer.
        return []
    with _client() as client:
        return [
            charge
            for customer in client.v1.customers.list({"email": email})
            for charge in client.v1.charges.list({"customer": customer.id, "limit": 20})
        ]


def create_refund(claim: Claim, key: str) -> stripe.Refund:
    """Stripe de-duplicates on the header. The copy in the metadata is for `find_refunds`."""
    with _client() as client:
        return client.v1.refunds.create(
            {"charge": claim.charge, "amount": claim.cents, "metadata": {"operation": key}},
            {"idempotency_key": key},
        )


def find_refunds(claim: Claim, key: str) -> list[stripe.Refund]:
    """A list, read to its last page. Unlike Stripe's search, it does not lag."""
    with _client() as client:
        refunds = client.v1.refunds.list({"charge": claim.charge, "limit": 100}).auto_paging_iter()
        return [one for one in refunds if getattr(one.metadata, "operation", None) == key]


@contextmanager
def _client() -> Iterator[stripe.StripeClient]:
    """No retries and no redirects, so that an error tells whether the request was applied."""
    key, base = _key(), _base()
    # The SDK's default transport follows redirects, and this one does not.
    http = stripe.HTTPXClient(timeout=current().remaining or CHECK_SECONDS, allow_sync_methods=True)
    with closing(http):
        yield stripe.StripeClient(
            key, base_addresses={"api": base}, max_network_retries=0, http_client=http
        )


def _key() -> str:
    key: str = settings.STRIPE_API_KEY.strip()
    if not key:
        raise NotSent("STRIPE_API_KEY is not set. Set it in the worker's environment.")
    if not re.fullmatch(r"\w+", key, re.ASCII):  # The HTTP client would quote it in its error.
        raise NotSent("STRIPE_API_KEY holds more than letters, digits and _. Copy it again.")
    return key


def _base() -> str:
    base: str = settings.STRIPE_API_BASE.rstrip("/")
    address = urlsplit(base)
    if address.scheme != "https" and address.hostname not in ("127.0.0.1", "::1", "localhost"):
        raise NotSent("STRIPE_API_BASE would expose the key. Use https, or a loopback address.")
    return base
