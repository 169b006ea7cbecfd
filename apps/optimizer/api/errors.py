from typing import Any

from django.core.exceptions import ValidationError
from rest_framework import exceptions, serializers
from rest_framework.response import Response
from rest_framework.views import exception_handler

from apps.optimizer.models import RunError


def handle(error: Exception, context: dict[str, Any]) -> Response | None:
    """The refusals of models and forms are the caller's fault, not the hub's."""
    if isinstance(error, RunError):
        return Response({"detail": str(error)}, status=409)
    if isinstance(error, ValidationError):
        error = exceptions.ValidationError(serializers.as_serializer_error(error))
    return exception_handler(error, context)
