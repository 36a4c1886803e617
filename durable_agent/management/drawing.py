"""The pieces that reports are drawn from. No text is ever read as markup or terminal codes."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import islice
from typing import Any

from django.utils import timezone
from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from durable_agent.codec.files import File, with_files
from durable_agent.text import storable

MAX_TITLE = 200

_BEYOND_ASCII = re.compile(r"[^\n\t -~\u200c\u200d]")  # Emoji and Persian need the two joiners.
_UNSEEN = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})
_COLORS = {
    **dict.fromkeys(["completed", "done", "sent", "healthy"], "green"),
    **dict.fromkeys(["waiting", "pending", "held", "in_flight", "uncertain"], "yellow"),
    **dict.fromkeys(["not_sent_yet", "partly_sent"], "yellow"),
    **dict.fromkeys(["not_sent", "given_up", "disputed"], "bold red"),
    **dict.fromkeys(["blocked", "failed", "unknown", "duplicate", "key_conflict"], "bold red"),
}

BLANK = Text()


def printable(text: str) -> str:
    """Spell out what a terminal would obey or hide: escapes, bidi controls, lone surrogates."""

    def spell(match: re.Match[str]) -> str:
        unseen = unicodedata.category(match[0]) in _UNSEEN
        return match[0].encode("unicode_escape").decode() if unseen else match[0]

    return _BEYOND_ASCII.sub(spell, text)


def line(value: object, style: str = "") -> Text:
    return value if isinstance(value, Text) else Text(printable(str(value)), style)


def heading(title: str) -> Text:
    return line(f"\n{title}", "bold")


def command(arguments: str) -> Text:
    return line(f"  manage.py durable {arguments}", "cyan")


def state(name: str, reason: str | None = None) -> Text:
    return line(f"{name}: {reason}" if reason else name, _COLORS.get(name, ""))


def send(outcome: Mapping[str, Any]) -> Text:
    """What became of an approval's send."""
    return line(outcome["detail"], _COLORS.get(outcome["state"], ""))


def moment(timestamp: str, form: str = "%Y-%m-%d %H:%M:%S %Z") -> str:
    return timezone.localtime(datetime.fromisoformat(timestamp)).strftime(form)


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{number:,} {name}" for name, number in counts.items())


def about(run: Mapping[str, Any]) -> Text:
    """The line under a run's id, in a list."""
    version = run["version"] and f"version {run['version']}"
    parts = filter(None, [storable(run["title"], MAX_TITLE), run["key"], version])
    return line("  " + "  ".join(parts).replace("\n", "\\n"), "dim")


def whom(row: Mapping[str, Any]) -> str:
    """Whom a row concerns, on one line."""
    named = ", ".join(row.get("about", ())).replace("\n", "\\n")
    return f"{named} and more" if row.get("about_truncated") else named


def facts(rows: Iterable[tuple[str, object]]) -> RenderableType:
    """Labels beside values. A row with no value is left out."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in rows:
        if value not in (None, ""):
            grid.add_row(line(label), line(value))
    return _indented(grid)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, wraps: str) -> Table:
    """Draw a table in which only the column named by `wraps` is folded when a line is too long."""
    drawn = Table(box=None, pad_edge=False, header_style="dim")
    for header in headers:
        drawn.add_column(header, no_wrap=header != wraps, overflow="fold")
    for row in rows:
        drawn.add_row(*map(line, row))
    return drawn


def data(name: str, value: Any, *, most: int | None = None) -> RenderableType:
    """Draw each leaf of a value beside its path, so that no text can pass for a label.

    `most` limits how many leaves are shown.
    """
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", overflow="fold", max_width=30)
    grid.add_column(overflow="fold")
    leaves = _leaves(name, with_files(value, File.with_hash))
    for path, leaf in islice(leaves, most):
        grid.add_row(line(path), line('""' if leaf == "" else leaf))
    if more := sum(1 for _ in leaves):
        grid.add_row(line("…"), line(f"{more:,} more. --json has them all.", "dim"))
    return _indented(grid)


def _leaves(path: str, value: Any) -> Iterator[tuple[str, object]]:
    if value and isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{path}.{name}" if path else str(name), item)
    else:
        yield path, value


def _indented(part: RenderableType) -> RenderableType:
    return Padding(part, (0, 0, 0, 2), expand=False)
