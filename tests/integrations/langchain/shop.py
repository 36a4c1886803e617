"""Tools for the tests' agents, and the ways to run one."""

import pytest

from tests.support.provider import provider

sync_and_async = pytest.mark.parametrize("way", ["invoke", "ainvoke"])

FIND, REFUND = ("find_order", {"order": 1}), ("refund", {"order": 1})


def find_order(order: int) -> str:
    """Look an order up."""
    provider.call("find_order", order)
    return f"found {order}"


def refund(order: int, cents: int = 500) -> str:
    """Pay an order back."""
    provider.call("refund", order)
    return f"refunded {order}"
