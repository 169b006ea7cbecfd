"""Finds, builds and checks the library's examples. Free of Django, so that a bare GPU host can run it.

A case is a generator named after its strategy. It takes the built example and a Draw, and yields
(got, exact) pairs, with the allowed error as a third item where the dtype's own does not apply.
"""

import importlib.util
from dataclasses import dataclass
from pathlib import Path

import torch

from kernelhub import runtime

LIBRARY = Path(__file__).parents[2] / "apps/memory/library"
ALLOWED = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
# The judge's scales, each with the least error that it allows there.
SCALES = {1.0: 0.0, 16.0: 0.0, 1e-5: 1e-2, 1e5: 1e-2}


def kind(path):
    if path.suffix == ".py":
        return "triton" if "import triton" in path.read_text() else "pytorch"
    return {".cu": "cuda", ".cpp": "cpp"}[path.suffix]


# A folder with a recipe is exercised through that recipe.
PATHS = {p.parent.name: p for p in sorted(LIBRARY.glob("*/*/example.*")) if not p.with_name("recipe.py").exists()}


def slugs(language):
    return [slug for slug, path in PATHS.items() if kind(path) == language]


def build(slug):
    path = PATHS[slug]
    if path.suffix != ".py":
        return getattr(runtime, kind(path))(path.read_text())
    spec = importlib.util.spec_from_file_location(slug, path)
    module = importlib.util.module_from_spec(spec)
    exec(compile(path.read_text(), path, "exec"), vars(module))  # An import would leave bytecode in the library.
    return module


@dataclass
class Draw:
    """Signed values from the host's generator, so that every device sees the same ones."""

    device: str
    scale: float = 1.0

    def input(self, *shape):
        return self.weight(*shape) * self.scale

    def weight(self, *shape):
        return torch.randn(shape).to(self.device)

    def indices(self, limit, *shape):
        return torch.randint(limit, shape).to(self.device)

    def poisoned(self, *shape, dtype=torch.float32):
        return torch.full(shape, torch.nan if dtype.is_floating_point else -1, dtype=dtype, device=self.device)


def error(got, exact):
    """The judge's measure. It is NaN if `got` holds one, and so passes no comparison."""
    got, exact = got.cpu().double(), exact.cpu().double()
    relative = (got - exact).abs() / (exact.abs() + exact.square().mean().sqrt())
    return torch.where(got == exact, 0.0, relative).max().item()


@torch.no_grad()
def check(cases, slug, device):
    example = build(slug)
    for scale, floor in SCALES.items():
        torch.manual_seed(0)
        results = list(getattr(cases, slug)(example, Draw(device, scale)))
        assert results
        for number, (got, exact, *own) in enumerate(results):
            assert got.shape == exact.shape
            allowed = max(floor, *own or [ALLOWED[got.dtype]]) if got.is_floating_point() else 0
            found = error(got, exact)
            assert found <= allowed, f"{slug}, result {number} at scale {scale:g}: error {found:.2g} > {allowed:g}"
