from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("optimizer", "0003_plans_models_budgets")]

    operations = [
        migrations.AlterField(
            model_name="ticket",
            name="run",
            field=models.OneToOneField("optimizer.run", models.CASCADE, blank=True, null=True, related_name="ticket"),
        ),
        migrations.AddField(
            model_name="ticket",
            name="draft",
            field=models.OneToOneField("optimizer.draft", models.CASCADE, blank=True, null=True, related_name="ticket"),
        ),
    ]
