from typing import Any

import django_filters as filters
from django import forms
from django.db import transaction
from django.utils.safestring import SafeString

from apps.accounts.models import User
from apps.benchmarks import filters as shared
from apps.benchmarks.forms import EDITOR, SourceField
from apps.benchmarks.judge import source as sources
from apps.benchmarks.models import Device, Kernel, TaskRevision
from apps.optimizer.models import Kind, Run, Status, Worker, Writer
from apps.optimizer.models.providers import offered_models
from apps.optimizer.models.runs import LANGUAGES
from apps.optimizer.views.shared import default_device

LANGUAGE_NAMES = {"cuda": "CUDA", "triton": "Triton", "cpp": "C++", "extension": "Torch extension"}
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

    class Meta:
        model = Run
        fields = ["language", "max_steps", "max_tokens", "max_cost", "max_seconds", "policy", "candidates", "hint"]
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
    def start(self, revisions: list[TaskRevision], author: User, *, preflight: bool = False) -> list[Run]:
        """A run for each task and device. Raises RunError."""
        options = dict(self.cleaned_data)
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

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["devices"] = DevicesField()

    @transaction.atomic
    def submit(self, revision: TaskRevision, parent: Kernel | None, author: User) -> list[Run]:
        kernel = revision.add_kernel(self.cleaned_data["source"], parent=parent, author=author)
        return [Run.objects.submit(kernel, device, author=author) for device in self.cleaned_data["devices"]]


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
