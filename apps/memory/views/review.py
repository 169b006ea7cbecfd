from typing import Any

from django.db.models import Q
from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, render

from apps.accounts.access import Request
from apps.accounts.models import Role, User
from apps.accounts.paging import page_of
from apps.benchmarks.models import Kernel
from apps.memory import meaning, reports, scoring
from apps.memory.content import storable
from apps.memory.models import Annotation, Direction, Event, Evidence, Revision, State, Strategy
from apps.memory.models.review import SUBJECTS
from apps.memory.views.actions import Actions, Verbs, chosen


def queue(request: Request) -> HttpResponse:
    state = State.CHANGES_REQUESTED if "sent-back" in request.GET else State.PROPOSED
    revisions = Revision.objects.visible_to(request.user).filter(state=state).defer("meaning", "example", "recipe")
    guidance = Annotation.objects.visible_to(request.user).filter(state=state)
    context = {
        "sent_back": state == State.CHANGES_REQUESTED,
        "page": page_of(request, revisions.select_related("strategy__direction", "author", "team").order_by("id")),
        "guidance": guidance.select_related("author", "team", *SUBJECTS)[:100],
    }
    return render(request, "memory/queue.html", context)


def audit(request: Request) -> HttpResponse:
    page = page_of(request, Event.objects.visible_to(request.user).described(), 50)
    return render(request, "memory/audit.html", {"page": page})


def strategy(request: Request, slug: str) -> HttpResponse:
    face = get_object_or_404(Strategy, slug=slug).face(request.user)
    if not face:
        raise Http404
    return render(request, "memory/revision.html", _context(request, face, Actions(request)))


def revision(request: Request, pk: int) -> HttpResponse:
    """Forms post here and never to the strategy, so that a decision binds to the very revision that was read."""
    item = get_object_or_404(Revision.objects.visible_to(request.user), pk=pk)
    actions = Actions(request, _verbs(request, item), annotating=item)
    return actions.perform() or render(request, "memory/revision.html", _context(request, item, actions))


def similar(request: Request, pk: int) -> HttpResponse:
    item = get_object_or_404(Revision.objects.visible_to(request.user), pk=pk)
    context: dict[str, Any] = {"item": item, "may_merge": not item.strategy.merged_into_id}
    try:
        context["matches"] = meaning.similar(item, request.user)
    except meaning.Unavailable as error:
        context["trouble"] = error
    return render(request, "memory/revision.html#similar", context)


def _verbs(request: Request, item: Revision) -> Verbs:
    user, comment = request.user, request.POST.get("comment", "")

    def merge() -> Revision | Strategy:
        target: Strategy = chosen(Strategy.objects.promoted_for(user), request.POST.get("target"))
        return item.strategy.merge_into(target, user) or target

    def refile() -> Revision:
        item.strategy.refile(get_object_or_404(Direction, slug=storable(request.POST.get("direction", ""))), user)
        return item

    return {
        "refile": (Role.REVIEWER, refile),
        "promote": (Role.REVIEWER, lambda: item.promote(user, comment)),
        "request_changes": (Role.REVIEWER, lambda: item.request_changes(user, comment)),
        "reject": (Role.REVIEWER, lambda: item.reject(user, comment)),
        "retire": (Role.REVIEWER, lambda: item.strategy.retire(user, comment)),
        "restore": (Role.REVIEWER, lambda: item.restore(user, comment)),
        "merge": (Role.REVIEWER, merge),
        "release": (Role.ENGINEER, lambda: item.release(user)),
    }


def _context(request: Request, item: Revision, actions: Actions) -> dict[str, Any]:
    user, owner = request.user, item.strategy
    revisions = list(owner.revisions.visible_to(user).select_related("author").defer("meaning"))
    about = Q(revision__strategy=owner) | Q(annotation__revision__strategy=owner)
    return {
        "item": item,
        "strategy": owner,
        "actions": actions,
        "revisions": revisions,
        "directions": Direction.objects.all(),
        "before": next(
            (other for pk in (item.base_id, item.replaces_id) for other in revisions if other.pk == pk), None
        ),
        "merged_into": Strategy.objects.visible_to(user).filter(pk=owner.merged_into_id or 0).first(),
        "may_promote": item.is_open and item.may_be_promoted_by(user),
        "kernel": Kernel.objects.visible_to(user).filter(pk=item.kernel_id or 0).first(),
        "annotations": Annotation.objects.with_heir()
        .filter(Q(revision__strategy=owner) | Q(heir=owner.pk))
        .shown_to(user),
        "events": Event.objects.visible_to(user).filter(about).described()[:30],
        **_record(item, user),
    }


def _record(item: Revision, user: User) -> dict[str, Any]:
    cited = list(item.cited.values_list("pk", flat=True))
    evidence = Evidence.objects.visible_to(user).filter(Q(strategy=item.strategy_id) | Q(pk__in=cited))
    experience = reports.latest(evidence.counted())
    return {
        "devices": reports.by_device(evidence.counted(), experience),
        "value": scoring.value(item.prior, experience.total),
        "turned_bad": item.strategy_id in reports.turned_bad(experience),
        "evidence": evidence.described()[:10],
    }
