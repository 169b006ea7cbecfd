from django.urls import path
from rest_framework.routers import SimpleRouter

from apps.benchmarks.api import views
from apps.optimizer.api import kernels, language_models, overview, people, runs

router = SimpleRouter(use_regex_path=False)
router.register("tasks", views.Tasks)
router.register("runs", runs.Runs)
router.register("kernels", kernels.Kernels)
router.register("evaluations", views.Evaluations)
router.register("boards", overview.Boards)
router.register("strategies", overview.Strategies)
router.register("devices", views.Devices)
router.register("workers", overview.Workers)
router.register("models", language_models.LanguageModels)
router.register("drafts", language_models.Drafts)
router.register("teams", people.Teams)
router.register("people", people.People)
router.register("invitations", people.Invitations)
router.register("tokens", people.Tokens)

app_name = "api"
urlpatterns = [
    path("me/", overview.me, name="me"),
    path("attention/", overview.attention, name="attention"),
    path("spending/", language_models.spending, name="spending"),
    path("queues/", overview.queue_list, name="queues"),
    path("standings/strategy/", overview.strategy_standings, name="strategy-standings"),
    path("standings/<slug:by>/", overview.standings, name="standings"),
    *router.urls,
]
