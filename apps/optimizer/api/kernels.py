import django_filters as filters
from django.db import transaction
from django.http import HttpResponse
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.benchmarks.api.serializers import KernelSerializer, KernelSourceSerializer
from apps.benchmarks.api.views import KernelRows
from apps.benchmarks.models import Kernel
from apps.benchmarks.views import kernels
from apps.benchmarks.views.boards import with_task
from apps.memory.content import Refused
from apps.memory.models import Direction, Revision, Strategy
from apps.optimizer.api.serializers import RunProgressSerializer, SubmissionSerializer
from apps.optimizer.models import Run, RunError


class WinnerSerializer(serializers.Serializer):
    title = serializers.CharField(max_length=200, required=False)
    direction = serializers.PrimaryKeyRelatedField(queryset=Direction.objects.all(), required=False)


class ProposalSerializer(serializers.ModelSerializer):
    strategy: serializers.Field = serializers.SlugRelatedField("slug", read_only=True)
    page = serializers.CharField(source="get_absolute_url", help_text="Where it is reviewed.")

    class Meta:
        model = Revision
        fields = ["id", "strategy", "title", "state", "page"]


class KernelFilter(filters.FilterSet):
    task = filters.NumberFilter("revision__task")

    class Meta:
        model = Kernel
        fields = ["digest", "language"]


class Kernels(KernelRows):
    """Files that define `ModelNew`."""

    queryset = Kernel.objects.defer("source").prefetch_related(with_task(), "author")
    serializer_class = KernelSerializer
    detail_serializer_class = KernelSourceSerializer
    filterset_class = KernelFilter

    @extend_schema(request=SubmissionSerializer, responses={201: RunProgressSerializer})
    @transaction.atomic
    def create(self, request: Request) -> Response:
        """Submit a kernel. Answers with the run that judges and confirms it."""
        data = self.read(SubmissionSerializer)
        kernel = data["revision"].add_kernel(data["source"], parent=data["parent"], author=request.user)
        if data["incumbent"]:
            kernel.revision.task.require_manager(request.user)
            kernel.revision.set_incumbent(kernel)
        run = Run.objects.submit(kernel, data["device"], author=request.user, idempotency_key=data["idempotency_key"])
        if run.incumbent != kernel:
            raise RunError("That idempotency key was used for another kernel.")
        return Response(RunProgressSerializer(run).data, status=201)

    @extend_schema(responses={(200, "text/x-python"): str})
    @action(detail=True)
    def download(self, request: Request, pk: int) -> HttpResponse:
        return kernels.download(request, pk)

    @extend_schema(request=WinnerSerializer, responses={201: ProposalSerializer})
    @action(["post"], detail=True)
    def propose(self, request: Request, pk: int) -> Response:
        """Propose a confirmed winner as a recipe for every task that contains its task's graph."""
        try:
            proposal = Strategy.objects.propose_winner(self.get_object(), request.user, **self.read(WinnerSerializer))
        except Refused as error:
            return Response({"detail": str(error)}, status=409)
        return Response(ProposalSerializer(proposal).data, status=201)
