from django.db import models
from django.urls import reverse
from pgvector.django import HnswIndex, VectorField

from apps.memory import scoring, situation


class Direction(models.Model):
    """A coarse aim. Its text belongs to the shipped library; teams add to it with guidance on its transitions."""

    slug = models.SlugField(primary_key=True)
    title = models.CharField(max_length=200)
    summary = models.TextField()
    prior = models.FloatField()
    resource = models.CharField(max_length=16, help_text="It is masked while this resource is saturated.")
    fit = models.JSONField(help_text="From 0 to 1 for each bottleneck.")
    vector = VectorField(dimensions=situation.DIMENSIONS)
    shipped = models.CharField(max_length=64, help_text="The digest of the file that it was loaded from.")

    class Meta:
        ordering = ["slug"]
        indexes = [HnswIndex(name="direction_vector", fields=["vector"], opclasses=["vector_l2_ops"])]

    def __str__(self) -> str:
        return self.title

    def get_absolute_url(self) -> str:
        return reverse("memory:direction", args=[self.slug])

    def relocate(self) -> None:
        self.vector = scoring.drift(situation.fitting(self.fit), self.evidence.winning_vectors())
        self.save(update_fields=["vector"])


class Transition(models.Model):
    source = models.ForeignKey(Direction, models.CASCADE, related_name="onward")
    target = models.ForeignKey(Direction, models.CASCADE, related_name="inward")
    when = models.TextField()
    why = models.TextField()
    risk = models.TextField()
    prior = models.FloatField()

    class Meta:
        ordering = ["source_id", "target_id"]
        constraints = [models.UniqueConstraint(name="one_transition_per_pair", fields=["source", "target"])]

    def __str__(self) -> str:
        return f"{self.source} → {self.target}"

    def get_absolute_url(self) -> str:
        return reverse("memory:transition", args=[self.source_id, self.target_id])
