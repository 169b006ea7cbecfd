from django.urls import path

from apps.optimizer.views import exports, overview, runs, tasks

urlpatterns = [
    path("", overview.home, name="home"),
    path("workers/", overview.workers, name="workers"),
    path("leaderboards/by/<slug:by>/", overview.standings, name="standings"),
    path("leaderboards/strategies/", overview.strategies, name="strategy_standings"),
    path("leaderboards/measure/", overview.remeasure_all, name="remeasure_all"),
    path("leaderboards/<int:pk>/measure/", overview.remeasure, name="remeasure"),
    path("tasks/new/", tasks.new_task, name="new_task"),
    path("tasks/<int:pk>/", tasks.task, name="task"),
    path("tasks/<int:pk>/r<int:number>/", tasks.task, name="revision"),
    path("tasks/<int:pk>/r<int:number>/submit/", tasks.new_kernel, name="new_kernel"),
    path("kernels/<int:pk>/edit/", tasks.edit_kernel, name="edit_kernel"),
    path("runs/", runs.runs, name="runs"),
    path("runs/<int:pk>/", runs.run, name="run"),
    path("runs/<int:pk>/steps/<int:number>/", runs.step, name="step"),
    path("runs/<int:pk>/cancel/", runs.cancel, name="cancel_run"),
    path("runs/<int:pk>/resume/", runs.resume, name="resume_run"),
    path("runs/<int:pk>/export/", exports.export, name="export_run"),
    path("runs/<int:pk>/wheel/", exports.download, name="download_wheel"),
    path("runs/<int:pk>/hint/", runs.hint, name="hint_run"),
]
