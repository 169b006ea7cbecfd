"""The filters of list pages, which the API shares."""

import django_filters as filters
from django import forms
from django.http import QueryDict

from apps.accounts.models import Team
from apps.benchmarks.judge.verdict import Precision
from apps.benchmarks.models import Board, Device, Task
from apps.benchmarks.models.boards import BoardQuerySet

PRECISIONS = [(item.value, item.capitalize()) for item in Precision]


def search(field: str) -> filters.CharFilter:
    box = forms.SearchInput({"placeholder": "Search by task name", "data-key": "/"})
    return filters.CharFilter(field, "icontains", label="Search", widget=box)


def suite(field: str) -> filters.CharFilter:
    return filters.CharFilter(field, label="Suite", widget=forms.TextInput({"placeholder": "Suite", "size": 12}))


def team(field: str) -> filters.ModelChoiceFilter:
    return filters.ModelChoiceFilter(field, label="Team", queryset=Team.objects.all(), empty_label="All teams")


def device(field: str = "device") -> filters.ModelChoiceFilter:
    return filters.ModelChoiceFilter(field, label="Device", queryset=Device.objects.all(), empty_label="All devices")


class TaskFilter(filters.FilterSet):
    q = search("name")
    suite = suite("suite")
    team = team("team")

    class Meta:
        model = Task
        fields: list[str] = []


class BoardFilter(filters.FilterSet):
    q = search("revision__task__name")
    suite = suite("revision__task__suite")
    team = team("revision__task__team")
    device = device()
    precision = filters.ChoiceFilter(
        "revision__precision", label="Precision", choices=PRECISIONS, empty_label="Any precision"
    )

    class Meta:
        model = Board
        fields: list[str] = []


class StandingsFilter(filters.FilterSet):
    """Speedups on different devices or at different precisions are never averaged together."""

    device = filters.ModelChoiceFilter(label="Device", queryset=Device.objects.all(), empty_label=None)
    precision = filters.ChoiceFilter("revision__precision", label="Precision", choices=PRECISIONS, empty_label=None)

    def __init__(self, data: QueryDict, boards: BoardQuerySet) -> None:
        first = Device.objects.filter(pk__in=Board.objects.values("device")).first()
        defaults = {"device": str(first.pk) if first else "", "precision": Precision.STANDARD.value}
        super().__init__({name: data.get(name) or value for name, value in defaults.items()}, boards)
