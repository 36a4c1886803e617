import json
from pathlib import Path

import sentry_sdk
from django.conf import settings
from django_structlog.celery.steps import DjangoStructLogInitStep
from opentelemetry import trace
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from sentry_sdk.integrations.celery import CeleryIntegration
from tenant_schemas_celery.app import CeleryApp


def note(kind, value):
    """Effects and Sentry's events are counted in a file, outside the database."""
    with Path(settings.GIVEN["notes"]).open("a") as file:
        file.write(json.dumps([kind, value]) + "\n")


class ToTheNotes(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        if (event := envelope.get_event()) and "exception" in event:
            error = event["exception"]["values"][-1]["value"]
            note("sentry", {"error": error, "trace": event["contexts"]["trace"]["trace_id"]})


sentry_sdk.init(
    "http://key@127.0.0.1/1",
    transport=ToTheNotes,
    traces_sample_rate=1,
    default_integrations=False,
    integrations=[CeleryIntegration()],
)
trace.set_tracer_provider(TracerProvider())
CeleryInstrumentor().instrument()

app = CeleryApp("tenants", include=["tests.context.site.tasks"])
app.conf.update(settings.GIVEN["celery"])
app.steps["worker"].add(DjangoStructLogInitStep)
app.set_default()
