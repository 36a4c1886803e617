from django.db import migrations, models


class Migration(migrations.Migration):
    """The defaults are the database's too, so that older workers can go on reporting."""

    dependencies = [("durable_agent", "0004_outages")]

    operations = [
        migrations.AddField(
            model_name="worker",
            name="is_catching_up",
            field=models.BooleanField(
                db_default=False,
                default=False,
                help_text="Its last sweep left work for a later one.",
            ),
        ),
        migrations.AddField(
            model_name="worker",
            name="is_idle",
            field=models.BooleanField(
                db_default=False,
                default=False,
                help_text="Of late it has had neither a run nor a task.",
            ),
        ),
    ]
