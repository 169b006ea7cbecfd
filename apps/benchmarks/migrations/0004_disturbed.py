from django.apps.registry import Apps
from django.db import migrations, models


def mark(apps: Apps, _editor: object) -> None:
    on_cpu = apps.get_model("benchmarks", "Evaluation").objects.filter(device__kind="cpu")
    on_cpu.filter(details__timing__disturbed=True).update(disturbed=True)
    apps.get_model("benchmarks", "Board").objects.filter(record__disturbed=True).update(disturbed=True)


class Migration(migrations.Migration):
    dependencies = [
        ("benchmarks", "0003_speedup_vs_tf32"),
    ]

    operations = [
        migrations.AddField(
            model_name="board",
            name="disturbed",
            field=models.BooleanField(
                db_default=False, default=False, help_text="The record was timed on a busy host."
            ),
        ),
        migrations.AddField(
            model_name="evaluation",
            name="disturbed",
            field=models.BooleanField(
                db_default=False, default=False, help_text="Timed while other programs were busy."
            ),
        ),
        migrations.RunPython(mark, migrations.RunPython.noop),
    ]
