"""The app and the example's refunds. No key is set here: each test's fixture sets its own."""

SECRET_KEY = "for tests only"
USE_TZ = True
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "durable_agent",
    "project.refunds",
]
DURABLE_AGENT = {"SEND_ENABLED": True}
CELERY_BROKER_URL = "memory://"
