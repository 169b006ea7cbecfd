"""Joins a forward and a backward function, each made of kernels, into one step of autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Pass = Callable[..., Sequence[Any]]


class Fused(torch.autograd.Function):
    """`Fused.apply(forward, backward, saved, *tensors)`. Both functions are given contiguous, aligned tensors.

    `backward` takes the gradients of the results, then those of the tensors and results that `saved` numbers.
    """

    @staticmethod
    def forward(ctx: Any, forward: Pass, backward: Pass, saved: Sequence[int], *tensors: torch.Tensor) -> Any:
        given = [_dense(tensor) for tensor in tensors]
        results = forward(*given)
        given += results
        ctx.run_backward = backward
        ctx.save_for_backward(*[given[index] for index in saved])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        if torch.is_grad_enabled():  # `once_differentiable` would let a gradient penalty pass for a constant.
            raise RuntimeError("A generated kernel has no second derivative. Use the reference with create_graph=True.")
        return None, None, None, *ctx.run_backward(*map(_dense, gradients), *ctx.saved_tensors)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if torch.compiler.is_compiling() or tensor.data_ptr() % 16 == 0:
        return tensor.contiguous()
    return tensor.clone(memory_format=torch.contiguous_format)
