from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.benchmarks.api.views import KernelRows
from apps.memory.content import Refused
from apps.memory.models import Direction, Revision, Strategy


class WinnerSerializer(serializers.Serializer):
    title = serializers.CharField(max_length=200, required=False)
    direction = serializers.PrimaryKeyRelatedField(queryset=Direction.objects.all(), required=False)


class ProposalSerializer(serializers.ModelSerializer):
    strategy: serializers.Field = serializers.SlugRelatedField("slug", read_only=True)
    page = serializers.CharField(source="get_absolute_url", help_text="Where it is reviewed.")

    class Meta:
        model = Revision
        fields = ["id", "strategy", "title", "state", "page"]


class WinningKernels(KernelRows):
    @extend_schema(request=WinnerSerializer, responses={201: ProposalSerializer})
    @action(["post"], detail=True)
    def propose(self, request: Request, pk: int) -> Response:
        """Propose a confirmed winner as a recipe for every task that contains its task's graph."""
        try:
            proposal = Strategy.objects.propose_winner(self.get_object(), request.user, **self.read(WinnerSerializer))
        except Refused as error:
            return Response({"detail": str(error)}, status=409)
        return Response(ProposalSerializer(proposal).data, status=201)
