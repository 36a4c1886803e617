from django.db import migrations, models

import durable_agent.models.indexes


class Migration(migrations.Migration):
    """A send remembers that some of its recipients were refused, even after it is erased."""

    dependencies = [
        ("durable_agent", "0013_unindexed_runs"),
    ]

    operations = [
        migrations.AddField(
            model_name="operation",
            name="is_partial",
            field=models.BooleanField(
                db_default=False, default=False, help_text="Some of its recipients were refused."
            ),
        ),
        migrations.AddIndex(
            model_name="operation",
            index=durable_agent.models.indexes.ConsoleIndex(
                fields=["id"], name="durable_operation_partial", where=models.Q(is_partial=True)
            ),
        ),
    ]
