from django.db import migrations, models

import durable_agent.models.indexes


class Migration(migrations.Migration):
    """Older workers leave both new columns alone, and go on working."""

    dependencies = [
        ("durable_agent", "0009_identifiers"),
    ]

    operations = [
        migrations.AddField(
            model_name="run",
            name="woken_from",
            field=models.CharField(
                blank=True,
                db_default="",
                default="",
                help_text="The reason of that wait.",
                max_length=32,
            ),
        ),
        migrations.AddField(
            model_name="worker",
            name="send_enabled",
            field=models.TextField(
                help_text="The repr of its SEND_ENABLED. Older workers do not report it.", null=True
            ),
        ),
        migrations.AddIndex(
            model_name="run",
            index=durable_agent.models.indexes.ConsoleIndex(
                fields=["finished_at"],
                name="durable_run_failed",
                where=models.Q(("state", "failed")),
            ),
        ),
        migrations.AddIndex(
            model_name="run",
            index=durable_agent.models.indexes.ConsoleIndex(
                fields=["id"],
                name="durable_run_branches_wait",
                where=models.Q(("other_reasons", ""), _negated=True),
            ),
        ),
    ]
