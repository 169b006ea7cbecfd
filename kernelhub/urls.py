from django.urls import include, path
from drf_spectacular import renderers
from drf_spectacular.views import SpectacularAPIView

from apps.optimizer import mcp
from kernelhub import monitoring

SCHEMA_FORMATS = [renderers.OpenApiJsonRenderer2, renderers.OpenApiJsonRenderer, renderers.OpenApiYamlRenderer]

handler500 = monitoring.failure

urlpatterns = [
    path("healthz", monitoring.healthz, name="healthz"),
    path("metrics", monitoring.metrics, name="metrics"),
    path("", include("apps.accounts.urls")),
    path("", include("apps.benchmarks.urls")),
    path("", include("apps.optimizer.urls")),
    path("memory/", include("apps.memory.urls")),
    path("api/schema/", SpectacularAPIView.as_view(renderer_classes=SCHEMA_FORMATS), name="schema"),
    path("api/v1/", include("apps.optimizer.api.urls")),
    path("mcp", mcp.server, name="mcp"),
]
