from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("optimizer", "0006_paused_runs"),
    ]

    operations = [
        migrations.AlterField(
            model_name="draft",
            name="status",
            field=models.CharField(
                choices=[
                    ("writing", "Writing"),
                    ("checking", "Checking"),
                    ("ready", "Ready"),
                    ("failed", "Failed"),
                    ("cancelled", "Cancelled"),
                ],
                default="writing",
                max_length=12,
            ),
        ),
    ]
