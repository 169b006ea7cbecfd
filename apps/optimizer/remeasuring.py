"""Queues a board's kernels to be measured again."""

from collections.abc import Iterable

from django.db import transaction
from django.db.models import Exists, OuterRef

from apps.accounts.models import User
from apps.benchmarks.models import Board
from apps.benchmarks.models.boards import BoardQuerySet
from apps.optimizer.models import Kind, Run

MAX_BOARDS_AT_ONCE = 200


@transaction.atomic
def measure_again(boards: Iterable[Board], author: User) -> list[Run]:
    """Queue the ranked kernels of these boards, except those that are already waiting."""
    pending = Run.objects.active().filter(kind=Kind.SUBMISSION)
    queued = set(pending.values_list("incumbent", "device"))
    runs = []
    for board in boards:
        for place in board.ranking():
            if (kernel := place.evaluation.kernel) and (kernel.pk, board.device_id) not in queued:
                queued.add((kernel.pk, board.device_id))
                runs.append(Run.objects.submit(kernel, board.device, author=author))
    return runs


def measure_outdated(boards: BoardQuerySet, author: User) -> tuple[list[Run], int]:
    """The runs that were queued, and how many outdated boards are left for another call."""
    pending = Run.objects.active().filter(incumbent=OuterRef("record__kernel"), device=OuterRef("device"))
    outdated = boards.outdated().exclude(Exists(pending))
    return measure_again(outdated.order_by("-set_at")[:MAX_BOARDS_AT_ONCE], author), outdated.count()
