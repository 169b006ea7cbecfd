"""A part that was cut from a model holds some of its source, so it is seen by the same people."""

from django.db.models.signals import post_save
from django.dispatch import receiver

from apps.benchmarks.models import Task


@receiver(post_save, sender=Task)
def follow_the_whole(instance: Task, created: bool, **_: object) -> None:
    parts = Task.objects.filter(revisions__runs__whole__revision__task=instance).distinct()
    for part in () if created else parts.exclude(team=instance.team, visibility=instance.visibility):
        part.team, part.visibility = instance.team, instance.visibility
        part.save()
