"""The Django settings of the processes that a `Site` starts. It passes most of them as JSON."""

import json
import os
import sys

USE_TZ = True
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django_celery_results",
    "durable_agent",
    "tests.site",
]
CELERY_IMPORTS = [
    "tests.workers.agent_tasks",
    "tests.workers.canvas_tasks",
    "tests.workers.database_tasks",
    "tests.workers.harness.orphans",
    "tests.workers.payment_tasks",
    "tests.workers.private_tasks",
    "tests.workers.tasks",
]

_given = json.loads(os.environ["TEST_SITE_SETTINGS"])
globals().update(_given)

if "PSYCOPG2_FOLDER" in _given:
    sys.path.append(_given["PSYCOPG2_FOLDER"])
    sys.modules["psycopg"] = None  # Django would prefer it.

if "mariadb" in _given["DATABASES"]:
    import pymysql

    pymysql.install_as_MySQLdb()
