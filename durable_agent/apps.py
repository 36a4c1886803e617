from importlib import import_module
from importlib.util import find_spec

from django.apps import AppConfig

from durable_agent.celery import wire
from durable_agent.tasks import eager


class DurableAgentConfig(AppConfig):
    name = "durable_agent"
    verbose_name = "Durable agent"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        import_module("durable_agent.checks")
        import_module("durable_agent.senders")
        import_module("durable_agent.tasks.worker")
        import_module("durable_agent.tasks.beat")
        if find_spec("anymail"):
            import_module("durable_agent.integrations.anymail")
        eager.install()
        wire.register()
