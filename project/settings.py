"""Settings of the example site. With an empty environment it needs no server and sends nothing."""

from importlib.util import find_spec
from typing import Any

import dj_database_url
import django

from project import environment as env

STATE = env.state_folder()

# Receipts are signed with a key that derives from this one, so it is never in the repository.
SECRET_KEY = env.text("SECRET_KEY") or env.stored_secret(STATE / "secret_key")
DEBUG = env.flag("DEBUG")
ALLOWED_HOSTS = ["127.0.0.1", "localhost", "[::1]"]

DURABLE_AGENT = {
    "SEND_ENABLED": env.flag("SEND_ENABLED"),
    "LEASE_SECONDS": env.number("LEASE_SECONDS", 30),
    "METRICS_SECRET": env.text("METRICS_SECRET") or None,
    "ALERT_EMAILS": env.text("ALERT_EMAILS").replace(",", " ").split(),
    "ADMIN_URL": env.text("ADMIN_URL", "http://127.0.0.1:8000/admin/"),
    "SITE_URL": env.text("SITE_URL", "http://127.0.0.1:8000"),
}

# The database

_database: dict[str, Any] = {"ENGINE": "django.db.backends.sqlite3", "NAME": STATE / "db.sqlite3"}
if _url := env.text("DATABASE_URL"):
    _database = dict(dj_database_url.parse(_url))
if _database["ENGINE"] == "django.db.backends.sqlite3":
    # Without these, workers and pages lock each other out.
    _database["OPTIONS"] = {
        "init_command": "PRAGMA journal_mode=WAL",
        "transaction_mode": "IMMEDIATE",
        "timeout": 20,
    }
DATABASES = {"default": _database}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

# Celery

CELERY_RESULT_BACKEND = "django-db"
CELERY_TASK_DEFAULT_QUEUE = env.text("DESK_QUEUE", "desk")
CELERY_BROKER_URL = env.text("CELERY_BROKER_URL", "folder://")
if CELERY_BROKER_URL == "folder://":
    CELERY_BROKER_TRANSPORT = "project.broker:Transport"
    CELERY_BROKER_TRANSPORT_OPTIONS = {"folder": str(STATE / "broker")}

# Mail. With no ALLOWED_SENDERS above, only this address may send.

DEFAULT_FROM_EMAIL = env.text("DEFAULT_FROM_EMAIL", "Example Support <support@example.com>")
SERVER_EMAIL = DEFAULT_FROM_EMAIL
_smtp = {
    "host": env.text("EMAIL_HOST", "127.0.0.1"),
    "port": env.number("EMAIL_PORT", 587),
    "username": env.text("EMAIL_HOST_USER"),
    "password": env.text("EMAIL_HOST_PASSWORD"),
    "use_tls": env.flag("EMAIL_USE_TLS", default=True),
}
if django.VERSION >= (6, 1):
    MAILERS = {
        "default": {"BACKEND": "django.core.mail.backends.smtp.EmailBackend", "OPTIONS": _smtp}
    }
else:
    EMAIL_HOST = _smtp["host"]
    EMAIL_PORT = _smtp["port"]
    EMAIL_HOST_USER = _smtp["username"]
    EMAIL_HOST_PASSWORD = _smtp["password"]
    EMAIL_USE_TLS = _smtp["use_tls"]

# The model. With no base URL, the drafter uses a template and the agent a few rules.

OPENAI_BASE_URL = env.text("OPENAI_BASE_URL")
OPENAI_API_KEY = env.text("OPENAI_API_KEY")
OPENAI_MODEL = env.text("OPENAI_MODEL")
OPENAI_MAX_TOKENS = env.number("OPENAI_MAX_TOKENS", 0)
ANTHROPIC_MODEL = env.text("ANTHROPIC_MODEL", "claude-haiku-4-5")

# Refunds. With no key they wait, and say so.

STRIPE_API_KEY = env.text("STRIPE_API_KEY")
STRIPE_API_BASE = env.text("STRIPE_API_BASE", "https://api.stripe.com")

# The rest is what Django's admin needs.

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_celery_results",
    "durable_agent",
    "project.agent",
    "project.assistants",
    "project.desk",
    "project.refunds",
]
if find_spec("openai"):  # The rest of the site needs no model's SDK.
    INSTALLED_APPS.append("project.chat")
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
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
ROOT_URLCONF = "project.urls"
STATIC_URL = "/static/"
TIME_ZONE = "UTC"
