"""An HTML body for reading. It is written anew from bare tags, so nothing in it runs or loads.

Styles are dropped, which brings hidden text to light, and each link and image shows its address.
"""

from html.parser import HTMLParser

from django.utils.html import format_html
from django.utils.safestring import SafeString

from durable_agent.templatetags.durable_values import visible

# Python's parser takes quadratic time on tags that never close.
MAX_LENGTH, MAX_TAGS = 60_000, 1_500
_MAX_DEPTH = 40

# No tag that is written is one that the page has around it, so none can close the page's own.
_KEPT = {"b", "blockquote", "em", "i", "li", "ol", "p", "pre", "s", "strong", "u", "ul"}
_HEADINGS = {f"h{level}" for level in range(1, 7)}
_BLOCKS = {"article", "center", "div", "footer", "header", "section", "table", "title", "tr"}
_UNREAD = ("script", "style")


def outline(html: str) -> SafeString | None:
    """The HTML made safe to show. None if it is too large or broken: its source is then shown."""
    if len(html) > MAX_LENGTH or html.count("<") > MAX_TAGS:
        return None
    writer = _Writer()
    try:
        writer.feed(html)
        writer.close()
    except AssertionError:  # How the parser refuses a declaration such as `<![x`.
        return None
    return SafeString("".join([*writer.written, *(end for _, end in reversed(writer.open))]))


class _Writer(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.written: list[str] = []
        self.open: list[tuple[str, str]] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        given = dict(reversed(attrs))  # Of two with one name, browsers take the first.
        if tag in ("br", "hr"):
            self.written.append(f"<{tag}>")
        elif tag == "img":
            self.written.append(_address(f"image: {given.get('src') or ''}"))
        elif tag == "a" and given.get("href"):
            self.begin(tag, "<u>", f"</u> {_address(given['href'])}")
        elif tag in _KEPT and len(self.open) < _MAX_DEPTH:
            self.begin(tag, f"<{tag}>", f"</{tag}>")
        elif tag in _HEADINGS:
            self.begin(tag, '<strong class="da-block">', "</strong>")
        elif tag in _BLOCKS:
            self.begin(tag, '<span class="da-block">', "</span>")
        elif tag in ("td", "th"):
            self.written.append(" ")

    def begin(self, tag: str, start: str, end: str) -> None:
        self.written.append(start)
        self.open.append((tag, end))

    def handle_endtag(self, tag: str) -> None:
        if any(tag == name for name, _ in self.open):
            name = None
            while name != tag:
                name, end = self.open.pop()
                self.written.append(end)

    def handle_data(self, data: str) -> None:
        if self.cdata_elem not in _UNREAD:
            self.written.append(visible(data.replace("\xa0", " ")))


def _address(text: str | None) -> SafeString:
    return format_html('<span class="da-address">[{}]</span>', visible(text))
