from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("agent", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="refundrequest",
            name="run_id",
            field=models.UUIDField(
                help_text="The run that pays it, until that is settled.", null=True
            ),
        ),
    ]
