"""The site has tests of its own, which need its settings and its Celery app."""


def test_the_sites_own_tests_pass(site):
    site.install_openai()
    output = site.run("-m", "pytest", "--ds=project.settings", "project/tests", "-q")

    assert "passed" in output
    assert "skipped" not in output
