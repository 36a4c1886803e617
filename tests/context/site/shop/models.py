from django.db import models


class Shop(models.Model):
    """One row in each tenant's schema. The public schema has no such table."""

    name = models.TextField()
