from typing import Any

import django_filters as filters
from django import forms
from django.db import transaction
from django.forms.fields import InvalidJSONInput
from django.utils.safestring import SafeString

from apps.accounts.models import User
from apps.benchmarks import filters as shared
from apps.benchmarks.forms import EDITOR, SourceField
from apps.benchmarks.judge import source as sources
from apps.benchmarks.models import Device, Kernel, TaskRevision
from apps.optimizer.limits import MAX_REGIONS
from apps.optimizer.models import Draft, Kind, LanguageModel, Run, Status, Worker, Writer
from apps.optimizer.models.providers import offered_models
from apps.optimizer.models.runs import LANGUAGES
from apps.optimizer.overview import default_device

LANGUAGE_NAMES = {"cuda": "CUDA", "triton": "Triton", "cpp": "C++", "extension": "Torch extension"}
LANGUAGE_MODEL_FIELDS = [
    "name",
    "model",
    "base_url",
    "key_variable",
    "input_price",
    "output_price",
    "options",
    "context",
    "timeout",
]
MAY_HOLD_A_KEY = ("base_url", "key_variable")
NO_WORKER = SafeString("No worker is online. A run waits until <code>kernelhub worker</code> serves its device.")


class DevicesField(forms.ModelMultipleChoiceField):
    def __init__(self) -> None:
        missing = {"required": "Choose at least one device."}
        super().__init__(Device.objects.all(), widget=forms.CheckboxSelectMultiple, error_messages=missing)
        self.online = set(Worker.objects.serving().shared().values_list("device", flat=True))
        self.known = list(Device.objects.all())
        self.initial = [default_device()] if self.known else []
        if not any(device.pk in self.online for device in self.known):
            self.help_text = NO_WORKER

    def label_from_instance(self, obj: Any) -> str:
        return f"{obj}" if obj.pk in self.online else f"{obj} (no worker online)"


class RunForm(forms.ModelForm):
    writer = forms.ChoiceField(label="After the recipes")
    regions = forms.IntegerField(
        label="Parts of a model",
        min_value=0,
        max_value=MAX_REGIONS,
        required=False,
        help_text="The most to optimize apart.",
    )

    class Meta:
        model = Run
        fields = [
            "language",
            "max_steps",
            "max_tokens",
            "max_cost",
            "max_seconds",
            "policy",
            "candidates",
            "regions",
            "hint",
        ]
        labels = {
            "max_steps": "Steps",
            "max_tokens": "Tokens",
            "max_cost": "Dollars",
            "max_seconds": "Seconds",
            "candidates": "Kernels a reply",
        }
        help_texts = {"hint": "Goes into every prompt.", "max_cost": "", "candidates": ""}
        widgets = {
            "hint": forms.Textarea({"rows": 2}),
            "max_tokens": forms.NumberInput({"placeholder": "No limit"}),
            "max_cost": forms.NumberInput({"placeholder": "No limit"}),
            "max_seconds": forms.NumberInput({"placeholder": "No limit"}),
        }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["devices"] = devices = DevicesField()
        spoken = dict.fromkeys(language for device in devices.known for language in LANGUAGES[device.kind])
        languages = [("", "The device's own"), *((language.value, LANGUAGE_NAMES[language]) for language in spoken)]
        self.fields["language"] = forms.ChoiceField(choices=languages, required=False)
        models = offered_models()
        self.fields["writer"].choices = [  # type: ignore[attr-defined]
            *((f"{Writer.LLM}:{model}", model) for model in models),
            (f"{Writer.LLM}:", "Stop: recipes alone"),
            (f"{Writer.AGENT}:", "I answer the prompts"),
        ]
        if not models:
            self.fields["writer"].help_text = "No LLM is configured on this hub."

    @transaction.atomic
    def start(
        self, revisions: list[TaskRevision], author: User, *, preflight: bool = False, start: Kernel | None = None
    ) -> list[Run]:
        """A run for each task and device. Raises RunError."""
        options: dict[str, Any] = self.cleaned_data | {"incumbent": start, "regions": self.cleaned_data["regions"] or 0}
        pairs = [(revision, device) for revision in revisions for device in options["devices"]]
        if preflight:
            return [Run.objects.preflight(*pair, author=author) for pair in pairs]
        del options["devices"]
        options["writer"], _, options["model"] = options["writer"].partition(":")
        return [Run.objects.start(*pair, author=author, **options) for pair in pairs]


class KernelForm(forms.Form):
    source = SourceField(
        sources.check_kernel, label="Kernel", help_text=SafeString("A file that defines <code>ModelNew</code>.")
    )

    incumbent = forms.BooleanField(
        required=False,
        label="It is in production today",
        help_text="Later runs start from it, and their winners are timed against it.",
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["devices"] = DevicesField()

    @transaction.atomic
    def submit(self, revision: TaskRevision, parent: Kernel | None, author: User) -> list[Run]:
        kernel = revision.add_kernel(self.cleaned_data["source"], parent=parent, author=author)
        if self.cleaned_data["incumbent"]:
            kernel.revision.task.require_manager(author)
            kernel.revision.set_incumbent(kernel)
        return [Run.objects.submit(kernel, device, author=author) for device in self.cleaned_data["devices"]]


class DraftForm(forms.ModelForm):
    model = forms.ChoiceField()

    class Meta:
        model = Draft
        fields = ["description", "model", "device"]
        labels = {"device": "Check it on"}
        widgets = {"description": forms.Textarea({"rows": 6, "autofocus": True})}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial["device"] = default_device()
        self.fields["model"].choices = [(name, name) for name in offered_models()]  # type: ignore[attr-defined]


class JsonTextField(forms.JSONField):
    def to_python(self, value: Any) -> Any:
        try:
            return super().to_python(value)
        except (ValueError, RecursionError):  # An endless number, or endless nesting.
            raise forms.ValidationError(self.error_messages["invalid"]) from None

    def bound_data(self, data: Any, initial: Any) -> Any:
        """Shown again as it was typed. What it decodes to may be no text that a page can hold."""
        return InvalidJSONInput(data or "")


class LanguageModelForm(forms.ModelForm):
    class Meta:
        model = LanguageModel
        fields = LANGUAGE_MODEL_FIELDS
        field_classes = {"options": JsonTextField}
        widgets = {"options": forms.Textarea({"rows": 2})}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["name"].disabled = bool(self.instance.pk)  # Runs and queues go by it.

    def full_clean(self) -> None:
        """A key that was pasted where it does not belong is not sent back in the page."""
        super().full_clean()
        if self.is_bound:
            self.data = {
                name: value for name, value in self.data.items() if not (name in MAY_HOLD_A_KEY and name in self.errors)
            }


class HintForm(forms.Form):
    hint = forms.CharField(max_length=1000, widget=forms.Textarea({"rows": 2}), help_text="Goes into later prompts.")


class AnswerForm(forms.Form):
    reply = forms.CharField(
        strip=False,
        widget=forms.Textarea({**EDITOR, "rows": 14}),
        help_text="The whole kernel file, in a fenced code block.",
    )


class RunFilter(filters.FilterSet):
    q = shared.search("revision__task__name")
    status = filters.ChoiceFilter(choices=Status.choices, empty_label="Any status")
    kind = filters.ChoiceFilter(choices=Kind.choices, empty_label="Any kind")
    device = shared.device()
    author = filters.CharFilter(
        "author__username", label="Started by", widget=forms.TextInput({"placeholder": "Started by", "size": 12})
    )

    class Meta:
        model = Run
        fields: list[str] = []


class EvidenceFilter(filters.FilterSet):
    device = shared.device("situation__device")
