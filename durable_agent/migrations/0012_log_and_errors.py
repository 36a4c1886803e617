from django.db import migrations, models

import durable_agent.models.fields
import durable_agent.models.indexes


class Migration(migrations.Migration):
    """The log is sorted by time, and a run keeps the error that it was resumed from."""

    dependencies = [
        ("durable_agent", "0011_held_approvals"),
    ]

    operations = [
        migrations.RemoveIndex(
            model_name="activity",
            name="durable_activity_user",
        ),
        migrations.RemoveIndex(
            model_name="decision",
            name="durable_decision_user",
        ),
        migrations.AddField(
            model_name="run",
            name="earlier_error_json",
            field=durable_agent.models.fields.PrivateJSON(
                help_text="The last that it was resumed from.", null=True
            ),
        ),
        migrations.AddIndex(
            model_name="activity",
            index=models.Index(fields=["created_at", "id"], name="durable_activity_time"),
        ),
        migrations.AddIndex(
            model_name="activity",
            index=durable_agent.models.indexes.ConsoleIndex(
                fields=["username", "created_at", "id"], name="durable_activity_by", where=None
            ),
        ),
        migrations.AddIndex(
            model_name="activity",
            index=durable_agent.models.indexes.ConsoleIndex(
                fields=["action", "created_at", "id"], name="durable_activity_action", where=None
            ),
        ),
        migrations.AddIndex(
            model_name="decision",
            index=models.Index(fields=["decided_at", "id"], name="durable_decision_time"),
        ),
        migrations.AddIndex(
            model_name="decision",
            index=durable_agent.models.indexes.ConsoleIndex(
                fields=["username", "decided_at", "id"], name="durable_decision_by", where=None
            ),
        ),
        migrations.AddIndex(
            model_name="decision",
            index=durable_agent.models.indexes.ConsoleIndex(
                fields=["action", "decided_at", "id"], name="durable_decision_action", where=None
            ),
        ),
    ]
