"""A backup of every row of the app, and its restore."""

from django.apps import apps

from durable_agent import db


def backup():
    """Returns a function that puts every row back as it is now."""
    models = list(apps.get_app_config("durable_agent").get_models())
    order = ["Run", "Operation", "Payload", "Step", "Attempt", "Observation", "Approval"]
    models.sort(key=lambda model: [*order, model.__name__].index(model.__name__))
    rows = {model: list(model.objects.all()) for model in models}

    def restore():
        with db.transaction():
            for model in reversed(models):
                model.objects.all().delete()
            for model in models:
                model.objects.bulk_create(rows[model])

    return restore
