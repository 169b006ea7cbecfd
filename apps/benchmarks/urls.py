from django.urls import path

from apps.benchmarks.views import boards, kernels, tasks

urlpatterns = [
    path("tasks/", tasks.tasks, name="tasks"),
    path("tasks/<int:pk>/settings/", tasks.task_settings, name="task_settings"),
    path("tasks/<int:pk>/revise/", tasks.revise, name="revise"),
    path("tasks/<int:pk>/r<int:number>/download/", tasks.download, name="download_task"),
    path("kernels/<int:pk>/", kernels.kernel, name="kernel"),
    path("kernels/<int:pk>/download/", kernels.download, name="download_kernel"),
    path("kernels/<int:pk>/compare/", kernels.compare, name="compare"),
    path("kernels/<int:pk>/incumbent/", kernels.incumbent, name="incumbent"),
    path("evaluations/<int:pk>/", kernels.evaluation, name="evaluation"),
    path("evaluations/<int:pk>/reinstate/", kernels.reinstate, name="reinstate"),
    path("leaderboards/", boards.boards, name="boards"),
    path("leaderboards/<int:pk>/", boards.board, name="board"),
]
