"""A part that was cut from a model holds some of its source, so it is seen by no one who cannot see the model."""

from django.db.models import Q
from django.db.models.signals import pre_save
from django.dispatch import receiver

from apps.benchmarks.models import Task, Visibility


@receiver(pre_save, sender=Task)
def follow_the_whole(instance: Task, **_: object) -> None:
    """A part that its team has hidden from those who see the model stays hidden."""
    if not (before := instance.pk and Task.objects.filter(pk=instance.pk).values("team", "visibility").first()):
        return
    parts = Task.objects.filter(revisions__runs__whole__revision__task=instance).distinct()
    following = Q(**before) | Q(visibility=Visibility.ORGANIZATION)
    for part in parts.filter(following).exclude(team=instance.team, visibility=instance.visibility):
        part.team, part.visibility = instance.team, instance.visibility
        part.save()
