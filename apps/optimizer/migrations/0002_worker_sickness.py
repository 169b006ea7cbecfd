from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("optimizer", "0001_initial")]

    operations = [
        migrations.AddField(
            model_name="worker",
            name="sickness",
            field=models.TextField(blank=True, help_text="Why it is out of service. Empty if it is not."),
        ),
        migrations.AddField(
            model_name="worker",
            name="checkup_at",
            field=models.DateTimeField(blank=True, help_text="When a sick worker is next tried.", null=True),
        ),
    ]
