"""Upgrades from each release to today's code.

Each release has a folder here, with its tasks, its cases, and the rows, files, exports and wake-ups
that it really stored. A case's `before` runs on that release. Its `after` finishes those runs on
today's code, and counts the calls at the provider.

After changing a `before`, or copying the folder for a new release, record it again. Only this needs
git's history and PostgreSQL:

    python -m tests.upgrade.record v0_1_0
"""

import pytest

pytest.register_assert_rewrite("tests.upgrade.site")
