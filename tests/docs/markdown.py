"""The README and the pages under docs/, as their code, links and headings."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    line: int


class Document:
    def __init__(self, path):
        self.path = path

    def __str__(self):
        return self.path.name

    @cached_property
    def _tokens(self):
        return MarkdownIt().enable("table").parse(self.path.read_text())

    @cached_property
    def blocks(self):
        code = [token for token in self._tokens if token.type in ("fence", "code_block")]
        return [Block(token.info, token.content, token.map[0] + 1) for token in code]

    @property
    def examples(self):
        """Its Python, unless it is the tutorial, which .ci/quick_start.py follows in a new site."""
        if self.path.name == "tutorial.md":
            return []
        return [one for one in self.blocks if one.language == "python"]

    @property
    def spans(self):
        return [token.content for token in self._inline("code_inline")]

    @property
    def links(self):
        tokens = self._inline("link_open", "image")
        targets = [token.attrs.get("href") or token.attrs["src"] for token in tokens]
        return [target for target in targets if "://" not in target]

    @property
    def anchors(self):
        """As GitHub makes them."""
        pairs = zip(self._tokens, self._tokens[1:], strict=False)
        titles = [text.content for token, text in pairs if token.type == "heading_open"]
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    def _inline(self, *types):
        return [one for token in self._tokens for one in token.children or [] if one.type in types]


DOCUMENTS = {
    path: Document(path) for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}


def named(name):
    (document,) = [one for one in DOCUMENTS.values() if str(one) == name]
    return document
