"""Causes as codes, the fences of a commit, and plainer names for the same tables and columns."""

from typing import Any

from django.db import migrations, models

import durable_agent.models.fields
import durable_agent.models.indexes


def renamed(model: str, old: str, new: str, field: Any) -> list[Any]:
    """Only Django's name for the field changes, since `field` names the old column."""
    return [
        migrations.RemoveField(model_name=model, name=old),
        migrations.AddField(model_name=model, name=new, field=field),
    ]


class Migration(migrations.Migration):
    dependencies = [
        ("durable_agent", "0002_keys"),
    ]

    operations = [
        migrations.AlterModelTable(name="purse", table="durable_agent_purse"),
        migrations.RenameModel(old_name="Purse", new_name="BudgetUsage"),
        migrations.SeparateDatabaseAndState(
            state_operations=[
                *renamed(
                    "budgetusage",
                    "dearest_nano_usd",
                    "largest_call_nano_usd",
                    models.BigIntegerField(db_column="dearest_nano_usd", default=0),
                ),
                *renamed(
                    "budgetusage",
                    "dearest_tokens",
                    "largest_call_tokens",
                    models.BigIntegerField(db_column="dearest_tokens", default=0),
                ),
                *renamed(
                    "step",
                    "link",
                    "node_index",
                    models.IntegerField(
                        db_column="link", default=0, help_text="Its place in the run's plan."
                    ),
                ),
                *renamed(
                    "run",
                    "signals",
                    "change_count",
                    models.IntegerField(
                        db_column="signals",
                        default=0,
                        help_text="Counts what others did that its worker must see.",
                    ),
                ),
                migrations.RemoveIndex(model_name="run", name="durable_run_purse"),
                *renamed(
                    "run",
                    "purse_id",
                    "shared_budget_id",
                    models.UUIDField(
                        db_column="purse_id", help_text="The run whose budget it shares.", null=True
                    ),
                ),
                migrations.AddIndex(
                    model_name="run",
                    index=durable_agent.models.indexes.Index(
                        fields=["shared_budget_id"],
                        name="durable_run_purse",
                        where=models.Q(
                            ("shared_budget_id__isnull", False), ("origin_id__isnull", False)
                        ),
                    ),
                ),
                migrations.AlterField(
                    model_name="run",
                    name="awaited_id",
                    field=models.UUIDField(help_text="Of an operation or a budget.", null=True),
                ),
            ]
        ),
        migrations.AddField(
            model_name="channel",
            name="revision",
            field=models.BigIntegerField(
                db_default=0,
                default=0,
                help_text="In the row `*`, it counts every pause and unpause.",
            ),
        ),
        migrations.AddField(
            model_name="run",
            name="cause",
            field=models.CharField(blank=True, db_default="", default="", max_length=32),
        ),
        migrations.AddField(
            model_name="run",
            name="cause_params",
            field=durable_agent.models.fields.PrivateText(blank=True, db_default="", default=""),
        ),
        migrations.AddField(
            model_name="run",
            name="last_commit",
            field=models.BigIntegerField(help_text="Its worker's mark on each commit.", null=True),
        ),
    ]
