"""The site under trial. Its servers come from the trial, and have no default."""

import os

import dj_database_url

from benchmarks.chaos import pace

SECRET_KEY = "for chaos only"
TIME_ZONE = "UTC"
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "durable_agent"]
DATABASES = {"default": dj_database_url.parse(os.environ["CHAOS_DATABASE_URL"])}
DURABLE_AGENT: dict[str, object] = {"SEND_ENABLED": True}
if not pace.IS_DEFAULT:
    DURABLE_AGENT |= {"LEASE_SECONDS": pace.LEASE, "SWEEP_SECONDS": 0.5}

CELERY_BROKER_URL = os.environ["CELERY_BROKER_URL"]
CELERY_BROKER_CONNECTION_RETRY_ON_STARTUP = True
CELERY_WORKER_ENABLE_REMOTE_CONTROL = False

if DATABASES["default"]["ENGINE"].endswith("sqlite3"):
    DATABASES["default"]["OPTIONS"] = {
        "transaction_mode": "IMMEDIATE",
        "timeout": 20,
        "init_command": "PRAGMA journal_mode=WAL",
    }
elif DATABASES["default"]["ENGINE"].endswith("mysql"):
    __import__("pymysql").install_as_MySQLdb()
