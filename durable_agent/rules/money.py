"""Money, counted in billionths of a dollar: exact on every database, and finer than any token."""

from decimal import Decimal, InvalidOperation
from typing import TypeAlias

from durable_agent.errors import InvalidValue

Dollars: TypeAlias = Decimal | float | str

_NANO = 10**9
_MAX_DOLLARS = 10**6


def nanos(usd: Dollars, what: str) -> int:
    try:
        if 0 <= (amount := Decimal(str(usd))) <= _MAX_DOLLARS:
            return round(amount * _NANO)
    except InvalidOperation:
        pass
    raise InvalidValue(f"{what} is {usd!r}. Give dollars, from 0 to {_MAX_DOLLARS:,}.")


def dollars(nano_usd: int) -> Decimal:
    return Decimal(nano_usd) / _NANO


def money(nano_usd: int) -> str:
    """In cents, or with as many more digits as a small amount needs."""
    if 0 < nano_usd < 1_000:
        return "under $0.000001"
    whole, _, fraction = f"{dollars(nano_usd):,.{2 if nano_usd >= _NANO else 6}f}".partition(".")
    return f"${whole}.{fraction.rstrip('0').ljust(2, '0')}"
