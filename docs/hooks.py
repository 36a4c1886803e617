"""What MkDocs adds to the pages, besides the docstrings that mkdocstrings adds."""

from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri == "changelog.md":
        # Its links are written for GitHub, where the file is beside docs/ and not inside.
        return (ROOT / "CHANGELOG.md").read_text().replace("](docs/", "](")
    return markdown
