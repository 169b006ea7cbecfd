from collections.abc import Iterable
from typing import Any, get_args

import msgspec
from django import forms

from apps.accounts.models import Team, User
from apps.benchmarks.judge.verdict import Bottleneck, Language
from apps.memory.content import Applies, Content, Dtype, Kind, Refused, Syntax, parse
from apps.memory.models import Direction, Revision
from apps.memory.models.review import MAX_TEXT
from apps.memory.operators import Family

LISTS = ("steps", "pitfalls")


def _any_of(values: Iterable[str], help_text: str = "") -> forms.Field:
    choices = [(str(value), str(value)) for value in values]
    return forms.MultipleChoiceField(
        choices=choices, required=False, widget=forms.CheckboxSelectMultiple, help_text=help_text
    )


def _area(rows: int, **attrs: str) -> forms.Textarea:
    return forms.Textarea({"rows": rows, **attrs})


def _code(rows: int, help_text: str) -> forms.Field:
    widget = _area(rows, spellcheck="false", **{"class": "editor"})
    return forms.CharField(required=False, strip=False, widget=widget, help_text=help_text)


class ContentForm(forms.Form):
    title = forms.CharField(max_length=200)
    when = forms.CharField(label="When it applies", widget=_area(3))
    steps = forms.CharField(widget=_area(6), help_text="One to a line.")
    pitfalls = forms.CharField(required=False, widget=_area(4), help_text="One to a line.")
    metric = forms.CharField(label="What it should move", required=False)
    example = _code(10, "A short fragment. It goes into prompts.")
    syntax = forms.ChoiceField(label="Language of the example", choices=[(item, item) for item in get_args(Syntax)])
    recipe = _code(3, "Optional code that applies the strategy without an LLM. It runs only in the sandbox.")
    prior = forms.FloatField(min_value=-1, max_value=1, help_text="Its gain before any evidence. 0.1 is about 1.1×.")
    devices = _any_of(get_args(Kind))
    languages = _any_of(Language, "Of the kernel that it improves on. A reference is pytorch.")
    operators = _any_of(Family)
    alongside = _any_of(Family, "For a strategy about two operators: the task must have one of these as well.")
    dtypes = _any_of(get_args(Dtype))
    bottlenecks = _any_of(Bottleneck)
    min_architecture = forms.IntegerField(required=False, min_value=0, help_text="80 for an A100, 90 for an H100.")
    min_launches = forms.IntegerField(required=False, min_value=0)
    min_registers = forms.IntegerField(required=False, min_value=0)
    max_bandwidth_share = forms.FloatField(required=False, min_value=0, max_value=1)
    max_compute_share = forms.FloatField(required=False, min_value=0, max_value=1)
    spills = forms.BooleanField(label="Only where registers spill", required=False)
    gradients = forms.BooleanField(label="Only where the backward pass is judged", required=False)

    content: Content

    @staticmethod
    def values(content: Content) -> dict[str, Any]:
        data = msgspec.to_builtins(content)
        return {**data, **data["applies"], **{name: "\n".join(data[name]) for name in LISTS}}

    def wording(self) -> list[forms.BoundField]:
        return [field for field in self if field.name not in Applies.__struct_fields__]

    def predicates(self) -> list[forms.BoundField]:
        return [self[name] for name in Applies.__struct_fields__]

    def clean(self) -> None:
        if self.errors:
            return
        data = {name: self.cleaned_data.get(name) for name in Content.__struct_fields__}
        data["applies"] = {name: self.cleaned_data[name] for name in Applies.__struct_fields__}
        data |= {name: [line for line in self.cleaned_data[name].splitlines() if line.strip()] for name in LISTS}
        try:
            self.content = parse(data)
        except Refused as error:
            raise forms.ValidationError(str(error)) from error


class ProposalForm(ContentForm):
    direction = forms.ModelChoiceField(Direction.objects.all())
    team = forms.ModelChoiceField(
        Team.objects.none(), label="Visible to", required=False, empty_label="The whole organization"
    )
    field_order = ["title", "direction", "team"]

    def __init__(self, user: User, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["team"].queryset = user.teams.all()  # type: ignore[attr-defined]


class EditForm(ContentForm):
    settled = forms.ModelChoiceField(Revision.objects.none(), required=False, widget=forms.HiddenInput)

    def __init__(self, user: User, revision: Revision, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["settled"].queryset = revision.strategy.revisions.visible_to(user)  # type: ignore[attr-defined]


class WinnerForm(forms.Form):
    title = forms.CharField(max_length=200)
    direction = forms.ModelChoiceField(Direction.objects.all())


class AnnotationForm(forms.Form):
    line = forms.IntegerField(required=False, min_value=1)
    text = forms.CharField(label="Annotation", max_length=MAX_TEXT, widget=_area(3))
    guidance = forms.BooleanField(label="Guidance: once a reviewer promotes it, it goes into prompts", required=False)


class SearchForm(forms.Form):
    q = forms.CharField(required=False, max_length=500)
    shelf = forms.ChoiceField(required=False, choices=[("", "In use or proposed"), ("retired", "Retired or merged")])
