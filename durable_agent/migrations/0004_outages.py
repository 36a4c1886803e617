"""Which failures found a service away, and which lost answers were bought again."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("durable_agent", "0003_causes"),
    ]

    operations = [
        migrations.AddField(
            model_name="attempt",
            name="is_outage",
            field=models.BooleanField(
                db_default=False,
                default=False,
                help_text="Its error says that the provider is away.",
            ),
        ),
        migrations.AddField(
            model_name="attempt",
            name="is_risky_probe",
            field=models.BooleanField(
                db_default=False,
                default=False,
                help_text="Made in an outage, with a doubt at stake.",
            ),
        ),
        migrations.AddField(
            model_name="operation",
            name="paid_again",
            field=models.PositiveIntegerField(
                db_default=0,
                default=0,
                help_text="How many unknown outcomes `repeat_unknown` repeated.",
            ),
        ),
        migrations.AddField(
            model_name="step",
            name="outages",
            field=models.IntegerField(
                db_default=0,
                default=0,
                help_text="Of those failures, how many found a service away.",
            ),
        ),
        migrations.AlterField(
            model_name="channel",
            name="by_outage",
            field=models.BooleanField(
                default=False, help_text="Its provider's failures paused it."
            ),
        ),
        migrations.AlterField(
            model_name="channel",
            name="resumed_at",
            field=models.DateTimeField(help_text="Earlier failures count no more.", null=True),
        ),
        migrations.AlterField(
            model_name="channel",
            name="revision",
            field=models.BigIntegerField(
                db_default=0,
                default=0,
                help_text="In the row `*`, it counts people's pauses and unpauses.",
            ),
        ),
        migrations.AlterField(
            model_name="run",
            name="awaited_id",
            field=models.UUIDField(help_text="Of an operation, a budget or a channel.", null=True),
        ),
    ]
