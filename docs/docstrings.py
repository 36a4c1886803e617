"""A MkDocs hook that fails the build if a page lacks a docstring that it asks for.

mkdocstrings leaves a member out without a warning, for example when it is inherited and the page
does not set `inherited_members`.
"""

import logging
import re
from collections.abc import Iterator
from functools import cache
from html import unescape
from pathlib import Path
from typing import Any

import griffe
import yaml

# Under `strict`, a warning on one of MkDocs' loggers fails the build.
log = logging.getLogger("mkdocs.hooks.docstrings")


def on_pre_build(**_: Any) -> None:
    source.cache_clear()  # `mkdocs serve` builds again when the source changes.


def on_page_content(html: str, page: Any, **_: Any) -> None:
    for name in not_shown(page.markdown, html):
        log.warning("%s does not show the docstring of %s.", page.file.src_uri, name)


def not_shown(markdown: str, html: str) -> list[str]:
    """Return the names that the Markdown asks for, but whose descriptions the HTML lacks."""
    shown = _letters(unescape(re.sub(r"<[^>]*>", "", html)))
    return [
        name
        for path in asked_for(markdown)
        for name, description in _descriptions(path)
        if _letters(description) not in shown
    ]


def asked_for(markdown: str) -> Iterator[str]:
    """Yield the path of each name and member that a page asks mkdocstrings for."""
    for path, block in re.findall(r"^::: (\S+)\n((?:    .*\n)*)", f"{markdown}\n", re.MULTILINE):
        members = yaml.safe_load(block)["options"].get("members", []) if block else []
        yield from [path, *(f"{path}.{member}" for member in members)]


@cache
def source() -> Any:
    root = Path(__file__).resolve().parents[1]
    return griffe.load("durable_agent", search_paths=[root], docstring_parser="google")


def find(path: str) -> Any:
    """Where the name is defined, whichever module or subclass it is reached through."""
    found = source()[path.removeprefix("durable_agent.")]
    return found.final_target if found.is_alias else found


def attributes(path: str) -> dict[str, str]:
    """Return what a docstring says under `Attributes:`, such as a model's fields, by name."""
    sections = [one for one in find(path).docstring.parsed if one.kind.value == "attributes"]
    return {one.name: one.description for section in sections for one in section.value}


def _descriptions(path: str) -> Iterator[tuple[str, str]]:
    """Yield the first paragraph of the name's docstring, and the text of each attribute in it."""
    if docstring := find(path).docstring:
        yield path, docstring.value.partition("\n\n")[0]
        yield from ((f"{path}.{name}", text) for name, text in attributes(path).items())


def _letters(text: str) -> str:
    """Drop spaces and punctuation, in which Markdown differs from the text made from it."""
    return re.sub(r"\W", "", text)
