"""The site has tests of its own, which need its settings and its Celery app."""

import pytest


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_sites_own_tests_pass(new_site):
    new_site.install_openai()
    # The other tests of the site run its migrations.
    options = ["--ds=project.settings", "--no-migrations", "-q"]
    output = new_site.run("-m", "pytest", *options, "project/tests")

    assert "passed" in output
    assert "skipped" not in output
