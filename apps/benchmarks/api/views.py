import django_filters as filters
from django.db import transaction
from django.db.models import QuerySet
from drf_spectacular.utils import extend_schema
from rest_framework import exceptions, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.accounts.api import require_scoped
from apps.accounts.models import Role, User
from apps.benchmarks.api import serializers
from apps.benchmarks.filters import TaskFilter
from apps.benchmarks.models import Device, Evaluation, Task
from apps.benchmarks.views.kernels import managed_kernel
from apps.benchmarks.views.tasks import managed_task


class Rows(viewsets.ReadOnlyModelViewSet):
    """Lists and shows the rows of `queryset` that the caller may see."""

    lookup_value_converter = "int"
    detail_serializer_class: type | None = None

    def get_queryset(self) -> QuerySet:
        rows = super().get_queryset()
        scoped = hasattr(rows, "visible_to") and not getattr(self, "swagger_fake_view", False)
        return rows.visible_to(self.request.user) if scoped else rows

    def get_serializer_class(self) -> type:
        return (self.detail and self.detail_serializer_class) or self.serializer_class

    def read(self, serializer_class: type) -> dict:
        serializer = serializer_class(data=self.request.data, context=self.get_serializer_context())
        serializer.is_valid(raise_exception=True)
        return serializer.validated_data

    def paged(self, serializer_class: type, rows: QuerySet) -> Response:
        return self.get_paginated_response(serializer_class(self.paginate_queryset(rows), many=True).data)


class Devices(Rows):
    """The device models that workers have reported."""

    queryset = Device.objects.all()
    serializer_class = serializers.DeviceSerializer


class Tasks(Rows):
    """A task is a name and its owners. Its source is in its revisions."""

    queryset = Task.objects.prefetch_related("author")
    serializer_class = serializers.TaskSerializer
    filterset_class = TaskFilter

    @extend_schema(request=serializers.NewTaskSerializer, responses={200: serializer_class, 201: serializer_class})
    @transaction.atomic
    def create(self, request: Request) -> Response:
        """Add a task. Sending the same one again answers 200 with the first."""
        details = self.read(serializers.NewTaskSerializer)
        content = {field: details.pop(field) for field in ("source", "precision", "mode", "gradients")}
        User.objects.select_for_update(no_key=True).get(pk=request.user.pk)  # Two retries at once make one task.
        for task in Task.objects.filter(author=request.user, **details):
            if task.revisions.values(*content).first() == content:
                return Response(self.serializer_class(task).data)
        task = Task.objects.create(author=request.user, **details)
        task.revise(author=request.user, **content)
        return Response(self.serializer_class(task).data, status=201)

    def partial_update(self, request: Request, pk: int) -> Response:
        """Rename a task, or change its suite, team or visibility."""
        serializer = self.get_serializer(managed_task(request.user, pk), request.data, partial=True)
        serializer.is_valid(raise_exception=True)
        serializer.save()
        return Response(serializer.data)

    @extend_schema(responses=serializers.RevisionSerializer(many=True), filters=False)
    @action(detail=True)
    def revisions(self, request: Request, pk: int) -> Response:
        return self.paged(serializers.RevisionSerializer, self.get_object().revisions.select_related("author"))

    @extend_schema(request=serializers.RevisionSerializer, responses={201: serializers.RevisionSerializer})
    @revisions.mapping.post
    def revise(self, request: Request, pk: int) -> Response:
        """Add a revision, unless the newest one says the same."""
        task = managed_task(request.user, pk)
        revision = task.revise(author=request.user, **self.read(serializers.RevisionSerializer))
        return Response(serializers.RevisionSerializer(revision).data, status=201)


class KernelRows(Rows):
    @extend_schema(request=None, responses=serializers.RevisionSerializer)
    @action(["post", "delete"], detail=True)
    def incumbent(self, request: Request, pk: int) -> Response:
        """Say that this is the kernel in production, or with DELETE that it no longer is. For the task's managers."""
        kernel = managed_kernel(request.user, pk)
        kernel.revision.set_incumbent(kernel) if request.method == "POST" else kernel.leave_production()
        return Response(serializers.RevisionSerializer(kernel.revision).data)


class EvaluationFilter(filters.FilterSet):
    task = filters.NumberFilter("revision__task")
    kernel = filters.NumberFilter()

    class Meta:
        model = Evaluation
        fields = ["device", "verdict", "confirmed"]


class Evaluations(Rows):
    """The judge's verdicts. One by itself comes with its probes, timing and profile in `details`."""

    queryset = Evaluation.objects.defer("details").prefetch_related("disqualified_by")
    serializer_class = serializers.EvaluationSerializer
    detail_serializer_class = serializers.VerdictSerializer
    filterset_class = EvaluationFilter

    @extend_schema(request=serializers.DisqualificationSerializer)
    @action(["post"], detail=True)
    def disqualify(self, request: Request, pk: int) -> Response:
        """Strike this kernel from every board. For reviewers."""
        evaluation = self.get_object()
        require_scoped(request, Role.REVIEWER)
        if not evaluation.kernel_id:
            raise exceptions.ValidationError({"detail": "This is the reference, which is on no board."})
        evaluation.disqualify(request.user, **self.read(serializers.DisqualificationSerializer))
        return self.retrieve(request)

    @extend_schema(request=None)
    @action(["post"], detail=True)
    def reinstate(self, request: Request, pk: int) -> Response:
        """Undo a disqualification. For reviewers."""
        evaluation = self.get_object()
        require_scoped(request, Role.REVIEWER)
        evaluation.reinstate()
        return self.retrieve(request)
