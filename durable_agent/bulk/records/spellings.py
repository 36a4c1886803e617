"""Numbers, dates, booleans and choices, as people type them and spreadsheets save them.

Each reader gives the text that a clean file would hold. It never guesses: where there are two
readings, the other cells of the column decide, or else it raises `Unclear`.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import date, time
from typing import Any, NamedTuple, Self, TypeVar

T = TypeVar("T")

#: A longer cell is none of these things, and is left to the annotation.
MAX_LENGTH = 100

_ASCII = {
    **{code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)},  # Full-width letters and digits.
    ord("\N{MINUS SIGN}"): ord("-"),
    ord("\N{EN DASH}"): ord("-"),
    ord("\N{RIGHT SINGLE QUOTATION MARK}"): ord("'"),
}

# A spreadsheet saves its booleans in the language of its user.
_TRUE = "true yes y on t 1 1.0 1,0 x ja oui si sí sì sim wahr vrai verdadero verdadeiro vero waar"
_FALSE = "false no n off f 0 0.0 0,0 nein nee non não falsch faux falso onwaar"
_BOOLEANS = dict.fromkeys(_TRUE.split(), True) | dict.fromkeys(_FALSE.split(), False)

# By decimal mark. Groups have three digits, or two before the last as in India.
_NUMBERS = {
    mark: re.compile(
        rf"(?P<whole>[0-9]*|[1-9][0-9]{{0,2}}(?P<gap>[{other} '])"
        r"(?:(?:[0-9]{3}(?P=gap))*|(?:[0-9]{2}(?P=gap))*)[0-9]{3})"
        rf"(?:[{mark}](?P<fraction>[0-9]+))?(?P<exponent>e[-+]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}
_NEGATIVE = re.compile(r"-(.+)|(.+)-|\((.+)\)")

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    name[:length]: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for length in (3, 4, None)
}
_TIME = re.compile(
    r"([0-9]{1,2}):([0-9]{2})(?::([0-9]{2})(?:[.,]([0-9]+))?)?"
    r" ?(?:([ap])\.?m\.?)? ?(z|utc|[-+][0-9]{2}:?[0-9]{2})?"
)
_DATE = re.compile(
    r"(?P<first>[a-z]+|[0-9]{1,4})(?:st|nd|rd|th)?(?P<gap>[-/. ]) ?"
    r"(?P<second>[a-z]+|[0-9]{1,2})(?:st|nd|rd|th)?[-/.,]? ?(?<![0-9])"
    r"(?P<third>[0-9]{1,4})(?:(?:t|,? )(?P<time>.+))?"
)


class Unclear(Exception):
    """What is wrong with a text, and the fix. It follows the words "'amount' is '1.234', "."""


class Notation(NamedTuple):
    """How one column is written, as shown by those of its cells that have only one reading."""

    separator: str = ","
    decimal_marks: frozenset[str] = frozenset()
    day_first: frozenset[bool] = frozenset()

    @classmethod
    def of(cls, column: Iterable[str], kinds: Collection[str], separator: str) -> Self:
        texts = {_tidy(text) for text in column if len(text) <= MAX_LENGTH}
        marks: list[Collection[str]] = []
        if "number" in kinds:
            marks = [_numbers(text) for text in texts]
        elif "integer" in kinds:
            marks = [_marks_of_an_integer(text, separator) for text in texts]
        orders = [_dates(text) for text in texts] if {"date", "date-time"} & {*kinds} else []
        return cls(separator, _unambiguous_readings(marks), _unambiguous_readings(orders))


def number(text: str, notation: Notation) -> str:
    readings = _numbers(_tidy(text))
    if not readings:
        raise Unclear(
            "which is not a number. Write one such as 1250 or 24.90, with no currency or unit."
        )
    if len(set(readings.values())) == 1:
        return next(iter(readings.values()))
    if len(notation.decimal_marks) == 1:
        return readings[min(notation.decimal_marks)]
    whole, decimal = sorted(readings.values(), key=len)
    raise Unclear(
        f"where the {'dot' if decimal == readings['.'] else 'comma'} could mark thousands or "
        f"decimals. Write {whole} or {decimal}0."
    )


def moment(text: str, notation: Notation) -> str:
    """Return a date in ISO 8601, with its time if it has one."""
    readings, found = _dates(tidy := _tidy(text)), _DATE.fullmatch(tidy)
    if not (readings and found):
        raise Unclear("which is not a date with its year in full. Write it as 2030-01-31.")
    # No spreadsheet writes month.day.year, so dots show that the day is first.
    orders = notation.day_first | ({True} if found["gap"] == "." else set())
    days = sorted(set(readings.values()))
    if len(days) > 1 and len(orders) != 1:
        raise Unclear(f"where the day or the month could be first. Write {days[0]} or {days[1]}.")
    day = days[0] if len(days) == 1 else readings[min(orders)]
    return f"{day}T{time_of_day(found['time'])}" if found["time"] else str(day)


def time_of_day(text: str) -> str:
    if found := _TIME.fullmatch(_tidy(text)):
        hours, minutes, seconds, fraction, half, zone = found.groups("")
        hour = int(hours) % 12 + 12 * (half == "p") if half else int(hours)
        with suppress(ValueError):
            clock = time(hour, int(minutes), int(seconds or 0))
            if not half or 1 <= int(hours) <= 12:
                return f"{clock}{fraction and '.'}{fraction}{'Z' if zone.isalpha() else zone}"
    raise Unclear("whose time cannot be read. Write it as 14:30, or with an offset as 14:30+01:00.")


def boolean(text: str) -> bool:
    if (found := _BOOLEANS.get(_word(text))) is None:
        raise Unclear("which is neither true nor false. Write true or false.")
    return found


def choice(text: str, choices: Collection[Any]) -> Any:
    """Return the one choice that the text means.

    Letter case, a closing period and what joins the words are ignored. Signs and digits are not.
    """
    if text in choices:
        return text
    alike = [one for one in choices if _word(str(one)) == _word(text)]
    if len(alike) == 1:
        return alike[0]
    offered = list(alike or choices)
    listed = " or ".join(map(repr, offered[:20])) + (" or …" if offered[20:] else "")
    raise Unclear(f"which is {'like several' if alike else 'none'} of its choices. Write {listed}.")


def _tidy(text: str) -> str:
    """Normalize case, spaces and full-width characters. NFKC would also turn 10² into 102."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_ASCII).casefold().split())


def _word(text: str) -> str:
    return re.sub(r"(?<=[^\W\d])[ _-]+(?=[^\W\d])", " ", _tidy(text)).removesuffix(".")


def _unambiguous_readings(cells: Iterable[Collection[T]]) -> frozenset[T]:
    """Return the readings of those cells that can be read in only one way."""
    return frozenset(next(iter(readings)) for readings in cells if len(readings) == 1)


def _numbers(text: str) -> dict[str, str]:
    """Return the number that the text would mean, for each decimal mark under which it is valid."""
    negative = _NEGATIVE.fullmatch(text)
    digits = "".join(negative.groups("")) if negative else text.removeprefix("+")
    readings = {}
    for mark, pattern in _NUMBERS.items():
        found = pattern.fullmatch(digits)
        if found and (found["whole"] or found["fraction"]):
            whole = re.sub(r"\D", "", found["whole"]) or "0"
            fraction = f".{found['fraction']}" if found["fraction"] else ""
            readings[mark] = f"{'-' * bool(negative)}{whole}{fraction}{found['exponent'] or ''}"
    return readings


def _marks_of_an_integer(text: str, separator: str) -> Collection[str]:
    """Return the decimal marks under which a cell of an integer column can be read.

    1,200 in a comma-separated file counts as twelve hundred, and so does 1.200 in a file with
    semicolons, since the other reading would not be a whole number.
    """
    readings, usual = _numbers(text), {",": ".", ";": ","}.get(separator, "")
    fractional = {mark for mark, one in readings.items() if re.search(r"\.0*[1-9]", one)}
    return readings.keys() - fractional if usual in readings.keys() - fractional else readings


def _dates(text: str) -> dict[bool, date]:
    """Return the date that the text would mean, keyed by whether the day comes first."""
    if not (found := _DATE.fullmatch(text)):
        return {}
    first, second, year = found["first"], found["second"], found["third"]
    if first.isdecimal() and len(first) == 4:
        year, orders = first, [(second, found["third"])] * 2
    elif first in _MONTHS or second in _MONTHS:
        orders = [(first, second) if first in _MONTHS else (second, first)] * 2
    else:
        orders = [(first, second), (second, first)]
    readings = {}
    for is_day_first, (month, day) in zip((False, True), orders, strict=True):
        with suppress(ValueError):
            readings[is_day_first] = date(int(year), int(_MONTHS.get(month, month)), int(day))
    return readings if len(year) == 4 else {}
