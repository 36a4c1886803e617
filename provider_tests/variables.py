"""The environment. Every name has a prefix, so that a key set for other work is never spent."""

import os

import pytest

PREFIX = "PROVIDER_TEST_"


def optional(name, default=""):
    return os.environ.get(PREFIX + name, "").strip() or default


def required(*names):
    """The values of these variables. If one is missing, the test is skipped."""
    if missing := [PREFIX + name for name in names if not optional(name)]:
        pytest.skip(f"Set {', '.join(missing)} to run this. See docs/provider-tests.md.")
    return [optional(name) for name in names]
