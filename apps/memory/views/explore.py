from typing import Any

from django.db.models import Count, QuerySet
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, render

from apps.accounts.access import Request
from apps.accounts.paging import page_of
from apps.benchmarks.judge.verdict import Outcome
from apps.benchmarks.models import Evaluation, Task
from apps.memory import meaning, reports, scoring
from apps.memory.advice import advise
from apps.memory.forms import SearchForm
from apps.memory.models import Direction, Evidence, Revision, State, Strategy, Transition, audience
from apps.memory.retrieval import Experience
from apps.memory.scoring import Tally
from apps.memory.situation import Situation
from apps.memory.views.actions import Actions, chosen

OFFERED_TASKS = 500


def _valued(item: Direction | Transition | Strategy, tally: Tally) -> dict[str, Any]:
    return {"item": item, "value": scoring.value(item.prior, tally), "outcomes": round(tally.weight)}


def _edge(transition: Transition, experience: Experience) -> dict[str, Any]:
    return _valued(transition, experience.transitions[transition.source_id, transition.target_id])


def overview(request: Request) -> HttpResponse:
    experience = reports.latest(Evidence.objects.counted().visible_to(request.user))
    in_use = Strategy.objects.promoted_for(request.user)
    counts = dict(in_use.values_list("direction").annotate(Count("pk")))
    edges = {(item.source_id, item.target_id): _edge(item, experience) for item in Transition.objects.all()}
    directions = list(Direction.objects.all())
    rows = [
        _valued(source, experience.directions[source.slug])
        | {"strategies": counts.get(source.slug, 0), "cells": [edges.get((source.slug, to.slug)) for to in directions]}
        for source in directions
    ]
    flagged = in_use.filter(pk__in=reports.turned_bad(experience)).select_related("current")
    context = {"rows": rows, "flagged": flagged, "outcomes": len(experience.outcomes), "limit": reports.LATEST}
    return render(request, "memory/overview.html", context)


def direction(request: Request, slug: str) -> HttpResponse:
    item = get_object_or_404(Direction, slug=slug)
    evidence = item.evidence.visible_to(request.user)
    experience = reports.latest(evidence.counted())
    strategies = item.strategies.promoted_for(request.user)
    rows = [_valued(strategy, experience.strategies[strategy.pk]) for strategy in strategies.only("prior", "direction")]
    page = page_of(request, sorted(rows, key=lambda row: (-row["value"], row["item"].pk)))
    shown = strategies.select_related("current", "team").in_bulk([row["item"].pk for row in page])
    context = {
        "item": item,
        "page": page,
        "strategies": [row | {"item": shown[row["item"].pk]} for row in page if row["item"].pk in shown],
        "flagged": reports.turned_bad(experience),
        "inward": [_edge(edge, experience) for edge in item.inward.select_related("source")],
        "devices": reports.by_device(evidence.counted(), experience),
        "evidence": evidence.described()[:10],
    }
    return render(request, "memory/direction.html", context)


def transition(request: Request, source: str, target: str) -> HttpResponse:
    item = get_object_or_404(Transition.objects.select_related("source", "target"), source=source, target=target)
    actions = Actions(request, annotating=item)
    if response := actions.perform():
        return response
    evidence = Evidence.objects.visible_to(request.user).filter(previous=source, direction=target)
    experience = reports.latest(evidence.counted())
    context = {
        **_edge(item, experience),
        "actions": actions,
        "annotations": item.annotations.shown_to(request.user),
        "devices": reports.by_device(evidence.counted(), experience),
        "evidence": evidence.described()[:10],
    }
    return render(request, "memory/transition.html", context)


def search(request: Request) -> HttpResponse:
    form = SearchForm(request.GET)
    asked = form.cleaned_data if form.is_valid() else {}
    revisions = meaning.searchable(request.user)
    if asked.get("shelf"):
        retired = Revision.objects.visible_to(request.user).filter(strategy__retired=True)
        newest = retired.filter(state__in=[State.PROMOTED, State.MERGED]).order_by("strategy", "-number")
        revisions = retired.filter(pk__in=newest.distinct("strategy")).select_related("strategy__direction")
    context: dict[str, Any] = {"form": form}
    if text := asked.get("q"):
        context |= _found(revisions, text)
    else:
        page = page_of(request, revisions.defer("meaning").order_by("strategy__direction", "title", "pk"))
        context |= {"page": page, "results": page}
    return render(request, "memory/search.html#results" if request.htmx else "memory/search.html", context)


def _found(revisions: QuerySet[Revision], text: str) -> dict[str, Any]:
    named = meaning.naming(revisions, text)
    try:
        near = [match.revision for match in meaning.search(revisions, text) if match.revision not in named]
    except meaning.Unavailable as error:
        return {"results": named, "trouble": error}
    return {"results": named + near, "unread": revisions.filter(meaning=None).count()}


def advice(request: Request) -> HttpResponse:
    tasks = Task.objects.visible_to(request.user)
    measured = Evaluation.objects.filter(kernel=None, verdict=Outcome.CORRECT, disqualified_at=None)
    directions = list(Direction.objects.all())
    after = next((item.slug for item in directions if item.slug == request.GET.get("after")), "")
    task = chosen(tasks, request.GET["task"]) if request.GET.get("task") else None
    answers = []
    if task:
        references = measured.filter(revision=task.revisions.first()).select_related("device", "revision")
        for reference in references.order_by("device_id", "-id").distinct("device_id"):
            situation = Situation.at(reference)
            history = [(after, 0.0)] if after else []
            answers.append((reference, situation, advise(situation, history, team=audience(task), task=task)))
    offered = list(tasks[:OFFERED_TASKS])
    offered += [task] if task and task not in offered else []
    context = {"tasks": offered, "task": task, "directions": directions, "after": after, "answers": answers}
    return render(request, "memory/advise.html", context)
