"""Through the sandbox and the judge, as a run does it."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from apps.benchmarks.judge.client import ScriptError
from apps.benchmarks.judge.verdict import Job, Language, Outcome
from apps.memory.recipes import client, engine
from tests.recipes.cases import CHAIN, POOL, ROWS
from tests.recipes.support import SHIPPED, task, traced

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))
BLOCK = task(
    "F.max_pool2d(self.n(self.c(x)).relu(), 2).softmax(1)", (2, 3, 9, 11), c="nn.Conv2d(3, 5, 3)", n="nn.BatchNorm2d(5)"
)


def judged(judge, job, left_out=("compile_remainder",)):
    slugs = client.matching(judge, job, [], [recipe for slug, recipe in SHIPPED.items() if slug not in left_out])
    return slugs, judge.evaluate(replace(job, kernel=client.write(judge, job, [SHIPPED[slug] for slug in slugs])))


def test_the_judge_accepts_all_the_matching_recipes_together(judge):
    slugs, verdict = judged(judge, Job(BLOCK))
    assert {CHAIN, POOL, ROWS} <= set(slugs)
    assert (verdict.verdict, verdict.reason, verdict.language) == (Outcome.CORRECT, "", Language.CPP)
    assert verdict.profile.own_share > 0


def test_an_applied_recipe_that_raises_is_a_script_error(judge):
    faulty = client.Recipe("faulty", "STAGE = 1\ndef apply(program): return 1 / 0")
    with pytest.raises(ScriptError, match="ZeroDivisionError"):
        client.write(judge, Job(BLOCK), [faulty])


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_each_example_has_a_title_and_gets_a_kernel_of_ours(path):
    source = path.read_text()
    assert source.startswith('"""')
    assert source.splitlines()[1] == ""
    assert "    kernels." in engine.kernel_file(traced(source), [SHIPPED[slug] for slug in (CHAIN, POOL, ROWS)])


@pytest.mark.gpu
def test_the_judge_accepts_the_gpu_recipes_together(judge):
    slugs, verdict = judged(judge, Job(BLOCK, device="cuda:0"), ["compile_remainder", "autotune_cudnn"])
    assert {"direct_convolution", "replay_cuda_graph"} <= set(slugs)
    assert (verdict.verdict, verdict.reason, verdict.language) == (Outcome.CORRECT, "", Language.CUDA)
