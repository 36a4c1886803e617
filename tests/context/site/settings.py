import json
import os

import dj_database_url
from django_guid.integrations import CeleryIntegration

GIVEN = json.loads(os.environ["TEST_SITE_SETTINGS"])

DATABASES = {
    "default": dj_database_url.parse(GIVEN["database"], "django_tenants.postgresql_backend")
}
DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
_DJANGO = ["django.contrib.auth", "django.contrib.contenttypes"]
SHARED_APPS = [
    *("django_tenants", "django_guid", "django_structlog", *_DJANGO),
    *("durable_agent", "tests.context.site.customers"),
]
TENANT_APPS = [*_DJANGO, "tests.context.site.shop"]
INSTALLED_APPS = [*SHARED_APPS, "tests.context.site.shop"]
TENANT_MODEL, TENANT_DOMAIN_MODEL = "customers.Customer", "customers.Domain"

ROOT_URLCONF, STATIC_URL = "tests.context.site.urls", "/static/"
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]
ALLOWED_HOSTS = ["testserver", ".example.com"]
MIDDLEWARE = [
    "django_tenants.middleware.main.TenantMainMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
]
SESSION_ENGINE = "django.contrib.sessions.backends.signed_cookies"

SECRET_KEY = "for tests only"
USE_TZ = True
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DJANGO_GUID = {"INTEGRATIONS": [CeleryIntegration()]}
DJANGO_STRUCTLOG_CELERY_ENABLED = True
EMAIL_BACKEND = "tests.context.site.tasks.MailToTheNotes"
DURABLE_AGENT = {
    "SEND_ENABLED": True,
    "SWEEP_SECONDS": 0.2,
    "SITE_URL": "tests.context.site.tasks.site_url",
    **GIVEN["slack"],
}
