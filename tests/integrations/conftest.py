import os

import pytest

from tests.support.model_server import ModelServer


@pytest.fixture
def server(monkeypatch):
    """A model on loopback, which the SDKs find in the environment."""
    # It speaks plain HTTP, and each new client would read a whole file of certificate authorities.
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", os.path.dirname(__file__))
    with ModelServer() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server
