import math
from dataclasses import dataclass
from functools import wraps
from operator import attrgetter
from threading import Lock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from apps.benchmarks.judge import loading
from apps.benchmarks.judge.verdict import Job, Outcome
from kernelhub.capture import CaptureError, capture

FLOOR = 0.125


def rotated(x: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


@dataclass
class Config:
    width: int = 16
    heads: int = 2
    secret: str = "Quokka"


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + FLOOR)


class Layer(nn.Module):
    @property
    def size(self):
        return self.config.width // self.config.heads

    def never_called(self):
        return pytest.main


class Block(Layer):
    """In the manner of Hugging Face's."""

    def __init__(self, config: Config):
        super().__init__()
        self.config, self.lock, self.act = config, Lock(), lambda x: F.gelu(x) * math.pi
        self.norms = nn.ModuleList([Norm(config.width), nn.LayerNorm(config.width)])
        self.qkv = nn.ModuleDict({name: nn.Linear(config.width, config.width, bias=False) for name in ("q", "k")})
        self.qkv["k"].weight = self.qkv["q"].weight
        self.register_buffer("scale", torch.linspace(1, 2, config.width), persistent=False)

    def forward(self, hidden_states, attention_mask=None, position_embeddings=None, use_cache=False, **kwargs):
        x, (cos, sin) = self.norms[0](hidden_states) * self.scale, position_embeddings
        q, k = (self.qkv[name](x).unflatten(-1, (-1, self.size)).transpose(1, 2) for name in "qk")
        x = F.scaled_dot_product_attention(q * cos + rotated(q) * sin, k, k, attention_mask)
        return (self.norms[1](self.act(x.transpose(1, 2).flatten(2))) + hidden_states, None)


def test_a_block_with_keywords_and_helpers_becomes_a_task_that_the_judge_accepts(judge, tmp_path):
    block = Block(Config()).eval()
    with capture(block) as seen:
        for tokens in (12, 1, 1, 1, 5):
            mask = {"attention_mask": torch.full([tokens, tokens], -math.inf).triu(1)} if tokens > 1 else {}
            block(torch.randn(2, tokens, 16), position_embeddings=tuple(torch.randn(2, tokens, 8)), **mask, extra=True)
    seen.write(tmp_path / "task.py")
    source = (tmp_path / "task.py").read_text()
    assert not any(word in source for word in ("tests", "kernelhub.", "Quokka", "never_called"))
    task = loading.load(source, "task")
    assert task.WORKLOADS == [
        ({"call": "a", "hidden_states_dim1": 5}, 1),
        ({"call": "a", "hidden_states_dim1": 12}, 1),
        ({"call": "b"}, 3),
    ]
    assert torch.equal(task.get_inputs("a", 3)[1], torch.full([3, 3], -math.inf).triu(1))
    model = task.Model()
    model.load_state_dict(block.state_dict())
    assert model.qkv["k"].weight is model.qkv["q"].weight
    verdict = judge.evaluate(Job(source, workload=0))
    assert (verdict.verdict, verdict.reason) == (Outcome.CORRECT, "")


def test_one_of_pytorchs_layers_keeps_its_state_dict_and_at_most_sixteen_workloads():
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True, dtype=torch.bfloat16).eval()
    with capture(layer) as seen, torch.no_grad():
        for tokens in [*range(2, 30), 20, 20]:
            padding = torch.arange(tokens).expand(3, -1) >= tokens - 1
            layer(torch.randn(3, tokens, 16).bfloat16(), src_key_padding_mask=padding)
    task = loading.load(seen.source(), "task")
    counts = {axes["src_dim1"]: count for axes, count in task.WORKLOADS}
    assert (len(counts), min(counts), max(counts), sum(counts.values())) == (16, 2, 29, 30)
    assert counts[20] >= 3
    model, (x, padding) = task.Model().eval(), task.get_inputs(7)
    model.load_state_dict(layer.state_dict())
    assert torch.equal(model(x, padding), layer(x, src_key_padding_mask=padding))
    assert not layer._forward_pre_hooks


def test_capturing_leaves_the_live_module_and_its_random_numbers_alone():
    model = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(3), nn.Dropout(), nn.LSTM(4, 4))
    with capture(model) as seen:
        model(torch.tensor([[1, 2, 8], [3, 4, 5]]))
    state, random = {name: x.clone() for name, x in model.state_dict().items()}, torch.get_rng_state()
    source = seen.source()
    assert "--mode train" in source
    assert "WORKLOADS" not in source
    assert "torch.randint(1, 9, [2, 3]" in source
    torch.testing.assert_close(model.state_dict(), state)
    assert torch.equal(random, torch.get_rng_state())


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cos", torch.arange(8192.0).cos(), persistent=False)
        self.sin, self.calls, self.log = torch.arange(8192.0).sin(), 0, []
        self.frozen = nn.Linear(3, 3).requires_grad_(False)

    def forward(self, x):
        self.calls += 1
        self.log.append(0)
        return self.frozen(x) * self.cos[:3] + self.sin[:3]


def test_a_table_too_large_to_write_must_be_loaded_and_the_modules_attributes_are_kept():
    with capture(live := Rotary()) as seen:
        live(x := torch.randn(3))
    model = loading.load(seen.source(), "task").Model()
    assert (live.calls, live.log, model.frozen.weight.requires_grad) == (1, [0], False)
    with pytest.raises(RuntimeError, match=r'Missing key.*"cos", "sin"'):
        model.load_state_dict(live.state_dict())
    model.load_state_dict({name: attrgetter(name)(live) for name in model.state_dict()})
    assert torch.equal(model(x), live(x))


def halved(forward):
    return wraps(forward)(lambda self, x: forward(self, x) / 2)


class Faint(nn.Module):
    @halved
    def forward(self, x):
        return x * 1e-6


class Locks(nn.Module):
    def __init__(self):
        super().__init__()
        self.lock = Lock()

    def forward(self, x, cache=None):
        with self.lock:
            return x + 1


def hooked():
    model = nn.Sequential(nn.ReLU())
    model[0].register_forward_hook(lambda module, args, result: result + 1)
    return model


@pytest.mark.parametrize(
    ("make", "call", "message"),
    [
        (nn.ReLU, lambda model, x: model.forward(x), "never called"),
        (Locks, lambda model, x: model(x, cache=Config()), "`cache` is a Config"),
        (Locks, lambda model, x: model(x), r"left out: self\.lock: a lock cannot be written"),
        (hooked, lambda model, x: model(x), r"left out: the hooks of self\[0\]"),
        (Faint, lambda model, x: model(x), "left out: @halved on Faint.forward"),
        (lambda: nn.Sequential(nn.Dropout(1).eval()), lambda model, x: model(x), r"the mode of self\[0\]"),
        (
            lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)),
            lambda model, x: model(x),
            "ParametrizedLinear",
        ),
        (nn.ReLU, torch.autocast("cpu")(lambda model, x: model(x)), "under autocast"),
        (nn.Identity, lambda model, x: model(x.to_sparse()), "not a plain dense tensor"),
        (Locks, lambda model, x: [model(x, cache=step / 7) for step in range(5)], "over 4 kinds"),
    ],
)
def test_what_cannot_be_captured_is_named_and_nothing_is_written(make, call, message, tmp_path):
    with capture(model := make()) as seen:
        call(model, torch.randn(3))
    with pytest.raises(CaptureError, match=message):
        seen.write(tmp_path / "task.py")
    assert not list(tmp_path.iterdir())
