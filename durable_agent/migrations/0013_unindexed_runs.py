from django.db import migrations, models

import durable_agent.models.indexes


class Migration(migrations.Migration):
    """The database's default marks the runs that an older process has stored, or still stores."""

    dependencies = [
        ("durable_agent", "0012_log_and_errors"),
    ]

    operations = [
        migrations.AddField(
            model_name="run",
            name="is_indexed",
            field=models.BooleanField(
                db_default=False,
                default=True,
                help_text="False if 0.1.0 stored it, until `reindex`.",
            ),
        ),
        migrations.AddIndex(
            model_name="run",
            index=durable_agent.models.indexes.Index(
                fields=["is_indexed", "erased_at", "id"],
                name="durable_run_unindexed",
                where=models.Q(("erased_at", None), ("is_indexed", False)),
            ),
        ),
        migrations.AlterField(
            model_name="identifier",
            name="kind",
            field=models.CharField(
                choices=[
                    ("title", "title"),
                    ("about", "about"),
                    ("recipient", "recipient"),
                    ("former", "former"),
                    ("provider_id", "provider id"),
                ],
                max_length=16,
            ),
        ),
    ]
