"""What MkDocs adds to the pages, besides the docstrings that mkdocstrings adds.

Each of these lines in a page is replaced by text from the source:

    ::: settings NAME ...    those settings, from `conf.py`
    ::: verbs                each verb of `manage.py durable`, from its parser
    ::: options GROUP        a group of options that several verbs share
"""

import inspect
import json
import re
from argparse import SUPPRESS, Action, ArgumentParser
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import django
import griffe
from django.conf import settings

from durable_agent import conf

ROOT = Path(__file__).resolve().parents[1]

# The titles of the parsers' shared groups, and where commands.md explains each.
SHARED_OPTIONS = {
    "filters": "the [filters](#filters)",
    "many at once": "the options for [many at once](#many-at-once)",
}


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri == "changelog.md":
        # Its links are written for GitHub, where the file is beside docs/ and not inside.
        return (ROOT / "CHANGELOG.md").read_text().replace("](docs/", "](")
    return fill_in(markdown)


def fill_in(markdown: str) -> str:
    writers = {"settings": _settings, "verbs": _verbs, "options": _shared_options}
    return re.sub(
        rf"^::: ({'|'.join(writers)})\b *(.*)$",
        lambda line: "\n\n".join(writers[line[1]](line[2])),
        markdown,
        flags=re.MULTILINE,
    )


def _settings(names: str) -> Iterator[str]:
    path = Path(conf.__file__)
    source = griffe.visit("conf", path, path.read_text())
    for name in names.split():
        if not (docstring := source[name].docstring):
            raise ValueError(f"The setting {name} has no docstring. Write one below it in conf.py.")
        yield f"### `{name}`"
        yield f"Default: `{_as_python(getattr(conf, name).default)}`. {docstring.value}"


def _as_python(default: object) -> str:
    if isinstance(default, str | tuple):
        return json.dumps(default)
    if isinstance(default, int | float) and not isinstance(default, bool):
        return f"{default:_}".removesuffix(".0")
    return repr(default)


def _verbs(_: str) -> Iterator[str]:
    for name, parser in _parsers().items():
        shared = {title: _group(parser, title) for title in SHARED_OPTIONS}
        not_its_own = [action for actions in shared.values() for action in actions]
        own = [
            action
            for action in parser._actions
            if action not in not_its_own
            and action.help != SUPPRESS
            and action.dest not in ("help", "json")
        ]
        yield f"### {name}"
        yield f"```text\npython manage.py durable {name} {_usage(own)}\n```"
        yield inspect.cleandoc(parser.description or "")
        yield _list(own)
        if also := [SHARED_OPTIONS[title] for title, actions in shared.items() if actions]:
            yield f"It also takes {' and '.join(also)}."


def _shared_options(title: str) -> Iterator[str]:
    yield _list(_group(_parsers()["resume"], title))


def _parsers() -> dict[str, ArgumentParser]:
    if not settings.configured:
        apps = ["django.contrib.auth", "django.contrib.contenttypes", "durable_agent"]
        settings.configure(INSTALLED_APPS=apps)
        django.setup()
    from durable_agent.management.commands.durable import Command

    (verbs,) = _group(Command().create_parser("manage.py", "durable"), "verbs")
    return verbs.choices


def _group(parser: ArgumentParser, title: str) -> list[Any]:
    groups = [group for group in parser._action_groups if group.title == title]
    return [action for group in groups for action in group._group_actions]


def _usage(actions: list[Action]) -> str:
    """Only what is positional or required, since the list below it has the rest."""
    shapes = {"?": "[{}]", "*": "[{} ...]", "+": "{} ..."}
    words = [
        _spelling(one) if one.option_strings else shapes.get(one.nargs, "{}").format(_spelling(one))
        for one in actions
        if one.required or not one.option_strings
    ]
    return " ".join(words + ["[options]"] * (len(words) < len(actions)))


def _list(actions: Iterable[Action]) -> str:
    def meaning(action: Action) -> str:
        choices = ", ".join(f"`{one}`" for one in action.choices or ())
        text = action.help % {"default": action.default, "choices": choices}
        return re.sub(r"(?<![\w`])--[a-z-]+", r"`\g<0>`", text)

    return "\n".join(f"- `{_spelling(one)}`: {meaning(one)}" for one in actions if one.help)


def _spelling(action: Action) -> str:
    value = action.metavar or "|".join(action.choices or ()) or action.dest.upper()
    if not action.option_strings:
        return value
    option = action.option_strings[-1]
    return option if action.nargs == 0 else f"{option} {value}"
