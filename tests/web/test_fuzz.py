"""schemathesis sends every operation of the schema requests that fit it, and requests that do not."""

import pytest
import schemathesis
from django.core import signals
from django.db import close_old_connections
from hypothesis import HealthCheck, given, settings
from schemathesis import GenerationMode
from schemathesis.specs.openapi.checks import response_schema_conformance

from apps.accounts.models import Scope
from apps.optimizer.models import Draft
from kernelhub.wsgi import application
from tests.web.world import bearer

EXAMPLES = 8
QUICK = {"derandomize": True, "database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}


@pytest.fixture
def schema(world):
    """Requests stay on the test's connection, as those of Django's own client do."""
    for signal in (signals.request_started, signals.request_finished):
        signal.disconnect(close_old_connections)
    yield schemathesis.openapi.from_wsgi("/api/schema/", application)
    for signal in (signals.request_started, signals.request_finished):
        signal.connect(close_old_connections)


def test_no_request_makes_the_api_fail_or_stray_from_its_schema(schema, world, admin):
    admin.teams.add(world.team)
    headers, answered = bearer(admin, Scope.ADMIN), set()
    rows = {"tasks": world.task, "runs": world.run, "kernels": world.kernel, "evaluations": world.evaluation}
    rows |= {"boards": world.board, "devices": world.device, "workers": world.worker, "teams": world.team}
    rows |= {"people": world.owner, "invitations": world.invitation, "models": world.model}
    rows |= {"drafts": Draft.objects.create(author=admin, description="Sort", device=world.device)}
    for result in schema.get_all_operations():
        operation = result.ok()
        cases = operation.as_strategy() | operation.as_strategy(generation_mode=GenerationMode.NEGATIVE)

        @settings(max_examples=EXAMPLES, **QUICK)
        @given(cases)
        def send(case):
            if "id" in (case.path_parameters or {}):
                case.path_parameters["id"] = rows[case.path.split("/")[3]].pk
            checks = [schemathesis.checks.not_a_server_error, response_schema_conformance]
            answered.add(case.call_and_validate(headers=headers, checks=checks).status_code)

        send()
    assert {200, 201, 400} <= answered
