import django.db.models.deletion
from django.db import migrations, models

import durable_agent.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("durable_agent", "0006_branches"),
    ]

    operations = [
        migrations.CreateModel(
            name="Feed",
            fields=[
                (
                    "run",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="feed",
                        serialize=False,
                        to="durable_agent.run",
                    ),
                ),
                (
                    "last_sequence",
                    models.BigIntegerField(default=0, help_text="It never goes down."),
                ),
                (
                    "size",
                    models.BigIntegerField(
                        default=0, help_text="Of the entries that it has now, in bytes."
                    ),
                ),
                (
                    "counts",
                    models.JSONField(
                        default=dict,
                        help_text="What a replay must not add again.",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="FeedEntry",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("sequence", models.BigIntegerField()),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("event", "event"),
                            ("text", "text"),
                            ("answer", "answer"),
                            ("retract", "retract"),
                        ],
                        max_length=8,
                    ),
                ),
                (
                    "position",
                    models.IntegerField(
                        help_text="Of the model call whose text it is about.", null=True
                    ),
                ),
                (
                    "text",
                    durable_agent.models.fields.PrivateText(
                        blank=True, help_text="A model's text, or the name of an event."
                    ),
                ),
                ("data_json", durable_agent.models.fields.PrivateJSON(null=True)),
                (
                    "key",
                    models.CharField(
                        blank=True, help_text="Which of a workflow's events it is.", max_length=32
                    ),
                ),
                (
                    "revision",
                    models.IntegerField(
                        default=0, help_text="The run's, when the workflow added it."
                    ),
                ),
                ("size", models.PositiveIntegerField()),
                (
                    "run",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="feed_entries",
                        to="durable_agent.run",
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "feed entries",
                "default_permissions": (),
                "constraints": [
                    models.UniqueConstraint(
                        fields=("run", "sequence"), name="durable_feed_sequence"
                    )
                ],
            },
        ),
    ]
