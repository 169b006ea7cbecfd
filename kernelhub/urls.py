from django.contrib.auth.decorators import login_not_required
from django.db import OperationalError, connection
from django.http import HttpRequest, HttpResponse
from django.urls import include, path
from drf_spectacular import renderers
from drf_spectacular.views import SpectacularAPIView

from apps.optimizer import mcp

SCHEMA_FORMATS = [renderers.OpenApiJsonRenderer2, renderers.OpenApiJsonRenderer, renderers.OpenApiYamlRenderer]


@login_not_required
def healthz(request: HttpRequest) -> HttpResponse:
    try:
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1")
    except OperationalError:
        return HttpResponse("The database does not answer.", content_type="text/plain", status=503)
    return HttpResponse("ok", content_type="text/plain")


urlpatterns = [
    path("healthz", healthz, name="healthz"),
    path("", include("apps.accounts.urls")),
    path("", include("apps.benchmarks.urls")),
    path("", include("apps.optimizer.urls")),
    path("memory/", include("apps.memory.urls")),
    path("api/schema/", SpectacularAPIView.as_view(renderer_classes=SCHEMA_FORMATS), name="schema"),
    path("api/v1/", include("apps.optimizer.api.urls")),
    path("mcp", mcp.server, name="mcp"),
]
