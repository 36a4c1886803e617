from collections.abc import Callable
from typing import Any

from django.db import migrations, models

_COLUMNS = ("run_id", "bucket_id", "lease_token", "rank", "called_at", "created_at")


def _copy(source: str, target: str) -> Callable[[Any, Any], None]:
    def copy(apps: Any, editor: Any) -> None:
        rows = apps.get_model("durable_agent", source).objects.using(editor.connection.alias)
        model = apps.get_model("durable_agent", target)
        # Going back, a run has room for one of its slots.
        by_run = {row["run_id"]: model(**row) for row in rows.values(*_COLUMNS)}
        model.objects.using(editor.connection.alias).bulk_create(by_run.values(), batch_size=500)

    return copy


class Migration(migrations.Migration):
    """A run's steps may be open together. Older workers can go on writing each of these tables.

    A slot's primary key was its run. No database changes one in place, so the table is made anew.
    """

    dependencies = [("durable_agent", "0005_signs_of_life")]

    operations = [
        migrations.AddField(
            model_name="run",
            name="other_reasons",
            field=models.CharField(
                blank=True,
                db_default="",
                default="",
                help_text="Why its other branches wait, with spaces between.",
                max_length=255,
            ),
        ),
        migrations.AddField(
            model_name="step",
            name="end_order",
            field=models.IntegerField(
                help_text="Among steps that were open together, the order in which they ended.",
                null=True,
            ),
        ),
        migrations.AddField(
            model_name="step",
            name="branch",
            field=models.CharField(
                blank=True,
                db_default="",
                default="",
                help_text="A hash of which agent or tool call took it, if any did.",
                max_length=32,
            ),
        ),
        migrations.AlterField(
            model_name="step",
            name="wake_at",
            field=models.DateTimeField(
                help_text="When a sleep or a wait_for ends, or a branch tries its step again.",
                null=True,
            ),
        ),
        migrations.RemoveIndex(model_name="slot", name="durable_slot_line"),
        migrations.RenameModel(old_name="Slot", new_name="OldSlot"),
        migrations.CreateModel(
            name="Slot",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("run_id", models.UUIDField()),
                (
                    "position",
                    models.IntegerField(
                        help_text="Of its step. Empty if 0.1.0 made it.", null=True
                    ),
                ),
                ("bucket_id", models.CharField(max_length=64)),
                ("lease_token", models.UUIDField(null=True)),
                ("rank", models.SmallIntegerField()),
                (
                    "called_at",
                    models.DateTimeField(help_text="When its run was woken to take it.", null=True),
                ),
                ("created_at", models.DateTimeField()),
            ],
            options={
                "default_permissions": (),
                "indexes": [
                    models.Index(
                        fields=["bucket_id", "lease_token", "rank", "created_at"],
                        name="durable_slot_line",
                    ),
                    models.Index(fields=["run_id"], name="durable_slot_run"),
                ],
            },
        ),
        migrations.RunPython(
            _copy("OldSlot", "Slot"), _copy("Slot", "OldSlot"), hints={"model_name": "slot"}
        ),
        migrations.DeleteModel(name="OldSlot"),
    ]
