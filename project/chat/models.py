from django.conf import settings
from django.db import models


class Chat(models.Model):
    customer = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE)
    run_id = models.UUIDField(null=True, help_text="The run of their latest conversation.")

    def __str__(self) -> str:
        return f"Chat {self.pk}"
