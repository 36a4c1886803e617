from django.apps import AppConfig

from durable_agent.signals import erasing


class AgentConfig(AppConfig):
    name = "project.agent"

    def ready(self) -> None:
        from project.agent.erasing import forget

        erasing.connect(forget)
