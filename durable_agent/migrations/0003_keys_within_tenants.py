"""A start key counts within its run's tenant. The runs that exist are marked as of an unknown one."""

from django.db import migrations, models

import durable_agent.models.indexes


class Migration(migrations.Migration):
    dependencies = [("durable_agent", "0002_attempt_keys")]

    # The old constraint goes last, since MariaDB commits each change by itself.
    operations = [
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
        migrations.RemoveConstraint(model_name="run", name="durable_run_one_for_each_key"),
    ]
