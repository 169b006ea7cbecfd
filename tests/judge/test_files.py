"""Task files as people save them, through the command line where that matters."""

import json
import subprocess
import sys

import pytest

from apps.benchmarks.judge import source
from apps.benchmarks.judge.verdict import Job
from tests.judge.files import kernel, task

NOTED = "# Größe\n" + task()


def run(tmp_path, task_bytes, kernel_text, *options):
    (tmp_path / "a task.py").write_bytes(task_bytes)
    (tmp_path / "kernel.py").write_text(kernel_text)
    command = [sys.executable, "-c", "from kernelhub.cli import main; main()", "judge", "a task.py", "kernel.py"]
    return subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)


@pytest.mark.parametrize(
    "saved",
    [
        NOTED.replace("\n", "\r\n").encode(),
        NOTED.encode("utf-8-sig"),
        ("# coding: latin-1\n" + NOTED).encode("latin-1"),
    ],
    ids=["CRLF", "BOM", "coding line"],
)
def test_a_file_is_decoded_as_python_decodes_it(saved):
    assert source.decode(saved).endswith(NOTED)


def test_a_file_that_python_cannot_decode_says_what_to_do():
    with pytest.raises(source.SourceError, match="Save it as UTF-8"):
        source.decode(NOTED.encode("utf-16"))


def test_an_untidy_task_is_judged_like_a_clean_one(tmp_path):
    untidy = task("return x.cuda() * 2", "torch.randn(32, 40, device='cuda').cuda()", top="print('loading')")
    untidy = untidy[: untidy.index("def get_init_inputs")] + "if __name__ == '__main__':\n    raise SystemExit(3)\n"
    saved = untidy.replace("    ", "\t").replace("\n", "\r\n").encode("utf-8-sig")
    done = run(tmp_path, saved, kernel(), "--json", "--device", "cpu")
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (0, "correct")


def test_the_exit_status_tells_a_rejection_from_bad_input(tmp_path):
    rejected = run(tmp_path, task().encode(), kernel("return x * 3"), "--device", "cpu")
    assert (rejected.returncode, rejected.stdout[:9]) == (1, "rejected:")
    broken = run(tmp_path, b"def (", kernel(), "--json", "--device", "cpu")
    assert (broken.returncode, json.loads(broken.stdout)["verdict"]) == (2, "task_error")
    undecodable = run(tmp_path, task().encode("utf-16"), kernel(), "--json", "--device", "cpu")
    assert (undecodable.returncode, json.loads(undecodable.stdout)["verdict"]) == (2, "task_error")
    nowhere = run(tmp_path, task().encode(), kernel(), "--device", "cuda:99")
    assert (nowhere.returncode, "no device 'cuda:99'" in nowhere.stderr) == (2, True)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (task().replace("class Model", "class Modle"), "does not define `Model`. Is `Modle` on line 5 meant"),
        (task().replace("get_inputs", "get_input"), "Is `get_input` on line 11 meant"),
        (task("return x +"), "SyntaxError on line 10"),
        (task(top="import no_such_package"), "No module named 'no_such_package'\n  task.py, line 4"),
        (task("return np.sin(x)"), "NameError: name 'np' is not defined\n  task.py, line 10, in forward"),
        (task("return object()"), "output is a object"),
        (task("return x + 1e-4 * torch.rand_like(x)"), "disagrees with itself"),
        (task("return x.to(torch.float8_e4m3fn)"), "too imprecise"),
        (task("return None"), "returns no tensor"),
        (task(inputs="[torch.rand(1 << 20, 1 << 20)]"), "take 4096 GiB; the limit"),
        (task() + "#" * (1 << 20), "the limit is 1,048,576"),
    ],
    ids=lambda value: value[-30:] if len(value) < 80 else "",
)
def test_a_bad_task_is_refused_with_the_cause(judge, text, reason):
    verdict = judge.evaluate(Job(text, kernel()))
    assert (verdict.verdict, reason in verdict.reason) == ("task_error", True), verdict.reason


def test_a_task_that_is_imprecise_on_some_draws_alone_is_judged_on_larger_inputs(judge):
    draws = (
        "SEEDS = {}\n\ndef draw():\n"
        "    is_late = SEEDS.setdefault(torch.initial_seed(), len(SEEDS)) > 7\n"
        "    return torch.rand(32, 40) * (4e-4 if is_late else 1)\n"
    )
    formula = "return (x + 1000) - 1000"
    verdict = judge.evaluate(Job(task(formula, "[draw()]", top=draws), kernel(formula)))
    assert verdict.verdict == "correct", verdict.reason
    assert "plain" not in [probe.kind for probe in verdict.probes]


def test_a_kernel_without_its_class_is_rejected_with_a_hint(judge):
    assert "Is `Model` on line 5 meant to be it?" in judge.evaluate(Job(task(), task())).reason


def test_a_kernel_has_the_language_of_the_parts_that_it_holds():
    assert source.language("from kernelhub.runtime import parts\nnorm = parts.Part('', 'import triton')") == "triton"
