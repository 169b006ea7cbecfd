from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from django import forms
from django.core.files.uploadedfile import UploadedFile
from django.db import transaction

from apps.accounts.models import Team, User
from apps.benchmarks import text
from apps.benchmarks.judge import source as sources
from apps.benchmarks.judge.verdict import Mode, Precision
from apps.benchmarks.models import Task, TaskRevision, Visibility

EDITOR = {"class": "editor", "rows": 26, "spellcheck": "false", "autocapitalize": "off", "wrap": "off"}


def checked(source: str, check: Callable[[str], None]) -> str:
    """Pasted source, once `check` has passed it. Pages and the API both validate with this."""
    source = text.pasted(source)
    try:
        check(source)
    except sources.SourceError as error:
        raise forms.ValidationError(str(error)) from error
    return source


def check_ownership(user: User, team: Team | None, visibility: str) -> None:
    if visibility == Visibility.TEAM and not team:
        raise forms.ValidationError({"team": "A task that only its team may see needs a team."})
    if visibility == Visibility.TEAM and team and team not in user.teams.all():
        raise forms.ValidationError({"team": "Only a member of the team can hide a task from everyone else."})


class SourceField(forms.CharField):
    def __init__(self, check: Callable[[str], None], **kwargs: Any) -> None:
        super().__init__(strip=False, widget=forms.Textarea(EDITOR), **kwargs)
        self.check = check

    def clean(self, value: str | None) -> str:
        source = super().clean(value if value and value.strip() else "")
        return source and checked(source, self.check)


class FilesInput(forms.FileInput):
    allow_multiple_selected = True


class TaskFilesField(forms.Field):
    """Cleans to (name, source) pairs, and names every file that cannot be a task."""

    widget = FilesInput({"accept": ".py"})

    def clean(self, value: list[UploadedFile] | None) -> list[tuple[str, str]]:
        tasks, errors = [], []
        for file in value or []:
            try:
                if (file.size or 0) > sources.MAX_SOURCE_BYTES:
                    raise sources.SourceError(f"The file is larger than {sources.MAX_SOURCE_BYTES:,} bytes.")
                source = sources.decode(file.read())
                sources.check_task(source)
            except sources.SourceError as error:
                errors.append(f"{file.name}: {error}")
            else:
                tasks.append((PurePath(file.name or "").stem[:200], source))
        if errors:
            raise forms.ValidationError(errors)
        return tasks


class RevisionForm(forms.Form):
    source = SourceField(sources.check_task, label="Task")
    precision = forms.ChoiceField(
        choices=[(item.value, item.capitalize()) for item in Precision],
        initial=Precision.STANDARD.value,
        help_text="How much error the judge allows.",
    )
    mode = forms.ChoiceField(
        choices=[(item.value, item.capitalize()) for item in Mode],
        initial=Mode.EVAL.value,
        help_text="How layers such as batch norm behave.",
    )
    gradients = forms.BooleanField(required=False, label="Check and time the backward pass too")

    def revise(self, task: Task, author: User, source: str = "") -> TaskRevision:
        options = {name: self.cleaned_data[name] for name in ("precision", "mode", "gradients")}
        return task.revise(source or self.cleaned_data["source"], author=author, **options)


class TaskForm(forms.Form):
    name = forms.CharField(max_length=200)
    suite = forms.CharField(max_length=200, required=False, help_text="Groups tasks in lists and standings.")
    team = forms.ModelChoiceField(Team.objects.none(), required=False, empty_label="No team")
    visibility = forms.ChoiceField(
        label="Visible to",
        choices=[(Visibility.ORGANIZATION.value, "The whole organization"), (Visibility.TEAM.value, "Its team alone")],
    )

    def __init__(self, *args: Any, user: User, task: Task | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.user = user
        self.fields["team"].queryset = Task.teams_for(user, task)  # type: ignore[attr-defined]
        if task:
            self.initial.update({name: getattr(task, name) for name in TaskForm.base_fields})

    def clean(self) -> None:
        if "team" in self.cleaned_data and "visibility" in self.cleaned_data:
            check_ownership(self.user, self.cleaned_data["team"], self.cleaned_data["visibility"])

    def save(self, task: Task, name: str = "") -> Task:
        for field in TaskForm.base_fields:
            setattr(task, field, self.cleaned_data[field])
        task.name = name or task.name
        task.save()
        return task


class NewTasksForm(TaskForm, RevisionForm):
    """One pasted task, or a task for each uploaded file."""

    name = forms.CharField(
        max_length=200, required=False, help_text="If empty: the file's name, or the first line of its docstring."
    )
    source = SourceField(sources.check_task, label="Task", required=False)
    uploads = TaskFilesField(label="Or upload files", required=False, help_text="Each file becomes a task.")

    def clean(self) -> None:
        super().clean()
        if self.has_error("source") or self.has_error("uploads"):
            return
        if bool(self.cleaned_data["source"]) == bool(self.cleaned_data["uploads"]):
            both = "The editor holds a task too. Empty it, or leave out the files."
            self.add_error("source", both if self.cleaned_data["uploads"] else "Paste a task, or upload files.")

    @transaction.atomic
    def create(self) -> list[TaskRevision]:
        data = self.cleaned_data
        named = data["uploads"] or [(text.title(data["source"]), data["source"])]
        given = data["name"] if len(named) == 1 else ""
        return [
            self.revise(self.save(Task(author=self.user), given or name or "Untitled task"), self.user, source)
            for name, source in named
        ]


class DisqualifyForm(forms.Form):
    reason = forms.CharField(
        max_length=2000, widget=forms.Textarea({"rows": 3}), help_text="Shown on the board, beside your name."
    )
