import django.db.models.deletion
from django.db import migrations, models

import durable_agent.models.fields
import durable_agent.models.indexes


class Migration(migrations.Migration):
    """Each new column has a default in the database, so older workers can go on writing."""

    dependencies = [
        ("durable_agent", "0008_notices"),
    ]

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
    ]
