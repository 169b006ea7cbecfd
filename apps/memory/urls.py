from django.urls import path

from apps.memory.views import annotations, editing, explore, review

app_name = "memory"

urlpatterns = [
    path("", explore.overview, name="overview"),
    path("directions/<slug:slug>/", explore.direction, name="direction"),
    path("directions/<slug:source>/<slug:target>/", explore.transition, name="transition"),
    path("advise/", explore.advice, name="advise"),
    path("strategies/", explore.search, name="search"),
    path("strategies/<slug:slug>/", review.strategy, name="strategy"),
    path("revisions/<int:pk>/", review.revision, name="revision"),
    path("revisions/<int:pk>/similar/", review.similar, name="similar"),
    path("revisions/<int:pk>/edit/", editing.edit, name="edit"),
    path("propose/", editing.propose, name="propose"),
    path("review/", review.queue, name="queue"),
    path("audit/", review.audit, name="audit"),
    path("annotations/<int:pk>/", annotations.annotation, name="annotation"),
    path("kernels/<int:pk>/", annotations.kernel, name="kernel"),
    path("kernels/<int:pk>/propose/", editing.winner, name="winner"),
]
