"""People copy from the example site, so it uses only what the docs promise to keep."""

import ast
import re
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[2]


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def is_public(dotted, docs):
    module, _, name = dotted.rpartition(".")
    in_short = dotted.replace("durable_agent.integrations.", "`")  # As in `anthropic.message`.
    if (
        not module
        or dotted in docs
        or in_short in docs
        or re.search(rf"from {module} import .*\b{name}\b", docs)
    ):
        return True
    return module in docs and name in getattr(import_module(module), "__all__", ())


def test_the_example_imports_only_public_names():
    docs = "".join(page.read_text() for page in ROOT.glob("docs/**/*.md"))
    used = {
        name
        for path in ROOT.glob("project/**/*.py")
        for name in imported_names(path)
        if name.partition(".")[0] == "durable_agent"
    }
    assert "durable_agent.start" in used
    assert sorted(name for name in used if not is_public(name, docs)) == []
    assert not is_public("durable_agent.reports.verification", docs)
