"""Links lead somewhere, commands parse, and no example goes untested."""

import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest

from durable_agent import cli
from durable_agent.management.commands.durable import Command
from tests.docs import pages
from tests.docs.markdown import DOCUMENTS, ROOT

each_document = pytest.mark.parametrize("document", DOCUMENTS.values(), ids=str)

SHELLS = {"sh", "console"}
COMMAND = re.compile(r"(?:\$ )?(?:python )?(?:manage\.py )?(durable|durable-agent) (.+)")
PARSERS = {
    "durable": Command().create_parser("manage.py", "durable"),
    "durable-agent": cli._parser(),
}


def shell_lines(document):
    blocks = [block.text for block in document.blocks if block.language in SHELLS]
    return "".join(blocks).replace("\\\n", "").splitlines()


def target_of(document, link):
    path, _, anchor = link.partition("#")
    return (document.path.parent / path).resolve() if path else document.path, anchor


def is_filled_in(path):
    """Such a page gets headings when the site is built, so `make docs` checks the links to them."""
    return path.name == "changelog.md" or "\n::: " in path.read_text()


def options_of(verb):
    (verbs,) = PARSERS["durable"]._subparsers._group_actions
    return set(verbs.choices[verb]._option_string_actions)


def options_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z-]+", text))


def test_each_page_with_python_has_a_test():
    for module in Path(__file__).parent.glob("test_*.py"):
        import_module(f"{__package__}.{module.stem}")
    assert {str(one) for one in DOCUMENTS.values() if one.examples} == pages.TESTED


@each_document
def test_no_block_hides_under_another_language(document):
    known = {"python", "text", "csv", "ini", "yaml", "html", "js", *SHELLS}
    assert [block for block in document.blocks if block.language not in known] == []


@each_document
def test_links_lead_somewhere(document):
    for link in document.links:
        path, anchor = target_of(document, link)
        assert path.exists(), link
        if anchor and not is_filled_in(path):
            assert anchor in DOCUMENTS[path].anchors, link


def test_the_sites_menu_lists_each_page_once():
    menu = (ROOT / "mkdocs.yml").read_text().partition("\nnav:")[2]
    listed = [ROOT / "docs" / name for name in re.findall(r"\S+\.md", menu)]
    assert sorted(listed) == sorted(set(DOCUMENTS) - {ROOT / "README.md"})


@each_document
def test_commands_parse(document):
    for line in shell_lines(document):
        if found := COMMAND.fullmatch(line.strip()):
            arguments = shlex.split(found[2].partition(" > ")[0], comments=True)
            PARSERS[found[1]].parse_args(arguments)
        else:
            assert "manage.py durable" not in line


@each_document
def test_commands_in_sentences_name_real_verbs_and_options(document):
    for span in document.spans:
        if found := re.fullmatch(r"(?:python )?(?:manage\.py )?durable ([a-z]+)(.*)", span):
            assert options_in(found[2]) <= options_of(found[1]), span


@each_document
def test_make_targets_and_benchmarks_exist(document):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for line in shell_lines(document) + document.spans:
        if found := re.match(r"make ([\w-]+)", line):
            assert found[1] in targets
        if found := re.match(r"python -m benchmarks\.(\w+)", line):
            path = ROOT / "benchmarks" / found[1]
            assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), line
