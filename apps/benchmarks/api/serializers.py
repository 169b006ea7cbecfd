from collections.abc import Callable
from typing import Any

from django.db.models import QuerySet
from rest_framework import serializers

from apps.accounts.models import Team
from apps.benchmarks.forms import check_ownership, checked
from apps.benchmarks.judge import source as sources
from apps.benchmarks.judge.verdict import Mode, Precision
from apps.benchmarks.models import Board, Device, Evaluation, Kernel, Task, TaskRevision, Visibility


class SourceField(serializers.CharField):
    def __init__(self, check: Callable[[str], None], **kwargs: Any) -> None:
        super().__init__(trim_whitespace=False, **kwargs)
        self.check = check

    def to_internal_value(self, data: object) -> str:
        return checked(super().to_internal_value(data), self.check)


class Id(serializers.PrimaryKeyRelatedField):
    """The id of a row that the caller may see."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(pk_field=serializers.IntegerField(), **kwargs)

    def get_queryset(self) -> QuerySet:
        rows = super().get_queryset()
        return rows.visible_to(self.context["request"].user) if hasattr(rows, "visible_to") else rows


def name(source: str) -> serializers.CharField:
    return serializers.CharField(source=source, read_only=True, allow_null=True)


class TeamSerializer(serializers.ModelSerializer):
    class Meta:
        model = Team
        fields = ["id", "name"]


class DeviceSerializer(serializers.ModelSerializer):
    class Meta:
        model = Device
        fields = ["id", "name", "kind", "stack", "details"]


class RevisionSerializer(serializers.ModelSerializer):
    source = SourceField(sources.check_task)
    precision = serializers.ChoiceField([item.value for item in Precision], default=Precision.STANDARD.value)
    mode = serializers.ChoiceField([item.value for item in Mode], default=Mode.EVAL.value)
    gradients = serializers.BooleanField(default=False)
    author = name("author.username")

    class Meta:
        model = TaskRevision
        fields = [
            "id",
            "task",
            "number",
            "source",
            "precision",
            "mode",
            "gradients",
            "incumbent",
            "author",
            "created_at",
        ]
        read_only_fields = ["task", "number", "incumbent"]
        validators: list[object] = []


class TaskSerializer(serializers.ModelSerializer):
    author = name("author.username")
    team = Id(queryset=Team.objects.all(), allow_null=True, required=False)

    class Meta:
        model = Task
        fields = ["id", "name", "suite", "team", "visibility", "author", "created_at"]

    def validate(self, data: dict[str, Any]) -> dict[str, Any]:
        user, task = self.context["request"].user, self.instance or Task()
        team = data.get("team", task.team)
        if team and team not in Task.teams_for(user, task):
            raise serializers.ValidationError({"team": "You are not in that team."})
        check_ownership(user, team, data.get("visibility", task.visibility))
        return data


class NewTaskSerializer(TaskSerializer, RevisionSerializer):
    suite = serializers.CharField(max_length=200, allow_blank=True, default="")
    team = Id(queryset=Team.objects.all(), allow_null=True, default=None)
    visibility = serializers.ChoiceField(Visibility.choices, default=Visibility.ORGANIZATION.value)

    class Meta:
        model = Task
        fields = ["name", "suite", "team", "visibility", "source", "precision", "mode", "gradients"]


class KernelSerializer(serializers.ModelSerializer):
    task = serializers.IntegerField(source="revision.task_id")
    author = name("author.username")

    class Meta:
        model = Kernel
        fields = ["id", "task", "revision", "digest", "language", "parent", "author", "created_at"]


class KernelSourceSerializer(KernelSerializer):
    class Meta:
        model = Kernel
        fields = [*KernelSerializer.Meta.fields, "source"]


class EvaluationSerializer(serializers.ModelSerializer):
    disqualified_by = name("disqualified_by.username")

    class Meta:
        model = Evaluation
        exclude = ["details"]


class VerdictSerializer(EvaluationSerializer):
    class Meta:
        model = Evaluation
        fields = "__all__"


class DisqualificationSerializer(serializers.Serializer):
    reason = serializers.CharField(max_length=2000)


class BoardSerializer(serializers.ModelSerializer):
    task = serializers.IntegerField(source="revision.task_id")
    task_name = serializers.CharField(source="revision.task.name")
    precision = serializers.CharField(source="revision.precision")
    holder = name("holder.username")
    stale = serializers.BooleanField()

    class Meta:
        model = Board
        fields = "__all__"


class PlaceSerializer(serializers.Serializer):
    rank = serializers.IntegerField()
    tied = serializers.BooleanField()
    author = name("evaluation.kernel.author.username")
    evaluation = EvaluationSerializer()


class WinnerSerializer(serializers.Serializer):
    workload = serializers.CharField(source="result.name")
    axes = serializers.DictField(source="result.axes")
    weight = serializers.FloatField(source="result.weight")
    kernel = serializers.IntegerField(source="evaluation.kernel_id")
    evaluation = serializers.IntegerField(source="evaluation.pk")
    kernel_ms = serializers.FloatField(source="result.timing.kernel_ms")
    speedup = serializers.FloatField(source="result.speedup")
    speedup_vs_compile = serializers.FloatField(source="result.speedup_vs_compile", allow_null=True)


class RankingSerializer(BoardSerializer):
    winners = WinnerSerializer(many=True)
    ranking = PlaceSerializer(many=True)
    history = EvaluationSerializer(many=True)
