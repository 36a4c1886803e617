from importlib.util import find_spec

from django.apps import AppConfig


class DurableAgentConfig(AppConfig):
    name = "durable_agent"
    verbose_name = "Durable agent"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        """Importing these modules registers their system checks, tasks, couriers and receivers."""
        from durable_agent import checks, eager, senders  # noqa: F401
        from durable_agent.celery import wire
        from durable_agent.slack import couriers  # noqa: F401
        from durable_agent.worker import beat, lifecycle, tasks  # noqa: F401

        if find_spec("anymail"):
            from durable_agent.integrations import anymail  # noqa: F401
        eager.install()
        wire.register()
