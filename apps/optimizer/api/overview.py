import django_filters as filters
from django.db.models import QuerySet
from django.http import Http404
from django_filters.utils import translate_validation
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework.decorators import action, api_view
from rest_framework.request import Request
from rest_framework.response import Response

from apps.benchmarks.api.serializers import BoardSerializer, RankingSerializer
from apps.benchmarks.api.views import Rows
from apps.benchmarks.filters import PRECISIONS, BoardFilter, StandingsFilter
from apps.benchmarks.models import Board
from apps.benchmarks.views.boards import with_task
from apps.memory.models import Evidence, Strategy
from apps.optimizer.api import serializers
from apps.optimizer.forms import EvidenceFilter
from apps.optimizer.models import Worker
from apps.optimizer.overview import attention_of, queues
from apps.optimizer.remeasuring import measure_again, measure_outdated
from apps.optimizer.standings import GROUPINGS, standings_of, strategy_standings_of


@extend_schema(responses=serializers.MeSerializer)
@api_view()
def me(request: Request) -> Response:
    """Who the caller is."""
    return Response(serializers.MeSerializer(request.user).data)


@extend_schema(
    parameters=[
        OpenApiParameter("by", str, "path", enum=list(GROUPINGS)),
        OpenApiParameter("device", int),
        OpenApiParameter("precision", str, enum=[value for value, _ in PRECISIONS]),
    ],
    responses=serializers.StandingSerializer(many=True),
)
@api_view()
def standings(request: Request, by: str) -> Response:
    """The records on one device at one precision, grouped."""
    if by not in GROUPINGS:
        raise Http404
    chosen = StandingsFilter(request.GET, Board.objects.visible_to(request.user))
    if not chosen.is_valid():
        raise translate_validation(chosen.errors)
    return Response(serializers.StandingSerializer(standings_of(chosen.qs, by), many=True).data)


@extend_schema(
    operation_id="standings_of_strategies",
    parameters=[OpenApiParameter("device", int)],
    responses=serializers.StrategyStandingSerializer(many=True),
)
@api_view()
def strategy_standings(request: Request) -> Response:
    """The promoted strategies, by what they gained in the newest outcomes that the caller may see."""
    chosen = EvidenceFilter(request.GET, Evidence.objects.visible_to(request.user).counted())
    if not chosen.is_valid():
        raise translate_validation(chosen.errors)
    rows = strategy_standings_of(chosen.qs, request.user)
    return Response(serializers.StrategyStandingSerializer(rows, many=True).data)


@extend_schema(responses=serializers.QueueSerializer(many=True))
@api_view()
def queue_list(request: Request) -> Response:
    """A queue for each device model and each LLM."""
    return Response(serializers.QueueSerializer(queues(), many=True).data)


@extend_schema(responses=serializers.AttentionSerializer)
@api_view()
def attention(request: Request) -> Response:
    """What the home page asks the caller to look at."""
    return Response(serializers.AttentionSerializer(attention_of(request.user)).data)


class BoardsFilter(BoardFilter):
    task = filters.NumberFilter("revision__task")


class Boards(Rows):
    """A leaderboard for each task revision, device model and software stack. One by itself comes with its ranking."""

    queryset = Board.objects.prefetch_related(with_task(), "device", "holder")
    serializer_class = BoardSerializer
    detail_serializer_class = RankingSerializer
    filterset_class = BoardsFilter

    @extend_schema(request=None, responses={201: serializers.RunSerializer(many=True)}, filters=False)
    @action(["post"], detail=True, pagination_class=None)
    def measure(self, request: Request, pk: int) -> Response:
        """Queue its kernels to be measured again, on the stack that the device runs now."""
        runs = measure_again([self.get_object()], request.user)
        return Response(serializers.RunSerializer(runs, many=True).data, status=201)

    @extend_schema(
        operation_id="boards_measure_outdated",
        request=None,
        responses={201: serializers.QueuedSerializer},
        filters=True,
    )
    @action(["post"], detail=False, url_path="measure", pagination_class=None)
    def measure_all(self, request: Request) -> Response:
        """Measure again the boards of an old stack that pass the filters, 200 boards at a time."""
        runs, left = measure_outdated(self.filter_queryset(self.get_queryset()), request.user)
        return Response({"runs": [run.pk for run in runs], "boards_left": left}, status=201)


class StrategyFilter(filters.FilterSet):
    q = filters.CharFilter("current__title", "icontains")
    direction = filters.CharFilter("direction__slug")

    class Meta:
        model = Strategy
        fields = ["has_recipe"]


class Strategies(Rows):
    """The promoted strategies of the memory."""

    queryset = Strategy.objects.none()
    serializer_class = serializers.StrategySerializer
    detail_serializer_class = serializers.StrategyTextSerializer
    filterset_class = StrategyFilter
    lookup_field = lookup_value_converter = "slug"

    def get_queryset(self) -> QuerySet:
        if getattr(self, "swagger_fake_view", False):
            return self.queryset
        promoted = Strategy.objects.promoted_for(self.request.user).select_related("current")
        return promoted.defer("vector", "current__meaning", "current__recipe")


class Workers(Rows):
    """The workers that are online."""

    queryset = Worker.objects.online()
    serializer_class = serializers.WorkerSerializer
