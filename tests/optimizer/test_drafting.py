import pytest

from apps.benchmarks.judge.source import SourceError
from apps.optimizer import drafting, llm
from tests.hub import cast
from tests.hub.process import run
from tests.optimizer.llm_server import reply


def test_a_draft_is_repaired_until_the_judge_accepts_it_and_overwrites_nothing(server, tmp_path):
    server.script = [reply(cast.REFUSED_TASK.rstrip()), reply(cast.TASK.rstrip())]
    arguments = ["draft", "Sort <8192> numbers", "--device", "cpu", "--out", tmp_path / "task.py"]
    assert run(tmp_path / "home", *arguments).returncode == 0
    assert "Sort <8192> numbers" in server.prompts[0]
    assert "ValueError: a broken reference" in server.prompts[1]
    assert run(tmp_path / "home", *arguments).returncode == 2
    assert ((tmp_path / "task.py").read_text(), len(server.prompts)) == (cast.TASK, 2)


def test_a_kernel_after_the_reference_is_not_taken_for_it(server, judge):
    server.script = [reply(cast.TASK.rstrip()) + reply("class ModelNew: ...")]
    assert drafting.draft("Anything", llm.from_environment(), judge, "cpu") == cast.TASK


def test_drafting_gives_up_with_the_last_fault(server, judge):
    server.script = ["pass"] * 10
    with pytest.raises(SourceError, match="does not define `Model`"):
        drafting.draft("Anything", llm.from_environment(), judge, "cpu")
    assert len(server.prompts) == drafting.TRIES
