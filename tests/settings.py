"""Users live in `default`, an SQLite file. The `database` fixture moves runs to each server."""

import os
import tempfile
from pathlib import Path

import dj_database_url
import pymysql

from tests.support import services

pymysql.install_as_MySQLdb()

_NAME = f"durable_test_{os.getpid()}"
_FILE = str(Path(tempfile.gettempdir()) / f"{_NAME}.sqlite3")

DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": _FILE,
        "OPTIONS": {
            "transaction_mode": "IMMEDIATE",
            "timeout": 20,
            "init_command": "PRAGMA journal_mode=WAL",
        },
        "TEST": {"NAME": _FILE},
    }
}
for _server, _test in [("postgresql", {}), ("mariadb", {"CHARSET": "utf8mb4"})]:
    if services.answers(_server):
        DATABASES[_server] = dj_database_url.parse(
            services.url(_server), test_options={"NAME": _NAME, "DEPENDENCIES": [], **_test}
        )
if "mariadb" in DATABASES and services.url("mariadb") == services.DEFAULTS["mariadb"]:
    # Or PyMySQL reads every certificate authority for each connection, which outlasts most tests.
    DATABASES["mariadb"]["OPTIONS"] = {"ssl_disabled": True}

SECRET_KEY = "for tests only"
USE_TZ = True
ROOT_URLCONF = "tests.site.urls"
STATIC_URL = "/static/"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_celery_results",
    "durable_agent",
    "tests.site",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

DURABLE_AGENT = {"SEND_ENABLED": True}
CELERY_BROKER_URL = "memory://"
CELERY_RESULT_BACKEND = "django-db"
