"""An operation may have several idempotency keys, and a start key counts within its tenant."""

from django.db import migrations, models

import durable_agent.models.indexes


class Migration(migrations.Migration):
    dependencies = [
        ("durable_agent", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="attempt",
            name="key_number",
            field=models.PositiveSmallIntegerField(
                db_default=0,
                default=0,
                help_text="Which of its operation's idempotency keys it carried.",
            ),
        ),
        migrations.AlterField(
            model_name="attempt",
            name="presumed",
            field=models.CharField(
                blank=True,
                choices=[
                    ("retry", "retry"),
                    ("restore", "restore"),
                    ("remake", "remake"),
                    ("recheck", "recheck"),
                ],
                max_length=8,
            ),
        ),
        migrations.AddIndex(
            model_name="operation",
            index=durable_agent.models.indexes.Index(
                fields=["key_hash"],
                name="durable_operation_freed_key",
                where=models.Q(
                    ("held_key__isnull", True), models.Q(("key_hash", ""), _negated=True)
                ),
            ),
        ),
        migrations.AddField(
            model_name="run",
            name="tenant_hash",
            field=models.CharField(
                blank=True,
                db_default="unknown",
                default="",
                help_text="Of the tenant within which its key counts.",
                max_length=64,
            ),
        ),
        migrations.AddConstraint(
            model_name="run",
            constraint=durable_agent.models.indexes.UniqueIfSet(
                fields=("key_hash", "tenant_hash"), name="durable_run_one_for_a_tenants_key"
            ),
        ),
        # Last, since MariaDB commits each change by itself.
        migrations.RemoveConstraint(model_name="run", name="durable_run_one_for_each_key"),
    ]
