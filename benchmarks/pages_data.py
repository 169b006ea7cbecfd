"""A large hub, generated: one task is built through the models, and SQL copies it with all that hangs from it."""

from itertools import cycle

from django.conf import settings
from django.core.management.color import no_style
from django.db import connection, models, transaction
from django.db.models import Max
from django.utils import timezone
from msgspec.structs import replace

from apps.accounts.models import Role, Team, User
from apps.benchmarks.judge.verdict import KernelTime, ProbeResult, Verdict
from apps.benchmarks.models import Board, Device, Evaluation, Kernel, Task, TaskRevision
from apps.memory.models import Annotation, Evidence, Strategy, Transition
from apps.optimizer.models import Run, Step, Ticket
from tests.memory.verdicts import GPU, passed

RUNS, STEPS = 5, 18  # With its baseline and its confirmation, a run has 20 evaluations, and a task 100.
TEAMS, PEOPLE, SUITES = 20, 200, 30
COPIED: list[type[models.Model]] = [Task, TaskRevision, Kernel, Evaluation, Board, Run, Step, Evidence]
VARIED = {
    (Task, "name"): "'Generated task ' || n",
    (Task, "suite"): f"'Suite ' || n % {SUITES}",
    (Task, "team_id"): f"1 + n % {TEAMS}",
    (Task, "visibility"): "CASE WHEN n % 7 = 0 THEN 'team' ELSE 'organization' END",
    (Task, "author_id"): f"1 + n % {PEOPLE}",
    (Run, "author_id"): f"1 + n % {PEOPLE}",
    (Run, "model"): "'model-' || n % 4",
    (Kernel, "source"): "source || '# ' || n",  # No two are alike, so none is highlighted from a cache.
    (Kernel, "digest"): "md5(digest || n) || md5(n || digest)",
    (TaskRevision, "source"): "source || '# ' || n",
    (Board, "set_at"): "set_at - n * interval '1 minute'",
}


def generate(tasks: int) -> None:
    with transaction.atomic():
        teams = Team.objects.bulk_create(Team(name=f"Team {number}") for number in range(TEAMS))
        people = User.objects.bulk_create(User(username=f"user{n}", role=Role.ADMIN) for n in range(PEOPLE))
        people[0].teams.set(teams[:2])
        source = (settings.EXAMPLES_DIR / "rms_norm.py").read_text()
        revision = Task.objects.create(name="Generated task 0").revise(source)
        for number in range(RUNS):
            _run(revision, number)
        Ticket.objects.all().delete()
    strides = {model: model._default_manager.aggregate(last=Max("id"))["last"] for model in COPIED}
    with connection.cursor() as cursor:
        cursor.execute("SET session_replication_role = replica")  # Skips the checks of foreign keys.
        for model in COPIED:
            cursor.execute(_copy(model, strides, tasks - 1))
        cursor.execute("SET session_replication_role = DEFAULT")
        for statement in connection.ops.sequence_reset_sql(no_style(), COPIED):
            cursor.execute(statement)
        _curate(people)
        cursor.execute("VACUUM ANALYZE")


def _curate(people: list[User]) -> None:
    """Each person has guidance on a kernel awaiting review, and a note on a strategy and on a transition."""
    strategies, transitions = cycle(Strategy.objects.promoted()), cycle(Transition.objects.all())
    for person, kernel in zip(people, Kernel.objects.order_by("id")[: len(people)], strict=False):
        Annotation.objects.write(kernel, person, "Load this once.", line=1, guidance=True)
        Annotation.objects.write(next(strategies).current, person, "It helped on short rows.")
        Annotation.objects.write(next(transitions), person, "It did not help here.")


def _verdict(speedup: float) -> Verdict:
    verdict = passed(speedup, kernels=[KernelTime(f"kernel_{number}", 0.1, 1, True) for number in range(3)])
    return replace(verdict, probes=[ProbeResult("normal", 1e-7, 1e-7, 1e-4)] * 3)


def _run(revision: TaskRevision, index: int) -> None:
    device, now, parent = Device.objects.register(GPU), timezone.now(), None
    run = Run.objects.start(revision, device, model="")
    run.baseline = Evaluation.objects.record(revision, None, device, _verdict(1))
    for number, strategy in enumerate(Strategy.objects.promoted()[:STEPS], 1):
        kernel = revision.add_kernel(f"{revision.source * 5}\nclass ModelNew(Model):\n    step = {index, number}\n")
        evaluation = Evaluation.objects.record(revision, kernel, device, _verdict(1 + index + number / 10))
        facts = {"writer": "llm", "status": "judged", "gain": 0.1, "finished_at": now, "parent": parent}
        facts |= {"direction": strategy.direction, "strategy": strategy.current}
        start = run.evaluation_of(parent)
        Evidence.objects.record(
            parent=start,
            child=evaluation,
            direction=strategy.direction,
            revision=strategy.current,
            previous=strategy.direction_id,
        )
        parent = run.steps.create(number=number, kernel=kernel, evaluation=evaluation, **facts)
    run.result = Evaluation.objects.record(revision, kernel, device, evaluation.report, confirmed=True)
    run.status, run.phase, run.started_at, run.finished_at = "finished", "done", now, now
    run.save()


def _copy(model: type[models.Model], strides: dict[type[models.Model], int], copies: int) -> str:
    values = {}
    for field in model._meta.concrete_fields:
        target = model if field.primary_key else field.related_model
        shifted = f'"{field.column}"' + (f" + n * {strides[target]}" if target in strides else "")
        values[f'"{field.column}"'] = VARIED.get((model, field.column), shifted)
    table = model._meta.db_table
    # The lateral join makes n the outer loop, so rows lie on disk in the order in which a hub would write them.
    rows = f"generate_series(1, {copies}) n, LATERAL (SELECT * FROM original WHERE n > 0 OFFSET 0) copied"
    return (
        f"WITH original AS MATERIALIZED (SELECT * FROM {table} ORDER BY id) "
        f"INSERT INTO {table} ({', '.join(values)}) SELECT {', '.join(values.values())} FROM {rows}"
    )
