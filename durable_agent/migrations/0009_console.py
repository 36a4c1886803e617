import django.db.models.deletion
from django.db import migrations, models

import durable_agent.models.fields
import durable_agent.models.indexes


class Migration(migrations.Migration):
    dependencies = [("durable_agent", "0008_notices")]

    operations = [
        # Only Django's name for this column changes.
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.RemoveField(model_name="run", name="title"),
                migrations.AddField(
                    model_name="run",
                    name="chain",
                    field=models.TextField(
                        db_column="title", help_text="Its tasks' short names: `a | b`."
                    ),
                ),
            ]
        ),
        migrations.AddField(
            model_name="run",
            name="given_title",
            field=durable_agent.models.fields.PrivateText(blank=True, db_default="", default=""),
        ),
        migrations.AddField(
            model_name="run",
            name="has_about",
            field=models.BooleanField(
                db_default=False,
                default=False,
                help_text="It has identifiers to pass on to other runs.",
            ),
        ),
        migrations.CreateModel(
            name="Identifier",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="identifiers",
                        to="durable_agent.run",
                    ),
                ),
                (
                    "operation_id",
                    models.UUIDField(help_text="Empty if it is of the whole run.", null=True),
                ),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("title", "title"),
                            ("about", "about"),
                            ("recipient", "recipient"),
                            ("former", "former"),
                        ],
                        max_length=16,
                    ),
                ),
                ("text", durable_agent.models.fields.PrivateText(help_text="As it was given.")),
                (
                    "key_id",
                    models.CharField(
                        blank=True, help_text="Of the digest's key, if it has one.", max_length=8
                    ),
                ),
                ("digest", models.CharField(help_text="Of the normalized text.", max_length=32)),
            ],
            options={
                "default_permissions": (),
                "indexes": [
                    models.Index(
                        fields=["key_id", "digest", "run"], name="durable_identifier_digest"
                    )
                ],
            },
        ),
        migrations.AddIndex(
            model_name="observation",
            index=durable_agent.models.indexes.RefIndex(
                fields=["ref"], name="durable_observation_ref", where=models.Q(is_stand_in=False)
            ),
        ),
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
        migrations.AlterField(
            model_name="approval",
            name="state",
            field=models.CharField(
                choices=[
                    ("pending", "pending"),
                    ("held", "held"),
                    ("approved", "approved"),
                    ("rejected", "rejected"),
                    ("expired", "expired"),
                    ("void", "void"),
                ],
                max_length=16,
            ),
        ),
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
