from typing import Any

from django.conf import settings
from django.core.exceptions import RequestDataTooBig, ValidationError
from rest_framework import exceptions, serializers
from rest_framework.response import Response
from rest_framework.views import exception_handler

from apps.optimizer.models import RunError


def handle(error: Exception, context: dict[str, Any]) -> Response | None:
    """The refusals of models and forms are the caller's fault, not the hub's."""
    if isinstance(error, RunError):
        return Response({"detail": str(error)}, status=409)
    if isinstance(error, RequestDataTooBig):
        return Response({"detail": f"A request may have {settings.DATA_UPLOAD_MAX_MEMORY_SIZE:,} bytes."}, status=413)
    if isinstance(error, ValidationError):
        error = exceptions.ValidationError(serializers.as_serializer_error(error))
    return exception_handler(error, context)
