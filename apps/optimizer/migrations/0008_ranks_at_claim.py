from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("optimizer", "0007_cancelled_drafts"),
    ]

    operations = [
        migrations.AlterModelOptions(
            name="ticket",
            options={"ordering": ["id"]},
        ),
        migrations.RemoveIndex(
            model_name="ticket",
            name="ticket_order",
        ),
        migrations.RemoveField(
            model_name="ticket",
            name="rank",
        ),
        migrations.AddIndex(
            model_name="ticket",
            index=models.Index(fields=["queue"], name="ticket_queue"),
        ),
    ]
