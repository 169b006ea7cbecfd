"""How long advice takes from a large, generated memory, and what its indexes miss against exact search.

python -m benchmarks.memory_scale
"""

import argparse
import os
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

import benchmarks.memory_database  # noqa: F401

# isort: split
import msgspec
from django.db import connection, transaction

from apps.accounts.models import Team
from apps.benchmarks.judge.verdict import Bottleneck, Language
from apps.benchmarks.models import Device, Task, TaskRevision, Visibility
from apps.memory import library_loader, retrieval, scoring
from apps.memory.advice import advise
from apps.memory.content import Applies
from apps.memory.models import Direction, Evidence, Origin, Revision, State, StoredSituation, Strategy
from apps.memory.operators import Family
from apps.memory.situation import Situation, expected

DEVICES = {"H100": 90, "A100": 80, "L40S": 89, "Xeon": 0}
DTYPES = ["float32", "bfloat16", "float16"]
TEAMS = 20
Question = tuple[Situation, list[tuple[str, float]], Team | None]


def any_situation(rng: random.Random) -> Situation:
    device, size = rng.choice(list(DEVICES)), int(2 ** rng.uniform(14, 32))
    return Situation(
        operators=frozenset(rng.sample(list(Family), rng.randint(1, 4))),
        dtype=rng.choice(DTYPES),
        bottleneck=rng.choice(list(Bottleneck)),
        kind="cuda" if DEVICES[device] else "cpu",
        device=device,
        architecture=DEVICES[device],
        language=rng.choice([Language.PYTORCH, Language.CUDA, Language.TRITON] if DEVICES[device] else [Language.CPP]),
        bytes=size,
        flops=int(size * 2 ** rng.uniform(-2, 10)),
        row=2 ** rng.randint(3, 14),
        launches=int(2 ** rng.uniform(0, 7)),
        registers=rng.randint(16, 255),
        bandwidth_share=rng.random(),
        compute_share=rng.random() ** 2,
    )


def any_predicates(rng: random.Random) -> Applies:
    def some(choices: list, chance: float, most: int) -> list:
        return rng.sample(choices, rng.randint(1, most)) if rng.random() < chance else []

    return Applies(
        devices=some(["cuda", "cpu"], 0.9, 1),
        languages=some(list(Language), 0.5, 3),
        operators=some(list(Family), 0.8, 3),
        dtypes=some(DTYPES, 0.3, 2),
        bottlenecks=some(list(Bottleneck), 0.6, 2),
        min_architecture=rng.choice([None, None, None, 80, 90]),
        max_bandwidth_share=rng.choice([None, None, 0.6, 0.8]),
    )


def build(rng: random.Random, strategies: int, evidence: int) -> None:
    library_loader.load()
    teams = Team.objects.bulk_create(Team(name=f"Team {number}") for number in range(TEAMS))
    devices = {name: Device.objects.create(name=name, details={}) for name in DEVICES}
    tasks = Task.objects.bulk_create(
        Task(name="t", team=rng.choice(teams), visibility=Visibility.TEAM if rng.random() < 0.2 else "organization")
        for _ in range(evidence // 50)
    )
    revision = TaskRevision.objects.create(task=tasks[0], number=1)
    with without_index(Strategy), without_index(StoredSituation):
        add_strategies(rng, strategies - Strategy.objects.count(), teams)
        situations = (any_situation(rng) for _ in range(evidence // 10))
        rows = (
            StoredSituation(vector=item.vector, device=devices[item.device], dtype=item.dtype) for item in situations
        )
        StoredSituation.objects.bulk_create(rows, batch_size=5000, ignore_conflicts=True)
    add_evidence(evidence, revision, devices["H100"])


def add_strategies(rng: random.Random, count: int, teams: list[Team]) -> None:
    directions, predicates = list(Direction.objects.all()), [any_predicates(rng) for _ in range(count)]
    strategies = Strategy.objects.bulk_create(
        Strategy(
            slug=f"generated_{number}",
            direction=rng.choice(directions),
            vector=scoring.drift(expected(applies), [any_situation(rng).vector for _ in range(rng.randint(0, 5))]),
        )
        for number, applies in enumerate(predicates)
    )
    wording = {"title": "Generated", "when": "w" * 300, "steps": ["s" * 150] * 5, "pitfalls": ["p" * 150] * 3}
    revisions = Revision.objects.bulk_create(
        Revision(
            strategy=strategy,
            number=1,
            origin=Origin.PERSON,
            state=State.PROMOTED,
            team=rng.choice(teams) if rng.random() < 0.1 else None,
            prior=rng.uniform(0, 0.3),
            applies=msgspec.to_builtins(applies),
            syntax="python",
            **wording,
        )
        for strategy, applies in zip(strategies, predicates, strict=True)
    )
    for revision in revisions:
        revision.strategy.point_at(revision)
    served = ["current", "applies", "prior", "team"]
    Strategy.objects.bulk_create(strategies, update_conflicts=True, unique_fields=["id"], update_fields=served)


def add_evidence(count: int, revision: TaskRevision, device: Device) -> None:
    """A few situations get thousands of rows and most get a handful. One evaluation in a hundred is disqualified."""
    script = f"""
        SELECT setseed(0);
        SET LOCAL session_replication_role = replica;  -- Skips the checks of foreign keys.
        INSERT INTO benchmarks_evaluation (id, revision_id, device_id, stack, verdict, reason, speedup, kernel_ms,
                confirmed, details, created_at, disqualified_for, disqualified_at)
            SELECT n, {revision.pk}, {device.pk}, '', 'correct', '', 1, 1, false, '{{}}', now(), '',
                CASE WHEN n % 100 = 0 THEN now() END
            FROM generate_series(1, {count} + 1) AS n;
        WITH ids AS MATERIALIZED (
            SELECT (SELECT array_agg(id) FROM memory_storedsituation) AS situations,
                (SELECT array_agg(id) FROM benchmarks_task) AS tasks,
                (SELECT array_agg(id) FROM memory_strategy) AS strategies,
                (SELECT array_agg(slug) FROM memory_direction) AS directions
        ), drawn AS MATERIALIZED (
            SELECT n, floor(random() ^ 2 * (SELECT cardinality(situations) FROM ids))::int AS place,
                floor(random() * (SELECT cardinality(strategies) FROM ids))::int AS pick
            FROM generate_series(1, {count}) AS n
        ), situation AS (SELECT id, k - 1 AS place FROM ids, unnest(situations) WITH ORDINALITY AS u (id, k)
        ), task AS (SELECT id, k - 1 AS place FROM ids, unnest(tasks) WITH ORDINALITY AS u (id, k)
        ), strategy AS (SELECT id, k - 1 AS pick FROM ids, unnest(strategies) WITH ORDINALITY AS u (id, k))
        INSERT INTO memory_evidence (situation_id, task_id, parent_id, child_id, direction_id, previous_id,
                strategy_id, revision_id, gain, failure, withdrawn, created_at)
            SELECT situation.id, task.id, n, n + 1, used.direction_id,
                (SELECT directions FROM ids)[floor(random() * 11)::int], used.id, used.current_id,
                random() * 0.6 - 0.2, '', n % 100 IN (0, 99), now()
            FROM drawn JOIN situation USING (place) JOIN strategy USING (pick)
                JOIN task ON task.place = drawn.place % (SELECT cardinality(tasks) FROM ids)
                JOIN memory_strategy AS used ON used.id = strategy.id
            ORDER BY n;
    """
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("SET LOCAL work_mem = '256MB'")
        cursor.execute(script)
    with connection.cursor() as cursor:
        cursor.execute("VACUUM ANALYZE")


@contextmanager
def without_index(model: type[Strategy | StoredSituation]) -> Iterator[None]:
    """An index built at the end is built in memory, several times sooner than row by row."""
    with connection.schema_editor() as editor:
        editor.remove_index(model, model._meta.indexes[0])
    yield
    with connection.schema_editor() as editor:
        editor.execute("SET LOCAL maintenance_work_mem = '512MB'")
        editor.add_index(model, model._meta.indexes[0])


def questions(rng: random.Random, count: int) -> list[Question]:
    slugs, teams = list(Direction.objects.values_list("slug", flat=True)), list(Team.objects.all())
    return [
        (
            any_situation(rng),
            [(rng.choice(slugs), rng.uniform(-0.1, 0.5)) for _ in range(rng.randint(0, 5))],
            rng.choice(teams) if rng.random() < 0.3 else None,
        )
        for _ in range(count)
    ]


def milliseconds(question: Question) -> float:
    situation, history, team = question
    start = time.perf_counter()
    advise(situation, history, team=team)
    return 1000 * (time.perf_counter() - start)


def found(question: Question, direction: str) -> dict[str, set[object]]:
    situation, history, team = question
    usable, advice = Strategy.objects.promoted(team).applicable(situation), advise(situation, history, team=team)
    with retrieval.searching():
        return {
            "situations": set(retrieval.nearest_situations(situation, team)),
            "evidence": {outcome.id for outcome in retrieval.nearest_outcomes(situation, team)},
            "strategies of a direction": {
                item.id for item in retrieval.nearest_strategies(situation, usable.filter(direction=direction))
            },
            "strategies of all directions": {item.id for item in retrieval.nearest_strategies(situation, usable)},
            "strategies advised": set(advice.strategies if advice else []),
        }


def recall(asked: list[Question]) -> dict[str, float]:
    """Exact search is the same code with the HNSW indexes dropped, in a transaction that is rolled back."""
    slugs = list(Direction.objects.values_list("slug", flat=True))
    pairs = [(question, slugs[number % len(slugs)]) for number, question in enumerate(asked)]
    indexed = [found(*pair) for pair in pairs]
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("DROP INDEX evidence_vector, strategy_vector")
        exact = [found(*pair) for pair in pairs]
        transaction.set_rollback(True)
    return {
        name: sum(len(got[name] & want[name]) for got, want in zip(indexed, exact, strict=True))
        / sum(len(want[name]) for want in exact)
        for name in exact[0]
    }


def measure(rng: random.Random, timed: int, compared: int) -> None:
    counts = [model.objects.count() for model in (Strategy, Evidence, StoredSituation)]
    print("{:,} strategies, {:,} rows of evidence in {:,} situations".format(*counts))
    for question in questions(rng, 20):
        milliseconds(question)
    times = [milliseconds(question) for question in questions(rng, timed)]
    cuts = statistics.quantiles(times, n=100)
    print(f"advise, {timed} new situations: p50 {cuts[49]:.1f} ms, p95 {cuts[94]:.1f} ms, p99 {cuts[98]:.1f} ms")
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores", flush=True)
    for name, share in recall(questions(rng, compared)).items():
        print(f"recall of {name}, {compared} new situations: {share:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategies", type=int, default=10_000)
    parser.add_argument("--evidence", type=int, default=1_000_000)
    options, start = parser.parse_args(), time.perf_counter()
    build(random.Random(0), options.strategies, options.evidence)
    print(f"built in {time.perf_counter() - start:.0f} s")
    measure(random.Random(1), timed=1000, compared=100)


if __name__ == "__main__":
    main()
