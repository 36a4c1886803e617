from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("durable_agent", "0010_waits_and_flags"),
    ]

    operations = [
        migrations.AlterField(
            model_name="approval",
            name="state",
            field=models.CharField(
                choices=[
                    ("pending", "pending"),
                    ("held", "held"),
                    ("approved", "approved"),
                    ("rejected", "rejected"),
                    ("expired", "expired"),
                    ("void", "void"),
                ],
                max_length=16,
            ),
        ),
    ]
