import django.contrib.postgres.fields
import django.contrib.postgres.search
import django.db.models.deletion
import pgvector.django.indexes
import pgvector.django.vector
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("accounts", "0001_initial"),
        ("benchmarks", "0001_initial"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        pgvector.django.VectorExtension(),
        migrations.CreateModel(
            name="Annotation",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("note", "Note"),
                            ("proposed", "Proposed"),
                            ("changes_requested", "Changes Requested"),
                            ("promoted", "Promoted"),
                            ("rejected", "Rejected"),
                            ("superseded", "Superseded"),
                            ("merged", "Merged"),
                            ("retired", "Retired"),
                        ],
                        db_index=True,
                        default="proposed",
                        max_length=20,
                    ),
                ),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("line", models.PositiveIntegerField(blank=True, null=True)),
                ("text", models.TextField()),
                (
                    "author",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "kernel",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="annotations",
                        to="benchmarks.kernel",
                    ),
                ),
                (
                    "replaces",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="replacements",
                        to="memory.annotation",
                    ),
                ),
                (
                    "team",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="accounts.team",
                    ),
                ),
            ],
            options={
                "ordering": ["id"],
            },
        ),
        migrations.CreateModel(
            name="Direction",
            fields=[
                ("slug", models.SlugField(primary_key=True, serialize=False)),
                ("title", models.CharField(max_length=200)),
                ("summary", models.TextField()),
                ("prior", models.FloatField()),
                (
                    "resource",
                    models.CharField(help_text="It is masked while this resource is saturated.", max_length=16),
                ),
                ("fit", models.JSONField(help_text="From 0 to 1 for each bottleneck.")),
                ("vector", pgvector.django.vector.VectorField(dimensions=29)),
                (
                    "shipped",
                    models.CharField(help_text="The digest of the file that it was loaded from.", max_length=64),
                ),
            ],
            options={
                "ordering": ["slug"],
                "indexes": [
                    pgvector.django.indexes.HnswIndex(
                        fields=["vector"], name="direction_vector", opclasses=["vector_l2_ops"]
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Evidence",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("gain", models.FloatField()),
                (
                    "failure",
                    models.CharField(
                        blank=True, help_text="The judge's reason, without its particulars.", max_length=200
                    ),
                ),
                (
                    "withdrawn",
                    models.BooleanField(default=False, help_text="A copy, which spares retrieval two large joins."),
                ),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                (
                    "child",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="evidence", to="benchmarks.evaluation"
                    ),
                ),
                (
                    "direction",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="evidence",
                        to="memory.direction",
                    ),
                ),
                (
                    "parent",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="benchmarks.evaluation"
                    ),
                ),
                (
                    "previous",
                    models.ForeignKey(
                        blank=True,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="memory.direction",
                    ),
                ),
                (
                    "task",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="evidence", to="benchmarks.task"
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "evidence",
            },
        ),
        migrations.CreateModel(
            name="Revision",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("note", "Note"),
                            ("proposed", "Proposed"),
                            ("changes_requested", "Changes Requested"),
                            ("promoted", "Promoted"),
                            ("rejected", "Rejected"),
                            ("superseded", "Superseded"),
                            ("merged", "Merged"),
                            ("retired", "Retired"),
                        ],
                        db_index=True,
                        default="proposed",
                        max_length=20,
                    ),
                ),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                ("number", models.PositiveIntegerField()),
                (
                    "origin",
                    models.CharField(
                        choices=[
                            ("library", "Shipped library"),
                            ("person", "Written by a person"),
                            ("run", "Distilled from a win"),
                            ("failures", "Repeated failures"),
                            ("merge", "Left over from a merge"),
                            ("import", "Imported"),
                        ],
                        max_length=16,
                    ),
                ),
                ("title", models.CharField(max_length=200)),
                ("when", models.TextField()),
                ("steps", django.contrib.postgres.fields.ArrayField(base_field=models.TextField(), size=None)),
                (
                    "pitfalls",
                    django.contrib.postgres.fields.ArrayField(base_field=models.TextField(), blank=True, size=None),
                ),
                ("metric", models.TextField(blank=True)),
                ("prior", models.FloatField()),
                ("applies", models.JSONField(blank=True)),
                ("example", models.TextField(blank=True)),
                ("syntax", models.CharField(max_length=8)),
                ("recipe", models.TextField(blank=True)),
                ("words", django.contrib.postgres.search.SearchVectorField(blank=True, null=True)),
                ("meaning", pgvector.django.vector.VectorField(blank=True, dimensions=384, null=True)),
                (
                    "author",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "base",
                    models.ForeignKey(
                        blank=True,
                        help_text="The promoted revision it changes.",
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="memory.revision",
                    ),
                ),
                ("cited", models.ManyToManyField(blank=True, related_name="citations", to="memory.evidence")),
                (
                    "kernel",
                    models.ForeignKey(
                        blank=True,
                        help_text="The kernel it was drawn from.",
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="benchmarks.kernel",
                    ),
                ),
                (
                    "replaces",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="replacements",
                        to="memory.revision",
                    ),
                ),
                (
                    "team",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="accounts.team",
                    ),
                ),
            ],
            options={
                "ordering": ["-number"],
            },
        ),
        migrations.AddField(
            model_name="evidence",
            name="revision",
            field=models.ForeignKey(
                blank=True,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="evidence",
                to="memory.revision",
            ),
        ),
        migrations.CreateModel(
            name="Event",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("action", models.CharField(max_length=40)),
                ("comment", models.TextField(blank=True)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                (
                    "actor",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "annotation",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="events",
                        to="memory.annotation",
                    ),
                ),
                (
                    "team",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="accounts.team",
                    ),
                ),
                (
                    "revision",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="events",
                        to="memory.revision",
                    ),
                ),
            ],
            options={
                "ordering": ["-id"],
            },
        ),
        migrations.AddField(
            model_name="annotation",
            name="revision",
            field=models.ForeignKey(
                blank=True,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="annotations",
                to="memory.revision",
            ),
        ),
        migrations.CreateModel(
            name="StoredSituation",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("vector", pgvector.django.vector.VectorField(dimensions=29)),
                ("dtype", models.CharField(max_length=32)),
                (
                    "device",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="benchmarks.device"
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="evidence",
            name="situation",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="evidence",
                to="memory.storedsituation",
            ),
        ),
        migrations.CreateModel(
            name="Strategy",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("slug", models.SlugField(max_length=100, unique=True)),
                ("retired", models.BooleanField(default=False)),
                ("vector", pgvector.django.vector.VectorField(dimensions=29)),
                (
                    "shipped",
                    models.CharField(blank=True, help_text="The digest of its folder in the library.", max_length=64),
                ),
                ("applies", models.JSONField(blank=True, default=dict)),
                ("prior", models.FloatField(default=0)),
                ("has_recipe", models.BooleanField(default=False)),
                (
                    "current",
                    models.OneToOneField(
                        blank=True,
                        help_text="The revision that runs get.",
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="memory.revision",
                    ),
                ),
                (
                    "direction",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="strategies", to="memory.direction"
                    ),
                ),
                (
                    "merged_into",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="absorbed",
                        to="memory.strategy",
                    ),
                ),
                (
                    "team",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="accounts.team",
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "strategies",
            },
        ),
        migrations.AddField(
            model_name="revision",
            name="strategy",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="revisions", to="memory.strategy"
            ),
        ),
        migrations.AddField(
            model_name="evidence",
            name="strategy",
            field=models.ForeignKey(
                blank=True,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="evidence",
                to="memory.strategy",
            ),
        ),
        migrations.CreateModel(
            name="Transition",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("when", models.TextField()),
                ("why", models.TextField()),
                ("risk", models.TextField()),
                ("prior", models.FloatField()),
                (
                    "source",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="onward", to="memory.direction"
                    ),
                ),
                (
                    "target",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="inward", to="memory.direction"
                    ),
                ),
            ],
            options={
                "ordering": ["source_id", "target_id"],
            },
        ),
        migrations.AddField(
            model_name="annotation",
            name="transition",
            field=models.ForeignKey(
                blank=True,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="annotations",
                to="memory.transition",
            ),
        ),
        migrations.AddIndex(
            model_name="storedsituation",
            index=pgvector.django.indexes.HnswIndex(
                fields=["vector"], name="evidence_vector", opclasses=["vector_l2_ops"]
            ),
        ),
        migrations.AddConstraint(
            model_name="storedsituation",
            constraint=models.UniqueConstraint(fields=("vector", "device", "dtype"), name="one_row_per_situation"),
        ),
        migrations.AddIndex(
            model_name="strategy",
            index=pgvector.django.indexes.HnswIndex(
                fields=["vector"], name="strategy_vector", opclasses=["vector_l2_ops"]
            ),
        ),
        migrations.AddIndex(
            model_name="revision",
            index=pgvector.django.indexes.HnswIndex(
                fields=["meaning"], name="revision_meaning", opclasses=["vector_cosine_ops"]
            ),
        ),
        migrations.AddConstraint(
            model_name="revision",
            constraint=models.UniqueConstraint(fields=("strategy", "number"), name="one_wording_per_number"),
        ),
        migrations.AddIndex(
            model_name="evidence",
            index=models.Index(
                fields=["situation", "-id"],
                include=("withdrawn", "task", "direction", "previous", "strategy", "gain"),
                name="evidence_by_situation",
            ),
        ),
        migrations.AddIndex(
            model_name="evidence",
            index=models.Index(fields=["strategy", "-id"], name="evidence_by_strategy"),
        ),
        migrations.AddIndex(
            model_name="evidence",
            index=models.Index(fields=["direction", "-id"], name="evidence_by_direction"),
        ),
        migrations.AddConstraint(
            model_name="transition",
            constraint=models.UniqueConstraint(fields=("source", "target"), name="one_transition_per_pair"),
        ),
        migrations.AddConstraint(
            model_name="annotation",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    models.Q(("kernel", None), ("line", None), ("revision__isnull", False), ("transition", None)),
                    models.Q(("kernel", None), ("line", None), ("revision", None), ("transition__isnull", False)),
                    models.Q(
                        ("kernel__isnull", False), ("line__isnull", False), ("revision", None), ("transition", None)
                    ),
                    _connector="OR",
                ),
                name="annotation_has_one_subject",
            ),
        ),
    ]
