"""Files in, and reports out that may be too long to hold in memory."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import IO

from django.core.management.base import OutputWrapper

from durable_agent.errors import InvalidValue

PARTS_TO_A_WRITE = 1_000


@contextmanager
def opened(path: str) -> Iterator[IO[str]]:
    """`-` is standard input. An error met while reading gets the file's name."""
    is_file = path != "-"
    name = plain(path) if is_file else "standard input"
    try:
        source = path if is_file else sys.stdin.fileno()
        # A byte that is not UTF-8 is kept, so that the reader can name its line.
        with open(source, encoding="utf-8-sig", errors="surrogateescape", closefd=is_file) as file:
            yield file
    except OSError as error:
        raise InvalidValue(f"Cannot read {name}: {error.strerror}. Check the path.") from None
    except InvalidValue as error:
        raise InvalidValue(f"Cannot read {name}: {error}") from None


def pour(parts: Iterable[str], stream: OutputWrapper) -> None:
    """Write the parts in batches, escaping what the stream cannot encode. A closed pipe ends it."""
    rest, encoding = iter(parts), getattr(stream, "encoding", None) or "utf-8"
    try:
        while text := "".join(islice(rest, PARTS_TO_A_WRITE)):
            if not text.isascii():
                text = text.encode(encoding, "backslashreplace").decode(encoding)
            stream.write(text, ending="")
        stream.flush()
    except BrokenPipeError:  # As after `| head`. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def plain(text: str) -> str:
    """Text from a file on one line, with whatever a terminal would obey or hide spelled out."""
    return text if text.isprintable() else repr(text)
