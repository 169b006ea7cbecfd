import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apps.benchmarks.judge.verdict import Outcome, Verdict
from apps.memory import scoring
from apps.memory.content import Applies
from apps.memory.operators import family
from apps.memory.scoring import Tally
from apps.memory.situation import DIMENSIONS, Situation, expected
from tests.memory.verdicts import CPU, failed, passed


@pytest.mark.parametrize(
    ("child", "gain"),
    [
        (passed(3.0), 0.4055),
        (passed(1.0), -0.6931),
        (passed(2.06), 0),
        (passed(40.0), 1),
        (passed(0.1), -1),
        (failed("wrong"), -0.1),
        (Verdict(Outcome.TASK_ERROR), 0),
    ],
)
def test_gain_over_a_parent_at_twice_eager(child, gain):
    assert scoring.gain(passed(2.0), child) == pytest.approx(gain, abs=1e-4)


def test_value_is_the_prior_until_evidence_outweighs_it():
    tally = Tally()
    assert scoring.value(0.2, tally) == pytest.approx(0.2)
    tally.add(1.0, 0.6)
    tally.add(0.5, -0.1)
    assert scoring.value(0.2, tally) == pytest.approx(0.2556, abs=1e-4)  # (0.6 + 0.6 - 0.05) / 4.5


def test_attention_favours_recent_and_fruitful_moves():
    assert scoring.attention([0, 0, 0]) == pytest.approx([0.1863, 0.3072, 0.5065], abs=1e-4)
    assert scoring.attention([0.5, 0]) == pytest.approx([0.5, 0.5])
    assert scoring.attention([]) == []


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.floats(-1, 1), min_size=1, max_size=3))
def test_attention_is_shared_out_in_full(gains):
    assert sum(scoring.attention(gains)) == pytest.approx(1)


def test_exploration_fades_with_trials():
    assert [scoring.exploration(0, 0), scoring.exploration(9, 0), scoring.exploration(9, 3)] == pytest.approx(
        [0, 0.2276, 0.1138], abs=1e-4
    )


def test_weight_falls_with_distance_and_halves_for_another_device_or_dtype():
    assert scoring.weight(1, same_device=True, same_dtype=True) == pytest.approx(0.3679, abs=1e-4)
    assert scoring.weight(0, same_device=False, same_dtype=False) == 0.25


def test_a_vector_drifts_toward_its_wins():
    assert scoring.drift([0, 1], []) == [0, 1]
    assert scoring.drift([0, 1], [[1, 1], [1, 0]]) == pytest.approx([0.4, 0.8])


@pytest.mark.parametrize(
    ("recent", "bad"),
    [([-0.1] * 4, False), ([-0.1] * 4 + [0.1], True), ([-0.1] * 4 + [0.9], False), ([-0.9, 0, 0, 0, 0], False)],
)
def test_evidence_has_turned_bad_when_most_and_the_sum_are_losses(recent, bad):
    assert scoring.turned_bad(recent) is bad


FAMILIES = {
    "matmul": "mm addmm bmm baddbmm mv dot linear _addmm_activation _scaled_mm",
    "convolution": "convolution _convolution cudnn_convolution conv_transpose2d convolution_backward",
    "attention": "_scaled_dot_product_flash_attention_for_cpu _native_multi_head_attention",
    "norm": "native_layer_norm cudnn_batch_norm _native_batch_norm_legit native_group_norm _fused_rms_norm",
    "softmax": "_softmax _log_softmax _safe_softmax",
    "reduction": "sum mean amax max argmin var_mean logsumexp linalg_vector_norm",
    "pooling": "max_pool2d_with_indices _adaptive_avg_pool2d",
    "scan": "cumsum cumprod logcumsumexp",
    "elementwise": "add_ relu gelu maximum clamp_min log_sigmoid_forward _to_copy masked_fill",
    "loss": "mse_loss nll_loss_forward binary_cross_entropy_with_logits",
    "recurrent": "_cudnn_rnn mkldnn_rnn_layer _thnn_fused_lstm_cell",
    "indexing": "embedding index_select gather scatter_add",
    "layout": "cat clone constant_pad_nd triu",
    "sort": "sort topk",
    None: "empty empty_like zeros new_zeros _local_scalar_dense",
}


def test_aten_names_fall_into_their_families():
    wanted = {name: group for group, names in FAMILIES.items() for name in names.split()}
    assert {name: family(name) for name in wanted} == wanted


def test_situations_are_near_when_their_tasks_are_alike():
    def distance(**changes):
        return math.dist(Situation.of(passed(1.0)).vector, Situation.of(passed(1.0, **changes)).vector)

    assert 0 == distance(bandwidth=0.31) < distance(launches=20) < distance(device=CPU) < distance(operators=["mm"])
    assert len(expected(Applies())) == len(Situation.of(passed(1.0)).vector) == DIMENSIONS


def test_a_rejected_kernel_has_no_situation():
    with pytest.raises(ValueError, match="correct verdict"):
        Situation.of(failed("wrong"))
