import json
import re
from pathlib import Path

import psycopg
import pytest

from kernelhub import postgres
from tests.hub import cast
from tests.hub.process import Command, processes_of, run, until
from tests.optimizer.llm_server import KEY, LlmServer, reply


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture
def task(tmp_path):
    (tmp_path / "task.py").write_text(cast.TASK)
    return tmp_path / "task.py"


def test_a_six_step_run_is_advised_judged_and_confirmed(home, task, tmp_path):
    def as_advised(source):
        return lambda prompt: reply(source, re.search(r"## Strategy `(\w+)`", prompt)[1])

    script = [*map(as_advised, [cast.WRONG, cast.GOOD, cast.GOOD, cast.SLOW, cast.FICKLE])]
    script.insert(2, "I would rather not.")
    arguments = ["optimize", task, "--device", "cpu", "--no-recipes", "--json", "--out", tmp_path / "best.py"]
    with LlmServer(*script) as server:
        done = run(home, *arguments, environment=server.environment)
    assert done.returncode == 0
    report = json.loads(done.stdout)
    steps = report["steps"]
    assert [step["verdict"] for step in steps] == ["rejected", "correct", "rejected", "correct", "correct", "correct"]
    assert ({step["writer"] for step in steps}, report["tokens"], len(server.prompts)) == ({"llm"}, 720, 6)
    for prompt, step, before in zip(server.prompts, steps, [None, *steps], strict=False):
        assert re.search(rf"# Direction: .*`{step['direction']}`", prompt)
        assert (f"## Strategy `{step['strategy']}`" in prompt) == (step is not steps[2])
        verdict = prompt.partition("## The last verdict")[2]
        assert (before["verdict"] if before else "The reference: correct") in verdict
        assert (before["reason"] if before else "") in verdict
    assert "no code" in steps[2]["reason"]
    assert steps[3]["speedup"] == steps[1]["speedup"], "a duplicate is not timed again"
    assert "no extension" in report["notes"][0]
    assert (tmp_path / "best.py").read_text() == cast.GOOD
    assert report["speedup"] > 1
    assert report["speedup_vs_compile"] > 0
    assert KEY not in done.stdout + done.stderr
    assert not processes_of(home)


def test_an_interrupted_run_is_resumed_with_what_it_had_found(home, task, tmp_path):
    agent, best = ["--agent", tmp_path / "agent"], tmp_path / "best.py"
    with Command(home, "optimize", task, "--device", "cpu", "--no-recipes", "--steps", 2, *agent) as first:
        number, reply_file = first.expect(r"\[run (\d+)\] The prompt is in .* Waiting for (.*)").groups()
        Path(reply_file).write_text(cast.GOOD)
        first.expect("step2.prompt.md")
        assert first.interrupt() == 130
        assert f"kernelhub resume {number}" in first.stderr
    for arguments, cause in [
        ([number], "needs a folder for --agent"),
        ([10**9], "no search with the number"),
        ([number, *agent, "--out", task], "would overwrite the task"),
    ]:
        refused = run(home, "resume", *arguments)
        assert (refused.returncode, cause in refused.stderr) == (2, True)
    Path(reply_file.replace("step1", "step2")).write_text(cast.WRONG)
    done = run(home, "resume", number, *agent, "--json")
    assert [step["verdict"] for step in json.loads(done.stdout)["steps"]] == ["correct", "rejected"]
    again = run(home, "resume", number, "--json", "--out", best)
    assert (again.returncode, again.stdout, best.read_text()) == (0, done.stdout, cast.GOOD)


def test_the_run_of_a_killed_command_is_resumed_once_its_workers_are_given_up(tmp_path, task):
    (home := tmp_path / "home").mkdir()
    assert "there is no hub" in run(home, "resume", 1).stderr
    agent = ["--agent", tmp_path / "agent"]
    with postgres.running(home) as url, psycopg.connect(url, autocommit=True) as database:
        with Command(home, "optimize", task, "--device", "cpu", "--no-recipes", "--steps", 1, *agent) as first:
            reply_file = first.expect(r"Waiting for (.*)")[1]
            assert "still under way" in run(home, "resume", 1, *agent).stderr
            first.process.kill()
        database.execute("UPDATE optimizer_worker SET seen_at = now() - interval '3 minutes'")
        Path(reply_file).write_text(cast.GOOD)
        done = run(home, "resume", 1, *agent, "--json")
    assert [step["verdict"] for step in json.loads(done.stdout)["steps"]] == ["correct"]


def test_commands_that_share_a_home_keep_their_own_llm_and_survive_each_other(home, task, tmp_path):
    arguments = ["optimize", task, "--device", "cpu", "--no-recipes", "--steps", 200]
    with (
        LlmServer(*["No."] * 200) as server,
        Command(home, *arguments, "--agent", tmp_path) as patient,
        Command(home, *arguments, environment=server.environment) as hasty,
    ):
        prompt = patient.expect(r"The prompt is in (.*)\. Waiting for (.*)")
        hasty.expect("Step 1 ")
        assert hasty.interrupt() == 130
        assert "Cancelled" in hasty.stderr
        with open(prompt[2], "w", encoding="utf-8-sig", newline="\r\n") as file:
            file.write(cast.GOOD)
        patient.expect(r"Step 1 \(agent; .*×")
    until(lambda: not processes_of(home), seconds=60)


@pytest.mark.parametrize(
    ("source", "arguments", "cause"),
    [
        ("class Modle: ...\ndef get_inputs(): ...", [], "does not define `Model`"),
        (cast.TASK, ["--out", "missing/best.py"], "cannot write missing/best.py"),
        (cast.TASK, ["--steps", "-1"], "--steps"),
        (cast.TASK, ["--hint", "x" * 4001], "4,000 characters"),
        (cast.REFUSED_TASK, ["--device", "cpu"], "a broken reference"),
    ],
    ids=["misspelt", "unwritable", "negative", "long hint", "refused"],
)
def test_bad_input_exits_with_2_and_names_the_cause(home, task, source, arguments, cause):
    task.write_text(source)
    done = run(home, "optimize", task, *arguments)
    assert done.returncode == 2
    assert cause in done.stderr
