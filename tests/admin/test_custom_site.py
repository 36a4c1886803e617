"""The app asks nothing of a project's user model or of its admin site."""

import os
import subprocess
import sys

import pytest
from django.contrib import admin

import durable_agent.admin
from durable_agent.models import Run, Step


@pytest.mark.parametrize(
    ("user_id", "site"), [("uuid", "custom"), ("text", "custom"), ("uuid", "absent")]
)
@pytest.mark.slow
def test_a_project_with_its_own_users_and_site(user_id, site):
    chosen = {"USER_ID": user_id, "ADMIN": site}
    env = {**os.environ, **chosen, "DJANGO_SETTINGS_MODULE": "tests.admin.custom.settings"}
    command = [sys.executable, "-m", "tests.admin.custom.tour"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stdout.endswith("Toured.\n"), done.stderr


def test_a_site_keeps_an_admin_of_its_own():
    site = admin.AdminSite(name="own")
    site.register(Step)
    durable_agent.admin.register(site)
    assert type(site.get_model_admin(Step)) is admin.ModelAdmin
    assert site.is_registered(Run)
