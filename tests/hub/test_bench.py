import json
from pathlib import Path

import pytest
from msgspec import structs

from apps.optimizer.reports import BenchReport, RunReport
from tests.hub import cast
from tests.hub.process import Command, run
from tests.optimizer.llm_server import LlmServer, failure

# One operator, which torch.compile has no code to build for.
TASK = cast.TASK.replace("sum(x.sort().values for _ in range(24)) / 24", "x.sort().values")


def test_a_bench_resumes_where_it_was_interrupted_and_names_what_it_leaves_out(tmp_path):
    home, folder, exchange, out = (tmp_path / name for name in ("home", "level", "exchange", "out"))
    folder.mkdir()
    for name, source in {"sort": TASK, "broken": cast.REFUSED_TASK, "notes": "not Python!"}.items():
        (folder / f"{name}.py").write_text(source)
    options = ["--device", "cpu", "--no-recipes", "--steps", 1, "--agent", exchange, "--out", out, "--json"]
    with Command(home, "bench", folder, *options) as first:
        waiting = first.expect(r"\[run (\d+)\] The prompt is in .* Waiting for (.*)")
        (reply := Path(waiting[2])).mkdir()
        first.expect("Cannot use .*Is a directory")
    reply.rmdir()
    reply.write_text("I give up.")
    done = run(home, "bench", folder, folder / "sort.py", *options)
    report = json.loads(done.stdout)
    (task,) = report["tasks"]
    assert (done.returncode, task["run"], task["status"], len(task["steps"])) == (0, int(waiting[1]), "finished", 1)
    assert (report["geomean"], report["median"]) == (1.0, 1.0)
    assert "a broken reference" in report["refused"][str(folder / "broken.py")]
    assert "SyntaxError" in report["refused"][str(folder / "notes.py")]
    assert json.loads((out / "level.sort.json").read_text()) == task


def test_a_bench_whose_key_is_refused_fails_and_asks_again_next_time(tmp_path):
    (file := tmp_path / "sort.py").write_text(TASK)
    options = ["bench", file, "--device", "cpu", "--no-recipes", "--steps", 1]
    with LlmServer(failure(401, "Bad key."), "I give up.") as server:
        first, second = (run(tmp_path / "home", *options, environment=server.environment) for _ in range(2))
    assert (first.returncode, "the LLM failed" in first.stderr) == (1, True)
    assert (second.returncode, len(server.prompts)) == (0, 2)


def test_two_files_that_would_share_a_name_are_refused(tmp_path):
    for file in (tmp_path / top / "ops" / "sort.py" for top in "ab"):
        file.parent.mkdir(parents=True)
        file.write_text(TASK)
    done = run(tmp_path / "home", "bench", tmp_path)
    assert (done.returncode, "the same name" in done.stderr) == (2, True)


def test_figures_count_a_task_without_a_result_as_one():
    blank = RunReport(**dict.fromkeys(RunReport.__struct_fields__))
    blank = structs.replace(blank, task="task", steps=[], tokens=0, seconds=0)
    outcomes = [("a", 8.0, 4.0), ("a", 1.0, 0.25), ("b", 2.0, None), ("b", None, None)]
    runs = [
        structs.replace(blank, suite=suite, speedup=eager, speedup_vs_compile=over) for suite, eager, over in outcomes
    ]
    report = BenchReport.of(runs, {})
    assert (report.geomean, report.median, report.geomean_vs_compile) == pytest.approx((2.0, 1.5, 1.0))
    assert report.suites["b"].geomean == pytest.approx(2**0.5)
    assert "4 tasks: geomean 2.00× eager (median 1.50×), 1.00× torch.compile" in report.summary()
