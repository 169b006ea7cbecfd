"""`kernelhub remote`: work on a hub elsewhere through its REST API. Needs no database and no device here."""

import json
import os
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from apps.benchmarks.judge.verdict import Mode, Precision
from kernelhub.commands import shared

POLL_SECONDS = 1.0
OUTAGE_SECONDS = 120.0

app = typer.Typer(help="Work on the hub at KERNELHUB_URL with the token in KERNELHUB_TOKEN.", no_args_is_help=True)

RunArgument = Annotated[int, typer.Argument(help="The number of a run.")]
WaitOption = Annotated[bool, typer.Option(help="Wait for the run to end.")]


@app.command()
def submit(
    task: Annotated[Path, typer.Argument(help="A file that defines Model and get_inputs.")],
    device: Annotated[str, typer.Option(help="cpu, cuda or a part of a device's name. By default a GPU.")] = "",
    team: Annotated[str, typer.Option(help="Show the task to this team alone.")] = "",
    steps: Annotated[int, typer.Option(min=0, help="The most LLM steps.")] = 6,
    model: Annotated[str, typer.Option(help="One of the hub's LLMs. By default its first.")] = "",
    precision: shared.PrecisionOption = Precision.STANDARD,
    mode: shared.ModeOption = Mode.EVAL,
    gradients: shared.GradientsOption = False,
    wait: WaitOption = True,
    as_json: shared.JsonOption = False,
) -> None:
    """Add a task and start a run on it."""
    content = {"source": shared.read_source(task), "precision": precision, "mode": mode, "gradients": gradients}
    owners = {"team": _team(team), "visibility": "team"} if team else {}
    place = {"device": _device(device)} if device else {}
    writer = {"model": model} if model else {}
    added = _call("POST", "tasks/", {"name": task.stem[:200], **content, **owners})
    run = _call("POST", "runs/", {"task": added["id"], "max_steps": steps, **place, **writer})
    typer.echo(f"Started {_address()}/runs/{run['id']}/", err=True)
    status(run["id"], wait, as_json)


@app.command()
def status(run: RunArgument, wait: WaitOption = False, as_json: shared.JsonOption = False) -> None:
    """Show where a run stands."""
    state, said = _call("GET", f"runs/{run}/"), ""
    while wait and state["status"] in ("queued", "running"):
        if (line := _summary(state)) != said:
            typer.echo(said := line, err=True)
        time.sleep(POLL_SECONDS)
        state = _call("GET", f"runs/{run}/", patience=OUTAGE_SECONDS)
    typer.echo(json.dumps(state) if as_json else "\n".join([_summary(state), *state["notes"]]))
    raise typer.Exit(shared.FAILED if state["status"] in ("failed", "cancelled") else 0)


@app.command()
def cancel(run: RunArgument) -> None:
    """Stop a run, and keep what it found."""
    typer.echo(_summary(_call("POST", f"runs/{run}/cancel/")))


@app.command()
def download(run: RunArgument, out: Annotated[Path, typer.Option(help="A new file for the kernel.")]) -> None:
    """Save the confirmed kernel of a run."""
    result = _call("GET", f"runs/{run}/")["result"]
    if not result or not result["kernel"]:
        shared.fail(f"run {run} has no confirmed kernel", shared.FAILED)
    if result["disqualified_at"]:
        shared.fail(f"the kernel of run {run} is disqualified: {result['disqualified_for']}", shared.FAILED)
    content = _request("GET", f"kernels/{result['kernel']}/download/").content
    try:
        with out.open("xb") as file:
            file.write(content)
    except OSError as error:
        shared.fail(f"cannot write {out}: {error.strerror}")


def _summary(run: dict[str, Any]) -> str:
    parts = [run["phase"] if run["status"] == "running" else run["status"], run["error"]]
    if run["lacks_worker"] and run["status"] in ("queued", "running"):
        parts.append("no worker for it is online")
    if (best := run["best"]) and best["kernel"]:
        standing = "disqualified" if best["disqualified_at"] else "confirmed" if best["confirmed"] else "unconfirmed"
        parts.append(f"{best['speedup']:.2f}× eager, {standing}")
    return f"run {run['id']}: {'; '.join(filter(None, parts))}"


def _team(name: str) -> int:
    teams = {team["name"]: team["id"] for team in _call("GET", "me/")["teams"]}
    return teams.get(name) or shared.fail(f"you are in no team {name!r}. Yours: {', '.join(teams) or 'none'}")


def _device(name: str) -> int:
    devices = _call("GET", "devices/?limit=200")["results"]
    wanted = name.lower()
    found = [device for device in devices if wanted in (device["kind"], device["name"].lower())]
    found = found or [device for device in devices if wanted in device["name"].lower()]
    if len(found) != 1:
        shared.fail(f"{name!r} must name one of the hub's devices: {', '.join(device['name'] for device in devices)}")
    return found[0]["id"]


def _address() -> str:
    return os.environ.get("KERNELHUB_URL", "").rstrip("/") or shared.fail("set KERNELHUB_URL to the hub's address")


def _call(method: str, path: str, body: object = None, *, patience: float = 0.0) -> Any:
    try:
        return _request(method, path, body, patience).json()
    except json.JSONDecodeError:
        shared.fail(f"{_address()} does not answer as a KernelHub does")


def _request(method: str, path: str, body: object = None, patience: float = 0.0) -> Any:
    """With `patience`, a hub that is restarting gets that many seconds to come back."""
    import httpx2

    token = os.environ.get("KERNELHUB_TOKEN", "").strip()
    if not (token.isascii() and token.replace("_", "").isalnum()):
        shared.fail(f"set KERNELHUB_TOKEN to a token from {_address()}/account/")
    url, deadline = f"{_address()}/api/v1/{path}", time.monotonic() + patience
    while True:
        try:
            response = httpx2.request(method, url, json=body, headers={"Authorization": f"Bearer {token}"}, timeout=60)
        except (httpx2.TransportError, httpx2.InvalidURL) as error:
            trouble = f"cannot reach {_address()}: {error}"
        else:
            if response.is_success:
                return response
            trouble = f"the hub answered {response.status_code} {response.reason_phrase}"
            if not response.is_server_error:
                explained = "json" in response.headers.get("Content-Type", "")
                shared.fail(f"{trouble}: {response.text}" if explained else f"{trouble} at {url}")
        if time.monotonic() >= deadline:
            shared.fail(trouble, shared.FAILED)
        time.sleep(POLL_SECONDS)
