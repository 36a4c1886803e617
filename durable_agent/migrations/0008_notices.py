import django.db.models.deletion
from django.db import migrations, models

import durable_agent.models.fields


class Migration(migrations.Migration):
    """Each new column has a default in the database, so older workers can go on writing."""

    dependencies = [
        ("durable_agent", "0007_feed"),
    ]

    operations = [
        migrations.CreateModel(
            name="SlackMessage",
            fields=[
                (
                    "approval",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="durable_agent.approval",
                    ),
                ),
                (
                    "channel",
                    models.CharField(
                        blank=True,
                        help_text="Empty until the review's function has named it.",
                        max_length=100,
                    ),
                ),
                (
                    "with_content",
                    models.BooleanField(help_text="Whether the channel may see more than a link."),
                ),
                ("channel_id", models.CharField(blank=True, max_length=100)),
                (
                    "ts",
                    models.CharField(
                        blank=True, help_text="Slack's id, once it is posted.", max_length=32
                    ),
                ),
                ("posted_at", models.DateTimeField(db_index=True, null=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="notice",
            name="calls",
            field=models.PositiveIntegerField(
                db_default=0, default=0, help_text="Those tries that reached a signal's receivers."
            ),
        ),
        migrations.AddField(
            model_name="notice",
            name="click",
            field=durable_agent.models.fields.PrivateText(
                help_text="A press of a button in Slack, as JSON.", null=True
            ),
        ),
        migrations.AddField(
            model_name="notice",
            name="target",
            field=models.CharField(blank=True, db_default="", default="", max_length=255),
        ),
        migrations.AlterField(
            model_name="notice",
            name="key",
            field=models.CharField(
                help_text="Of the news and the medium.",
                max_length=64,
                primary_key=True,
                serialize=False,
            ),
        ),
        migrations.AlterField(
            model_name="notice",
            name="medium",
            field=models.CharField(
                choices=[
                    ("click", "click"),
                    ("signal", "signal"),
                    ("decided", "decided"),
                    ("ended", "ended"),
                    ("mail", "mail"),
                    ("find", "find"),
                    ("reviewer", "reviewer"),
                    ("post", "post"),
                    ("summary", "summary"),
                    ("update", "update"),
                    ("erase", "erase"),
                ],
                max_length=8,
            ),
        ),
        migrations.AlterField(
            model_name="notice",
            name="reason",
            field=models.CharField(
                blank=True,
                choices=[
                    ("approval", "approval"),
                    ("sending_closed", "sending closed"),
                    ("paused", "paused"),
                    ("held", "held"),
                    ("retry", "retry"),
                    ("timer", "timer"),
                    ("unknown_task", "unknown task"),
                    ("same_key", "same key"),
                    ("event", "event"),
                    ("children", "children"),
                    ("limit", "limit"),
                    ("unknown_outcome", "unknown outcome"),
                    ("unusable_result", "unusable result"),
                    ("crash_loop", "crash loop"),
                    ("interrupted", "interrupted"),
                    ("input_changed", "input changed"),
                    ("operation_skipped", "operation skipped"),
                    ("untrusted_key", "untrusted key"),
                    ("budget", "budget"),
                    ("key_conflict", "key conflict"),
                    ("duplicate", "duplicate"),
                    ("wrong_outcome", "wrong outcome"),
                ],
                max_length=32,
            ),
        ),
    ]
