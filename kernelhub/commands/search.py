"""`kernelhub optimize`, `resume` and `bench`: runs that are followed from the command line."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from apps.benchmarks.judge import source as sources
from apps.benchmarks.judge.verdict import Language, Mode, Precision
from apps.memory.terms import Memory
from apps.optimizer.limits import MAX_CANDIDATES, MAX_HINT, MAX_REGIONS, MAX_STEPS
from apps.optimizer.policies import Policy
from kernelhub.commands import shared

if TYPE_CHECKING:
    from apps.optimizer.models import Run


def _dollars(amount: float | None) -> float | None:
    if amount is not None and not 0 <= amount <= 1e6:
        raise typer.BadParameter("must be from 0 to 1,000,000.")
    return amount


def _hint(text: str) -> str:
    if len(text) > MAX_HINT:
        raise typer.BadParameter(f"may have {MAX_HINT:,} characters, and has {len(text):,}.")
    return text


StepsOption = Annotated[int, typer.Option(min=0, max=MAX_STEPS, help="The most steps that an LLM or an agent writes.")]
MemoryOption = Annotated[Memory, typer.Option(help="How memory is used.")]
LanguageOption = Annotated[
    Language | None, typer.Option(help="What the writer is asked for. By default cuda on a GPU, cpp on a CPU.")
]
RecipesOption = Annotated[bool, typer.Option(help="Try recipes first.")]
TokensOption = Annotated[int | None, typer.Option(min=1, max=2**31 - 1, help="Start no step past this many tokens.")]
SecondsOption = Annotated[int | None, typer.Option(min=1, max=2**31 - 1, help="Start no step past this many seconds.")]
CostOption = Annotated[float | None, typer.Option(callback=_dollars, help="Start no step past this many dollars.")]
PolicyOption = Annotated[Policy, typer.Option(help="How the kernel to continue from is chosen.")]
CandidatesOption = Annotated[int, typer.Option(min=1, max=MAX_CANDIDATES, help="Kernels to ask for in each reply.")]
ModelOption = Annotated[str, typer.Option(help="A model that an admin has added. By default the environment's.")]
RegionsOption = Annotated[
    int, typer.Option(min=0, max=MAX_REGIONS, help="Optimize up to this many parts of a model apart.")
]
OutOption = Annotated[Path | None, typer.Option(dir_okay=False, help="Write the best kernel to this file.")]
AgentOption = Annotated[
    Path | None,
    typer.Option(file_okay=False, help="Ask no LLM: put each prompt in this folder, and wait there for its reply."),
]


def optimize(
    task: Annotated[Path, typer.Argument(help="A file that defines Model and get_inputs.")],
    steps: StepsOption = 6,
    out: OutOption = None,
    device: shared.DeviceOption = None,
    precision: shared.PrecisionOption = Precision.STANDARD,
    mode: shared.ModeOption = Mode.EVAL,
    gradients: shared.GradientsOption = False,
    memory: MemoryOption = Memory.HTAM,
    language: LanguageOption = None,
    recipes: RecipesOption = True,
    start: Annotated[Path | None, typer.Option("--from", help="A kernel file to continue from.")] = None,
    incumbent: Annotated[
        Path | None, typer.Option(help="The kernel in production: start from it, and beat it.")
    ] = None,
    hint: Annotated[str, typer.Option(callback=_hint, help="Text for every prompt.")] = "",
    max_tokens: TokensOption = None,
    max_seconds: SecondsOption = None,
    max_cost: CostOption = None,
    policy: PolicyOption = Policy.GREEDY,
    candidates: CandidatesOption = 1,
    agent: AgentOption = None,
    model: ModelOption = "",
    regions: RegionsOption = 0,
    as_json: shared.JsonOption = False,
) -> None:
    """Search for a faster kernel for one task."""
    from kernelhub import hub

    source = _read(task, sources.check_task)
    first, production = (_read(file, sources.check_kernel) if file else None for file in (start, incumbent))
    _check_out(out, {"the task": task, "the incumbent": incumbent})
    _make_folder(agent)
    with hub.opened():
        from kernelhub import following

        search = following.Search.among(locals())
        with following.crew(device, search, slots=1) as crew:
            revision = following.store(task, source, precision, mode, gradients)
            if production:
                revision.set_incumbent(revision.add_kernel(production))
            run = crew.start(revision, incumbent=revision.add_kernel(first) if first else None, hint=hint)
            crew.finish()
        _conclude(run, out, as_json)


def resume(
    number: Annotated[int, typer.Argument(min=1, max=2**63 - 1, metavar="RUN", help="The number of the run.")],
    out: OutOption = None,
    device: Annotated[str | None, typer.Option(help="cuda:N, if the run's card is not the first.")] = None,
    agent: AgentOption = None,
    as_json: shared.JsonOption = False,
) -> None:
    """Go on with a search that was cancelled or failed. For a finished one, give its result again."""
    from kernelhub import hub

    _check_out(out, {})
    with hub.opened(create=False):
        from apps.optimizer.models import Kind, Run, Status, Writer
        from kernelhub import following

        Run.objects.cancel_abandoned()
        if not (run := Run.objects.filter(pk=number, kind=Kind.SEARCH).first()):
            shared.fail(f"there is no search with the number {number}.")
        if run.whole:
            shared.fail(f"{run} is a part of {run.whole}. Resume that.")
        if run.is_active:
            shared.fail(f"{run} is still under way. If its command was killed, try again in two minutes.")
        if out and out.is_file():
            _check_holds_no_input(out, run)
        if run.status != Status.FINISHED:
            if (run.writer == Writer.AGENT) != bool(agent):
                shared.fail(f"{run} is not written by an agent." if agent else f"{run} needs a folder for --agent.")
            _make_folder(agent)
            with following.crew(device or run.device.kind, following.Search.of(run, agent), slots=1) as crew:
                crew.resume(run)
                crew.finish()
        _conclude(run, out, as_json)


def _conclude(run: "Run", out: Path | None, as_json: bool) -> None:
    from apps.optimizer import reports

    report, best = reports.RunReport.of(run), reports.best_source(run)
    typer.echo(msgspec.json.encode(report) if as_json else report.summary())
    if out and best:
        try:
            out.write_text(best, encoding="utf-8")
        except OSError as error:
            shared.fail(f"cannot write {out}: {error.strerror}. The kernel is stored with run {run.pk}.", shared.FAILED)
    if best is None:
        status = shared.BAD_INPUT if report.refused else shared.FAILED
        shared.fail(reports.printable(report.error) or f"{run} was cancelled.", status)


def bench(
    paths: Annotated[list[Path], typer.Argument(exists=True, help="Task files, or folders of them.")],
    steps: StepsOption = 6,
    device: shared.DeviceOption = None,
    precision: shared.PrecisionOption = Precision.STANDARD,
    mode: shared.ModeOption = Mode.EVAL,
    gradients: shared.GradientsOption = False,
    memory: MemoryOption = Memory.HTAM,
    language: LanguageOption = None,
    recipes: RecipesOption = True,
    max_tokens: TokensOption = None,
    max_seconds: SecondsOption = None,
    max_cost: CostOption = None,
    policy: PolicyOption = Policy.GREEDY,
    candidates: CandidatesOption = 1,
    agent: AgentOption = None,
    model: ModelOption = "",
    regions: RegionsOption = 0,
    jobs: Annotated[
        int | None, typer.Option(min=1, max=32, help="Runs at work at once. By default, as the cores allow.")
    ] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Start every run anew, rather than resume.")] = False,
    out: Annotated[
        Path | None, typer.Option(file_okay=False, help="Write each task's report and kernel here as it ends.")
    ] = None,
    as_json: shared.JsonOption = False,
) -> None:
    """Optimize many tasks and report their speedups. Run it again to resume."""
    from kernelhub import hub

    found = (file for path in paths for file in (sorted(path.rglob("*.py")) if path.is_dir() else [path]))
    if not (files := list(dict.fromkeys(file.resolve() for file in found))):
        shared.fail("those folders hold no .py file.")
    _check_names(files)
    _make_folder(agent)
    _make_folder(out)
    with hub.opened():
        from kernelhub import benching, following

        search = following.Search.among(locals())
        with following.crew(device, search, slots=jobs) as crew:
            runs = benching.Bench(crew, precision, mode, gradients, fresh, out)
            report = runs.run(files)
    typer.echo(msgspec.json.encode(report) if as_json else report.summary())
    if report.geomean is None:
        shared.fail("the judge refused every task.")
    if unfinished := [task.task for task in report.tasks if task.status != "finished"]:
        shared.fail(f"these did not finish, and count as 1.0: {', '.join(unfinished)}", shared.FAILED)
    if runs.unanswered:
        shared.fail(f"the LLM failed on these, which a rerun starts anew: {', '.join(runs.unanswered)}", shared.FAILED)


def _check_names(files: list[Path]) -> None:
    """A task, its row and its files in --out are named after the file and its folder."""
    named: dict[str, Path] = {}
    for file in files:
        if (other := named.setdefault(shared.bench_name(file), file)) != file:
            shared.fail(f"{other} and {file} would get the same name. Rename one, or its folder.")


def _read(path: Path, check: Callable[[str], None]) -> str:
    source = shared.read_source(path)
    try:
        check(source)
    except sources.SourceError as error:
        shared.fail(f"{path}: {error}")
    return source


def _check_out(out: Path | None, inputs: dict[str, Path | None]) -> None:
    if out and not (out.parent.is_dir() and os.access(out if out.exists() else out.parent, os.W_OK)):
        shared.fail(f"cannot write {out}: its folder does not exist, or you may not write there.")
    for role, file in inputs.items():
        if out and file and out.exists() and out.samefile(file):
            shared.fail(f"--out would overwrite {role}, {file}.")


def _check_holds_no_input(out: Path, run: "Run") -> None:
    """A run keeps the text of its files, and not their names."""
    with suppress(sources.SourceError):
        text = sources.decode(shared.read_bytes(out))
        for role, given in {"the task": run.revision, "the incumbent": run.revision.incumbent}.items():
            if given and given.source == text:
                shared.fail(f"--out would overwrite {role}, {out}.")


def _make_folder(folder: Path | None) -> None:
    try:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        shared.fail(f"cannot make the folder {folder}: {error.strerror}")
