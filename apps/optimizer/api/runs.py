import django_filters as filters
from django.db.models import QuerySet
from django.http import HttpResponse
from django.shortcuts import get_object_or_404
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.benchmarks.api.views import Rows
from apps.optimizer import exporting, forms
from apps.optimizer.access import require_control
from apps.optimizer.api import serializers
from apps.optimizer.api.serializers import RunProgressSerializer
from apps.optimizer.models import Kind, Run
from apps.optimizer.views import exports
from apps.optimizer.views.shared import listed


class RunFilter(forms.RunFilter):
    task = filters.NumberFilter("revision__task")


class Runs(Rows):
    """Searches, submissions and preflights. Poll one until its status is finished, failed or cancelled."""

    queryset = listed(Run.objects.all()).prefetch_related("result__disqualified_by")
    serializer_class = serializers.RunSerializer
    detail_serializer_class = RunProgressSerializer
    filterset_class = RunFilter

    @extend_schema(request=serializers.NewRunSerializer, responses={201: RunProgressSerializer})
    def create(self, request: Request) -> Response:
        """Queue a search or a preflight."""
        options = self.read(serializers.NewRunSerializer)
        target, key = (options.pop("revision"), options.pop("device")), options["idempotency_key"]
        if options.pop("kind") == Kind.PREFLIGHT:
            run = Run.objects.preflight(*target, author=request.user, idempotency_key=key)
        else:
            run = Run.objects.start(*target, author=request.user, **options)
        return Response(RunProgressSerializer(run).data, status=201)

    @extend_schema(responses=serializers.StepSerializer(many=True), filters=False)
    @action(detail=True)
    def steps(self, request: Request, pk: int) -> Response:
        return self.paged(serializers.StepSerializer, self._steps().defer("prompt", "reply", "reasoning", "terms"))

    @extend_schema(
        operation_id="runs_step_retrieve",
        parameters=[OpenApiParameter("number", int, "path")],
        responses=serializers.StepTextSerializer,
    )
    @action(detail=True, url_path="steps/<int:number>")
    def step(self, request: Request, pk: int, number: int) -> Response:
        """One step, with its prompt, its reply and the terms that chose its direction."""
        return Response(serializers.StepTextSerializer(get_object_or_404(self._steps(), number=number)).data)

    @extend_schema(request=None)
    @action(["post"], detail=True)
    def cancel(self, request: Request, pk: int) -> Response:
        """Stop, and keep what was found."""
        self._controlled().cancel()
        return self.retrieve(request)

    @extend_schema(request=None)
    @action(["post"], detail=True)
    def resume(self, request: Request, pk: int) -> Response:
        """Go on with a cancelled or failed run."""
        self._controlled().resume()
        return self.retrieve(request)

    @extend_schema(request=serializers.HintSerializer)
    @action(["post"], detail=True)
    def hint(self, request: Request, pk: int) -> Response:
        """Add a line to every later prompt."""
        self._controlled().add_hint(**self.read(serializers.HintSerializer))
        return self.retrieve(request)

    @extend_schema(request=serializers.AnswerSerializer)
    @action(["post"], detail=True)
    def answer(self, request: Request, pk: int) -> Response:
        """Reply to the prompt of `awaited_step`, in a run whose writer is `agent`."""
        self._controlled().answer(**self.read(serializers.AnswerSerializer))
        return self.retrieve(request)

    @extend_schema(request=None)
    @action(["post"], detail=True)
    def export(self, request: Request, pk: int) -> Response:
        """Have a worker try this run's result as a package. Answers with the run that does so: poll that one."""
        return Response(RunProgressSerializer(exporting.request(self.get_object(), request.user)).data)

    @extend_schema(responses={(200, "application/zip"): bytes})
    @action(detail=True)
    def wheel(self, request: Request, pk: int) -> HttpResponse:
        """The result as a wheel. Answers 409 with the reason until its export has finished."""
        return exports.attachment(self.get_object())

    def _controlled(self) -> Run:
        return require_control(self.request.user, self.get_object())

    def _steps(self) -> QuerySet:
        steps = self.get_object().steps.select_related("parent", "strategy__strategy", "evaluation")
        return steps.defer("evaluation__details", "parent__prompt", "parent__reply", "parent__terms")
