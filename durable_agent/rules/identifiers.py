"""What a run is called and whom it concerns: the values that are accepted, and their equality."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple, Self, TypeAlias
from uuid import UUID

from django.utils.functional import Promise

from durable_agent.errors import InvalidValue
from durable_agent.text import storable

One: TypeAlias = str | int | UUID
About: TypeAlias = One | Iterable[One]

MAX_LENGTH = 1_000
MAX_FOR_A_RUN = 100  # In one call. Each child of the run gets a copy of them all.

_NAMED_ADDRESS = re.compile(r".*<([^<>]+@[^<>]+)>", re.DOTALL)


class IdentifierKind(StrEnum):
    TITLE = "title"
    ABOUT = "about"  # Of the whole run, and passed on to the runs that stem from it.
    RECIPIENT = "recipient"  # From the `about=` option of a paid call or a send.
    FORMER = "former"  # A recipient whom a reviewer edited out. The first approval still has them.
    PROVIDER_ID = "provider_id"  # A provider's own id for an effect that has another in the ledger.


#: The kinds that say whom a run concerns. The others are only for the search box.
NAMING = (IdentifierKind.ABOUT, IdentifierKind.RECIPIENT, IdentifierKind.FORMER)


class Description(NamedTuple):
    """A checked `title=` and `about=`."""

    title: str = ""
    about: tuple[str, ...] = ()

    @classmethod
    def of(cls, title: object, about: object) -> Self:
        texts = () if about is None else texts_of(about)
        if len(texts) > MAX_FOR_A_RUN:
            raise InvalidValue(
                f"about= has {len(texts):,} identifiers, and the limit is {MAX_FOR_A_RUN}. "
                "Start a run for each customer, or name the group that they belong to."
            )
        if not isinstance(title, str | Promise | None):
            raise InvalidValue(f"title= was given a {type(title).__name__}. Give it text.")
        return cls(_fit(str(title or ""), "title="), texts)


def texts_of(about: object) -> tuple[str, ...]:
    """One identifier or several, as text and without repeats. No error quotes one."""
    is_several = isinstance(about, Iterable) and not isinstance(
        about, str | bytes | Mapping | Promise
    )
    found: dict[str, str] = {}
    for one in about if is_several else [about]:  # type: ignore[attr-defined]
        if isinstance(one, bool) or not isinstance(one, One):
            what = "None" if one is None else f"a {type(one).__name__}"
            raise InvalidValue(
                f"An identifier in about= is {what}. Give text, a whole number or a UUID, such as "
                "an address or a row's pk, or a list of those."
            )
        text = _fit(str(one).strip(), "An identifier in about=")
        if not (key := normalized(text)):
            raise InvalidValue(
                "An identifier in about= is blank, so it names nobody. Leave it out."
            )
        found.setdefault(key, text)
    return tuple(found.values())


def normalized(text: str) -> str:
    """The form in which two identifiers are compared. Stored hashes depend on it, so it is fixed.

    Letter case, outer spaces and Unicode's spellings do not count, and `Ann <ann@example.com>` is
    its address.
    """
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold()).strip()
    named = _NAMED_ADDRESS.fullmatch(text) if len(text) <= MAX_LENGTH else None
    return named[1].strip() if named else text


def _fit(text: str, what: str) -> str:
    if len(text) > MAX_LENGTH:
        raise InvalidValue(
            f"{what} has {len(text):,} characters, and the limit is {MAX_LENGTH:,}. Shorten it."
        )
    if storable(text) != text:
        raise InvalidValue(f"{what} holds a NUL or a lone surrogate, which no database takes.")
    return text
