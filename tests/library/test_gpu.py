"""The examples that only a GPU can run."""

import pytest
import torch

from . import cuda_cases, examples, pytorch_cases, triton_cases

# An illegal access spoils every later test in the process, so the likeliest to make one go last.
LAST = {
    "async_copy_pipeline": 8,
    "warp_mma_fragments": 8,
    "norm_across_resident_blocks": 8,
    "descriptor_fed_product": 9,
    "bulk_copy_ring": 9,
    "warpgroup_mma": 9,
}
CASES = {
    **dict.fromkeys(examples.slugs("cuda"), cuda_cases),
    **dict.fromkeys(examples.slugs("triton"), triton_cases),
    "rescaled_half_operands": pytorch_cases,
    "replay_captured_graph": pytorch_cases,
}


@pytest.mark.gpu
@pytest.mark.parametrize("slug", [*(slug for slug in CASES if slug not in LAST), *LAST])
def test_example_agrees_with_pytorch_on_a_gpu(slug):
    major, _ = torch.cuda.get_device_capability()
    if major < LAST.get(slug, 8) or (slug == "warpgroup_mma" and major != 9):
        pytest.skip("this GPU lacks the example's instructions")
    examples.check(CASES[slug], slug, "cuda")
