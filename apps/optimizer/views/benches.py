"""A bench is the runs that `kernelhub bench` started with the same options on one device: the newest of each task."""

from collections import defaultdict

from django.db.models import Count, F, Max, Q
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, render

from apps.accounts.access import Request
from apps.accounts.paging import page_of
from apps.benchmarks.judge.verdict import Outcome
from apps.optimizer.models import Run, Writer
from apps.optimizer.reports import Figures, Score
from apps.optimizer.views.shared import listed


def benches(request: Request) -> HttpResponse:
    alike = ("idempotency_key", "device__name", "memory_mode", "model", "writer", "max_steps", "recipes")
    runs = Run.objects.visible_to(request.user).benched().values(*alike)
    rows = runs.annotate(run=Max("id"), at=Max("created_at"), tasks=Count("revision__task", distinct=True))
    return render(request, "optimizer/benches.html", {"page": page_of(request, rows.order_by("-run"), 50)})


def bench(request: Request, pk: int) -> HttpResponse:
    """The bench that this run belongs to."""
    visible = Run.objects.visible_to(request.user).benched()
    one = get_object_or_404(visible.select_related("device"), pk=pk)
    alike = visible.filter(idempotency_key=one.idempotency_key, device=one.device)
    newest = Run.objects.filter(pk__in=alike.values("revision__task").annotate(last=Max("id")).values("last"))
    steps = Count("steps", filter=~Q(steps__writer=Writer.SWEEP))
    runs = listed(newest.annotate(taken=steps, vetted=F("baseline__verdict")).order_by("revision__task"))
    suites, refused = defaultdict(list), []
    for run in runs:
        if run.vetted in (None, Outcome.CORRECT):  # type: ignore[attr-defined]
            suites[run.revision.task.suite].append((run, _score(run, run.taken)))  # type: ignore[attr-defined]
        else:
            refused.append(run)
    ended = {name: [score for run, score in rows if not run.is_active] for name, rows in sorted(suites.items())}
    figures = [(name, Figures.of(scores)) for name, scores in ended.items()]
    figures += [("All", Figures.of([score for scores in ended.values() for score in scores]))] * (len(ended) > 1)
    context = {"one": one, "figures": figures, "suites": sorted(suites.items()), "refused": refused}
    return render(request, "optimizer/bench.html", context)


def _score(run: Run, steps: int) -> Score:
    result = run.result if run.result and not run.result.disqualified_at else None
    ratios = (result.speedup, result.speedup_vs_compile, result.speedup_vs_tf32) if result else (None, None, None)
    return Score(*ratios, steps, run.tokens, run.seconds)
