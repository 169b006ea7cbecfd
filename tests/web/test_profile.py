from django.utils.html import strip_tags

from apps.benchmarks.judge.counters import METRICS
from apps.benchmarks.judge.verdict import KernelTime
from apps.benchmarks.models import Evaluation
from tests.memory.verdicts import passed
from tests.web.world import kernel_of


def shown(client, owner, revision, device, part):
    evaluation = Evaluation.objects.record(revision, kernel_of(revision), device, passed(2, kernels=[part]))
    client.force_login(owner)
    return " ".join(strip_tags(client.get(evaluation.get_absolute_url()).text.replace("</td>", " ")).split())


def test_a_gpu_profile_shows_every_counter_and_the_telling_part_of_a_name(client, owner, revision, device):
    counters = {name: 11.0 + index for index, name in enumerate(METRICS)}
    name = "void at::native::(anonymous namespace)::pool<at::Half>(int)"
    text = shown(client, owner, revision, device, KernelTime(name, 1, 1, False, occupancy=0.99, counters=counters))
    assert [name for name, value in counters.items() if f" {value:.0f}{'%' * ('percent' in name)} " not in text] == []
    assert " pool&lt;Half&gt;(int) " in text


def test_an_occupancy_that_was_not_measured_is_not_shown_as_zero(client, owner, revision, device):
    text = shown(client, owner, revision, device, KernelTime("gemm", 1, 1, False, registers=254))
    assert "254 0 bytes 0 bytes – " in text
    assert "Hardware counters" not in text
