"""Keep the little that memory stores about tasks and evaluations true when they change. They know nothing of it."""

from django.db.models import Q
from django.db.models.signals import post_save
from django.dispatch import receiver

from apps.benchmarks.models import Evaluation, Task
from apps.memory.models import Annotation, Evidence, Revision, State, audience
from apps.memory.models.review import curating


@receiver(post_save, sender=Evaluation)
def follow_disqualification(instance: Evaluation, created: bool, **_: object) -> None:
    if not created:
        Evidence.objects.filter(Q(child=instance) | Q(parent=instance)).follow_rulings()


@receiver(post_save, sender=Task)
def follow_visibility(instance: Task, created: bool, **_: object) -> None:
    if created:
        return
    team = audience(instance)
    with curating():
        instance.evidence.all().relocate_holders()
        Annotation.objects.filter(kernel__revision__task=instance).update(team=team)
        if team:
            sources = Q(cited__task=instance) | Q(kernel__revision__task=instance)
            drawn = Revision.objects.filter(sources, team=None).exclude(state=State.PROMOTED)
            hidden = [revision.pk for revision in drawn.distinct() if not revision.was_released]
            Revision.objects.filter(pk__in=hidden).update(team=team)
            Annotation.objects.filter(revision__in=hidden).update(team=team)
