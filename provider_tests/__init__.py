"""Tests against real providers. They run only by `make test-providers`, and with their keys."""
