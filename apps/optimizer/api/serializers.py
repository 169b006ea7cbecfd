from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from apps.accounts.models import User
from apps.benchmarks.api.serializers import EvaluationSerializer, Id, SourceField, TeamSerializer, name
from apps.benchmarks.judge import source as sources
from apps.benchmarks.models import Device, Kernel, Task
from apps.memory.models import Strategy
from apps.optimizer.models import Kind, Plan, Run, Step, Worker
from apps.optimizer.overview import default_device

RUN_OPTIONS = [
    *("recipes", "writer", "model", "language", "memory_mode", "hint"),
    *("max_steps", "max_tokens", "max_cost", "max_seconds", "policy", "candidates", "regions"),
]


class MeSerializer(serializers.ModelSerializer):
    role = serializers.SerializerMethodField(help_text="Lowered to the scope of the token.")
    teams = TeamSerializer(many=True)

    class Meta:
        model = User
        fields = ["username", "role", "teams"]

    def get_role(self, user: User) -> str:
        return user.get_role_display().lower()


class TargetSerializer(serializers.Serializer):
    """Validates to a `revision` and a `device`."""

    task = Id(queryset=Task.objects.all())
    revision = serializers.IntegerField(required=False, min_value=1, help_text="Its number. By default the newest.")
    device = Id(queryset=Device.objects.all(), required=False, help_text="By default a GPU with a worker online.")
    idempotency_key = serializers.CharField(
        max_length=200, default="", allow_blank=True, help_text="Sending twice with one key gives one run."
    )

    def validate(self, data: dict[str, Any]) -> dict[str, Any]:
        revisions = data.pop("task").revisions
        data["revision"] = (revisions.filter(number=data["revision"]) if "revision" in data else revisions).first()
        data["device"] = data.get("device") or default_device()
        if not data["revision"]:
            raise serializers.ValidationError({"revision": "The task has no such revision."})
        if not data["device"]:
            raise serializers.ValidationError({"device": "No worker has reported a device yet."})
        return data


class NewRunSerializer(TargetSerializer, serializers.ModelSerializer):
    kind = serializers.ChoiceField([Kind.SEARCH.value, Kind.PREFLIGHT.value], default=Kind.SEARCH.value)
    incumbent = Id(queryset=Kernel.objects.all(), required=False, help_text="A kernel to continue from.")

    class Meta:
        model = Run
        fields = ["task", "revision", "device", "idempotency_key", "kind", "incumbent", *RUN_OPTIONS]
        validators: list[object] = []


class SubmissionSerializer(TargetSerializer):
    source = SourceField(sources.check_kernel)
    parent = Id(queryset=Kernel.objects.all(), default=None, allow_null=True)
    incumbent = serializers.BooleanField(default=False, help_text="It is in production: the baseline for later runs.")

    def validate(self, data: dict[str, Any]) -> dict[str, Any]:
        data = super().validate(data)
        if data["parent"] and data["parent"].revision != data["revision"]:
            raise serializers.ValidationError({"parent": "That kernel belongs to another task or revision."})
        return data


class RunSerializer(serializers.ModelSerializer):
    task = serializers.IntegerField(source="revision.task_id")
    task_name = serializers.CharField(source="revision.task.name")
    revision = serializers.IntegerField(source="revision.number")
    author = name("author.username")
    result = EvaluationSerializer(allow_null=True, help_text="Confirmed. With no kernel, keep the reference.")

    class Meta:
        model = Run
        fields = [
            *("id", "task", "task_name", "revision", "device", "author", "kind", "status", "phase", *RUN_OPTIONS),
            *("incumbent", "whole"),
            *("baseline", "result", "tokens", "cost", "notes", "error", "created_at", "started_at", "finished_at"),
        ]


class WorkloadSerializer(serializers.Serializer):
    name = serializers.CharField()
    weight = serializers.FloatField()
    kernel_ms = serializers.FloatField(source="timing.kernel_ms")
    speedup = serializers.FloatField()
    speedup_vs_compile = serializers.FloatField(allow_null=True)
    speedup_vs_incumbent = serializers.FloatField(allow_null=True)


class RunProgressSerializer(RunSerializer):
    queue_position = serializers.IntegerField(allow_null=True, help_text="About how many others go first.")
    lacks_worker = serializers.BooleanField()
    best = EvaluationSerializer(allow_null=True, help_text="The result, or until there is one the best so far.")
    workloads = serializers.SerializerMethodField(help_text="Of `best`. Empty if the task lists none.")
    awaited_step = serializers.IntegerField(source="awaited_step.number", allow_null=True)

    class Meta:
        model = Run
        fields = [*RunSerializer.Meta.fields, "queue_position", "lacks_worker", "best", "workloads", "awaited_step"]

    @extend_schema_field(WorkloadSerializer(many=True))
    def get_workloads(self, run: Run) -> Any:
        return WorkloadSerializer(best.report.workloads if (best := run.best) else [], many=True).data


class StepSerializer(serializers.ModelSerializer):
    parent = serializers.IntegerField(source="parent.number", allow_null=True)
    strategy = name("strategy.strategy.slug")
    verdict = serializers.CharField(allow_null=True)
    speedup = serializers.FloatField(allow_null=True)
    reason = serializers.CharField()
    tokens = serializers.IntegerField()

    class Meta:
        model = Step
        fields = [
            *("number", "parent", "writer", "status", "direction", "strategy", "kernel", "evaluation"),
            *("verdict", "speedup", "reason", "gain", "idea", "setting", "tokens", "cost", "created_at", "finished_at"),
        ]


class PlanSerializer(serializers.ModelSerializer):
    class Meta:
        model = Plan
        fields = ["text", "faults"]


class StepTextSerializer(StepSerializer):
    plans = PlanSerializer(many=True)

    class Meta:
        model = Step
        fields = [*StepSerializer.Meta.fields, "terms", "prompt", "reasoning", "reply", "plans"]


class HintSerializer(serializers.Serializer):
    text = serializers.CharField(max_length=1000)


class AnswerSerializer(serializers.Serializer):
    number = serializers.IntegerField(help_text="The step that waits.")
    reply = serializers.CharField(trim_whitespace=False)


class StrategySerializer(serializers.ModelSerializer):
    revision = serializers.IntegerField(source="current.number")
    title = serializers.CharField(source="current.title")
    when = serializers.CharField(source="current.when")

    class Meta:
        model = Strategy
        fields = ["slug", "direction", "revision", "title", "when", "applies", "has_recipe", "team"]


class StrategyTextSerializer(StrategySerializer):
    steps = serializers.ListField(source="current.steps", child=serializers.CharField())
    pitfalls = serializers.ListField(source="current.pitfalls", child=serializers.CharField())
    metric = serializers.CharField(source="current.metric")
    example = serializers.CharField(source="current.example")

    class Meta:
        model = Strategy
        fields = [*StrategySerializer.Meta.fields, "steps", "pitfalls", "metric", "example"]


class WorkerSerializer(serializers.ModelSerializer):
    class Meta:
        model = Worker
        fields = ["id", "host", "device", "local_id", "model", "slots", "sickness", "started_at", "seen_at"]


class QueueSerializer(serializers.Serializer):
    name = serializers.CharField()
    device = serializers.IntegerField(source="device.pk", allow_null=True, help_text="Null for an LLM's queue.")
    slots = serializers.IntegerField(help_text="Of the workers that are online.")
    waiting = serializers.IntegerField()


class AttentionSerializer(serializers.Serializer):
    no_worker = serializers.BooleanField(help_text="No device has a worker in service.")
    awaited = serializers.ListField(child=serializers.IntegerField(), help_text="Your runs that wait for a reply.")
    failed = serializers.IntegerField(help_text="Your searches that failed in the last seven days.")
    proposals = serializers.IntegerField(help_text="Those that you could review.")
    outdated = serializers.IntegerField(help_text="Boards that should be measured again.")


class QueuedSerializer(serializers.Serializer):
    runs = serializers.ListField(child=serializers.IntegerField())
    boards_left = serializers.IntegerField()


class StandingSerializer(serializers.Serializer):
    name = serializers.CharField(allow_null=True)
    records = serializers.IntegerField()
    geomean = serializers.FloatField()
    geomean_vs_compile = serializers.FloatField(allow_null=True)
    best = serializers.FloatField()
    dollars = serializers.FloatField(required=False, help_text="By model: the mean cost of the runs that set them.")
    speedup_per_dollar = serializers.FloatField(required=False, allow_null=True)


class StrategyStandingSerializer(serializers.Serializer):
    slug = serializers.CharField()
    title = serializers.CharField()
    tries = serializers.IntegerField()
    wins = serializers.IntegerField()
    total = serializers.FloatField(help_text="The sum of its gains, by which it ranks.")
    mean = serializers.FloatField(help_text="The mean gain of a try, as a ratio.")
