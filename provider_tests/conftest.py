import os
from contextlib import ExitStack

import pytest

import project.celery  # noqa: F401  It is the Celery app of these tests.
from provider_tests.relay import Relay


@pytest.fixture(autouse=True)
def _only_our_variables(monkeypatch):
    """The SDKs read their own variables, such as for a key or an organisation, if they are set."""
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_")):
            monkeypatch.delenv(name)
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    monkeypatch.setenv("no_proxy", f"127.0.0.1,{exempt}")


@pytest.fixture
def relay_to():
    """Starts a `Relay` to the provider at this URL."""
    with ExitStack() as stack:
        yield lambda url: stack.enter_context(Relay(url))
