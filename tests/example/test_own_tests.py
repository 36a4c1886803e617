"""The site has tests of its own, which need its settings and its Celery app."""

import pytest

CRASHES = "project/tests/test_crashes.py"


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "chosen",
    [
        pytest.param(["project/tests", f"--ignore={CRASHES}"], id="but for crashes"),
        pytest.param([CRASHES], id="crashes", marks=pytest.mark.kills),
    ],
)
def test_the_sites_own_tests_pass(new_site, chosen):
    new_site.install_openai()
    # The other tests of the site run its migrations.
    output = new_site.run("-m", "pytest", "--ds=project.settings", "--no-migrations", "-q", *chosen)

    assert "passed" in output
    assert "skipped" not in output
