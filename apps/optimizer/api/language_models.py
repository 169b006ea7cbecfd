"""The LLMs that admins configure, what teams spend on them, and the tasks that they draft."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import mixins, serializers
from rest_framework.decorators import action, api_view
from rest_framework.request import Request
from rest_framework.response import Response

from apps.accounts.api import Admins
from apps.benchmarks.api.serializers import Id
from apps.benchmarks.api.views import Rows
from apps.benchmarks.models import Device
from apps.optimizer.api.people import Administered
from apps.optimizer.forms import LANGUAGE_MODEL_FIELDS
from apps.optimizer.models import Draft, LanguageModel
from apps.optimizer.models.providers import offered_models
from apps.optimizer.overview import default_device
from apps.optimizer.views.language_models import spending_seen_by


class LanguageModelSerializer(serializers.ModelSerializer):
    class Meta:
        model = LanguageModel
        fields = ["id", *LANGUAGE_MODEL_FIELDS]

    def validate_name(self, name: str) -> str:
        if self.instance and name != self.instance.name:
            raise serializers.ValidationError("Runs and queues go by the name, so it cannot be changed.")
        return name


class SpendingSerializer(serializers.Serializer):
    team = serializers.IntegerField(source="team.pk")
    dollars = serializers.DecimalField(16, 6, help_text="This month, with what is set aside for requests under way.")
    monthly_budget = serializers.DecimalField(12, 2, source="team.monthly_budget", allow_null=True)


class DraftSerializer(serializers.ModelSerializer):
    model = serializers.CharField(required=False, help_text="By default the hub's own.")
    device = Id(queryset=Device.objects.all(), required=False, help_text="Where the judge checks that it runs.")

    class Meta:
        model = Draft
        read_only_fields = ["status", "source", "error", "tries", "tokens", "cost", "created_at"]
        fields = ["id", "description", "model", "device", *read_only_fields]

    def validate(self, data: dict[str, Any]) -> dict[str, Any]:
        offered = offered_models()
        data = {"model": next(iter(offered), ""), "device": default_device(), **data}
        if data["model"] not in offered:
            raise serializers.ValidationError({"model": f"The models on offer: {', '.join(offered) or 'none'}."})
        if not data["device"]:
            raise serializers.ValidationError({"device": "No worker has reported a device yet."})
        return data


class LanguageModels(mixins.CreateModelMixin, mixins.DestroyModelMixin, Administered):
    """The OpenAI-compatible models that admins have added. `key_variable` names a key, and is never one."""

    queryset = LanguageModel.objects.all()
    serializer_class = LanguageModelSerializer
    permission_classes = [Admins]


class Drafts(Rows):
    """The caller's drafts. Poll one until it is ready, read its `source`, and confirm it by adding that as a task."""

    queryset = Draft.objects.all()
    serializer_class = DraftSerializer

    def create(self, request: Request) -> Response:
        """Have an LLM write a reference from a description. This adds no task and starts no run."""
        return Response(DraftSerializer(Draft.objects.start(request.user, **self.read(DraftSerializer))).data, 201)

    @extend_schema(request=None)
    @action(["post"], detail=True)
    def cancel(self, request: Request, pk: int) -> Response:
        """Ask for no further try."""
        self.get_object().cancel()
        return self.retrieve(request)


@extend_schema(responses=SpendingSerializer(many=True))
@api_view()
def spending(request: Request) -> Response:
    """What the caller's teams have spent on LLMs this month. Admins see every team."""
    return Response(SpendingSerializer(spending_seen_by(request.user), many=True).data)
