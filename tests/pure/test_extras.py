"""An error that asks for a library gives a command which works however this app was installed."""

import shlex
import tomllib
from pathlib import Path

import pytest

from durable_agent import extras

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("extra", extras.LIBRARIES)
def test_the_command_installs_the_libraries_that_the_extra_declares(extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    libraries = [
        one for one in project["optional-dependencies"][extra] if project["name"] not in one
    ]
    assert shlex.split(extras.how_to_install(extra)) == ["Run:", "pip", "install", *libraries]


def test_no_message_asks_for_this_package_by_name():
    asking = ("django-durable-agent[", "nstall django-durable-agent")
    sources = {path: path.read_text() for path in ROOT.glob("durable_agent/**/*.py")}
    assert [path for path, text in sources.items() if any(one in text for one in asking)] == []
