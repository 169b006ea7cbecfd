from typing import Self

from django.db import models, transaction
from django.urls import reverse

from apps.accounts.models import User
from apps.benchmarks.models import Device
from apps.optimizer.models.queue import Ticket, queue_name


class DraftStatus(models.TextChoices):
    WRITING = "writing"
    CHECKING = "checking"
    READY = "ready"
    FAILED = "failed"
    CANCELLED = "cancelled"


class DraftQuerySet(models.QuerySet["Draft"]):
    def visible_to(self, user: User) -> Self:
        return self.filter(author=user)

    @transaction.atomic
    def start(self, author: User, description: str, model: str, device: Device) -> "Draft":
        draft = self.create(author=author, description=description, model=model, device=device)
        draft.enqueue()
        return draft


class Draft(models.Model):
    """A reference that an LLM writes from a description. It is no task until its author submits it as one."""

    author = models.ForeignKey(User, models.CASCADE, related_name="drafts")
    description = models.TextField(max_length=8000, help_text="What to compute, with its sizes and dtypes.")
    model = models.CharField(max_length=200)
    device = models.ForeignKey(Device, models.CASCADE, related_name="+")
    status = models.CharField(max_length=12, choices=DraftStatus, default=DraftStatus.WRITING)
    source = models.TextField(blank=True)
    error = models.TextField(blank=True, help_text="Why the last try was of no use.")
    tries = models.PositiveSmallIntegerField(default=0)
    tokens = models.PositiveBigIntegerField(default=0)
    cost = models.DecimalField(max_digits=16, decimal_places=6, default=0, help_text="In dollars.")
    created_at = models.DateTimeField(auto_now_add=True)

    objects = DraftQuerySet.as_manager()

    class Meta:
        ordering = ["-id"]

    def __str__(self) -> str:
        return f"draft {self.pk}"

    def get_absolute_url(self) -> str:
        return reverse("draft", args=[self.pk])

    @property
    def is_active(self) -> bool:
        return self.status in (DraftStatus.WRITING, DraftStatus.CHECKING)

    @transaction.atomic
    def cancel(self) -> None:
        """A reply that is on its way is still stored and paid for."""
        self.refresh_from_db(from_queryset=Draft.objects.select_for_update())
        if self.is_active:
            self.status = DraftStatus.CANCELLED
            self.save(update_fields=["status"])
            Ticket.objects.waiting().filter(draft=self).delete()

    def enqueue(self) -> None:
        device = self.device if self.status == DraftStatus.CHECKING else None
        Ticket.objects.issue(queue_name(device, self.model), draft_id=self.pk)
