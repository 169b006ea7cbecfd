from django.urls import path

from apps.optimizer.views import benches, drafts, exports, language_models, overview, runs, tasks

urlpatterns = [
    path("", overview.home, name="home"),
    path("workers/", overview.workers, name="workers"),
    path("models/", language_models.overview, name="models"),
    path("models/new/", language_models.edit, name="new_model"),
    path("models/<int:pk>/", language_models.edit, name="model"),
    path("models/<int:pk>/remove/", language_models.remove, name="remove_model"),
    path("leaderboards/by/<slug:by>/", overview.standings, name="standings"),
    path("leaderboards/strategies/", overview.strategies, name="strategy_standings"),
    path("leaderboards/measure/", overview.remeasure_all, name="remeasure_all"),
    path("leaderboards/<int:pk>/measure/", overview.remeasure, name="remeasure"),
    path("tasks/new/", tasks.new_task, name="new_task"),
    path("tasks/drafts/new/", drafts.new_draft, name="new_draft"),
    path("tasks/drafts/<int:pk>/", drafts.draft, name="draft"),
    path("tasks/drafts/<int:pk>/cancel/", drafts.cancel, name="cancel_draft"),
    path("tasks/<int:pk>/", tasks.task, name="task"),
    path("tasks/<int:pk>/r<int:number>/", tasks.task, name="revision"),
    path("tasks/<int:pk>/r<int:number>/submit/", tasks.new_kernel, name="new_kernel"),
    path("kernels/<int:pk>/edit/", tasks.edit_kernel, name="edit_kernel"),
    path("runs/", runs.runs, name="runs"),
    path("runs/benches/", benches.benches, name="benches"),
    path("runs/<int:pk>/bench/", benches.bench, name="bench"),
    path("runs/<int:pk>/", runs.run, name="run"),
    path("runs/<int:pk>/steps/<int:number>/", runs.step, name="step"),
    path("runs/<int:pk>/cancel/", runs.cancel, name="cancel_run"),
    path("runs/<int:pk>/resume/", runs.resume, name="resume_run"),
    path("runs/<int:pk>/export/", exports.export, name="export_run"),
    path("runs/<int:pk>/wheel/", exports.download, name="download_wheel"),
    path("runs/<int:pk>/hint/", runs.hint, name="hint_run"),
]
