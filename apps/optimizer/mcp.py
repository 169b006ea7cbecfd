"""Tools for coding agents. Where the REST API has an operation, a tool calls it, so that both check the same."""

import io
from importlib.metadata import version
from typing import Annotated, Any, Literal

import msgspec
from django.core.handlers.wsgi import WSGIRequest
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import resolve
from django_mcpz.server import MCPServer, ToolError
from msgspec import Meta, Struct
from rest_framework.exceptions import AuthenticationFailed

from apps.accounts.api import ScopedTokenAuthentication
from apps.accounts.models import Role
from apps.benchmarks.judge.verdict import Mode, Precision
from apps.benchmarks.models import Kernel
from apps.memory import content, meaning
from apps.memory.models import Direction, Strategy
from apps.memory.situation import Situation, predicates
from apps.optimizer.models.providers import offered_models

Id = Annotated[int, Meta(ge=1, le=2**63 - 1)]

INSTRUCTIONS = """\
KernelHub judges and times kernels for PyTorch modules. To optimize one yourself: submit_task, start_run, \
then poll get_run. Whenever it has a prompt, write the kernel that the prompt asks for and send it with answer_step."""


def _authenticate(request: HttpRequest) -> HttpResponse | None:
    try:
        found = ScopedTokenAuthentication().authenticate(request)
    except AuthenticationFailed:
        found = None
    if not found:
        refusal = {"detail": "Send a valid token as `Authorization: Bearer TOKEN`."}
        return JsonResponse(refusal, status=401, headers={"WWW-Authenticate": "Bearer"})
    request.user = found[0]
    return None


def _may_write(request: Any) -> bool:
    return bool(request.user.has_role(Role.ENGINEER))


def _api(request: HttpRequest, path: str, body: object = None) -> Any:
    data, path = b"" if body is None else msgspec.json.encode(body), f"/api/v1/{path}/"
    changes = {"REQUEST_METHOD": "POST" if data else "GET", "PATH_INFO": path, "QUERY_STRING": ""}
    payload = {"CONTENT_TYPE": "application/json", "CONTENT_LENGTH": len(data), "wsgi.input": io.BytesIO(data)}
    view, _, arguments = resolve(path)
    response = view(WSGIRequest(request.META | changes | payload | {"HTTP_ACCEPT": "application/json"}), **arguments)
    if response.status_code >= 400:
        raise ToolError(response.render().content.decode())
    return msgspec.json.decode(response.render().content)


server = MCPServer(name="kernelhub", version=version("kernelhub"), instructions=INSTRUCTIONS, auth=_authenticate)


class ById(Struct):
    id: Id


class NewTask(Struct, omit_defaults=True):
    name: str
    source: Annotated[str, Meta(description="A file that defines Model, get_inputs and get_init_inputs.")]
    precision: Precision = Precision.STANDARD
    mode: Mode = Mode.EVAL
    team: Id | None = None
    visibility: Literal["organization", "team"] = "organization"


class NewRun(Struct, omit_defaults=True):
    task: Id
    writer: Annotated[Literal["agent", "llm"], Meta(description="agent: you answer the prompts. llm: the hub's does.")]
    device: Id | None = None
    max_steps: int = 6
    recipes: bool = True
    hint: str = ""
    regions: Annotated[int, Meta(description="For a whole model: how many of its parts to optimize apart.")] = 0
    model: Annotated[str | None, Meta(description="For llm: one of describe_hub's models.")] = None
    incumbent: Annotated[Id | None, Meta(description="A kernel to continue from.")] = None


class Answer(Struct):
    run: Id
    number: Annotated[int, Meta(description="The run's awaited_step.")]
    reply: str


class NewKernel(Struct, omit_defaults=True):
    task: Id
    source: Annotated[str, Meta(description="A file that defines ModelNew.")]
    device: Id | None = None


class Query(Struct):
    text: Annotated[str, Meta(min_length=1, max_length=500)]


class Proposal(Struct):
    kernel: Annotated[Id, Meta(description="The judged kernel that shows the technique.")]
    direction: str
    title: str
    when: str
    steps: list[str]
    pitfalls: list[str] = []
    metric: str = ""


@server.tool(description="Who you are, your teams, and the hub's devices and LLMs.", read_only=True)
def describe_hub(request: HttpRequest) -> dict[str, Any]:
    return {"you": _api(request, "me"), "devices": _api(request, "devices")["results"], "models": offered_models()}


@server.tool(description="Add a PyTorch module to optimize.", permission=_may_write, idempotent=True)
def submit_task(request: HttpRequest, params: NewTask) -> Any:
    return _api(request, "tasks", params)


@server.tool(description="Start a search for a faster kernel. Recipes go first.", permission=_may_write)
def start_run(request: HttpRequest, params: NewRun) -> Any:
    return _api(request, "runs", params)


@server.tool(description="A run with its latest steps and, if it waits for you, the prompt.", read_only=True)
def get_run(request: HttpRequest, params: ById) -> Any:
    run = _api(request, f"runs/{params.id}")
    prompt = run["awaited_step"] and _api(request, f"runs/{params.id}/steps/{run['awaited_step']}")["prompt"]
    return run | {"steps": _api(request, f"runs/{params.id}/steps")["results"], "prompt": prompt}


@server.tool(description="Reply to the prompt that a run waits on.", permission=_may_write)
def answer_step(request: HttpRequest, params: Answer) -> Any:
    return _api(request, f"runs/{params.run}/answer", {"number": params.number, "reply": params.reply})


@server.tool(description="Stop a run, and keep what it found.", permission=_may_write, idempotent=True)
def cancel_run(request: HttpRequest, params: ById) -> Any:
    return _api(request, f"runs/{params.id}/cancel", {})


@server.tool(description="Have one kernel judged, confirmed and ranked. Gives a run to poll.", permission=_may_write)
def submit_kernel(request: HttpRequest, params: NewKernel) -> Any:
    return _api(request, "kernels", params)


@server.tool(description="A kernel's source.", read_only=True)
def get_kernel(request: HttpRequest, params: ById) -> Any:
    return _api(request, f"kernels/{params.id}")


@server.tool(description="The judge's whole verdict: errors, timing and profile.", read_only=True)
def get_evaluation(request: HttpRequest, params: ById) -> Any:
    return _api(request, f"evaluations/{params.id}")


@server.tool(description="Find reviewed optimization strategies, by their words and by meaning.", read_only=True)
def search_memory(request: Any, params: Query) -> dict[str, Any]:
    text, revisions = content.storable(params.text), meaning.searchable(request.user).filter(meaning.in_use())
    found, note = meaning.naming(revisions, text, limit=5), ""
    try:
        found += [match.revision for match in meaning.search(revisions, text, limit=5)]
    except meaning.Unavailable as error:
        note = str(error)
    strategies = [_api(request, f"strategies/{item.strategy.slug}") for item in dict.fromkeys(found)]
    return {"strategies": strategies, "note": note}


@server.tool(description="Propose a strategy. It reaches no run until a person promotes it.", permission=_may_write)
def propose_strategy(request: Any, params: Proposal) -> dict[str, str]:
    kernel = Kernel.objects.visible_to(request.user).filter(pk=params.kernel).first()
    passed = kernel.evaluations.filter(verdict="correct").last() if kernel else None
    directions = Direction.objects.in_bulk()
    if not passed:
        raise ToolError("There is no such kernel, or the judge has not passed it.")
    if params.direction not in directions:
        raise ToolError(f"The directions are: {', '.join(directions)}.")
    applies = predicates(Situation.at(passed))
    text = content.Content(params.title, params.when, params.steps, params.pitfalls, params.metric, applies=applies)
    try:
        revision = Strategy.objects.propose(directions[params.direction], text, author=request.user, kernel=kernel)
    except content.Refused as error:
        raise ToolError(str(error)) from error
    return {"state": revision.state, "url": request.build_absolute_uri(revision.get_absolute_url())}
