"""Stand-ins for the recurrent operators during export, which would otherwise trace every step to learn a shape."""

from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

NAMESPACE = "kernelhub_recurrent"
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def _shapes(x: torch.Tensor, state: Any, *rest: Any) -> tuple[torch.Tensor, ...]:
    states, (both_ways, batch_first) = state if isinstance(state, list | tuple) else [state], rest[-2:]
    steps, batch = x.shape[:2][:: -1 if batch_first else 1]
    output = x.new_empty(steps, batch, states[0].shape[-1] * (1 + both_ways))
    return output.transpose(0, 1) if batch_first else output, *(each.new_empty(each.shape) for each in states)


_LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")
for _name in RECURRENT:
    _LIBRARY.define(_name + "(" + str(getattr(torch.ops.aten, _name).input._schema).partition("(")[2])
    _LIBRARY.impl(_name, _shapes, "Meta")


def standing_in() -> AbstractContextManager[Any]:
    cells = {f"{name}_cell": getattr(torch, f"{name}_cell") for name in RECURRENT}
    layers = {name: getattr(getattr(torch.ops, NAMESPACE), name) for name in RECURRENT}
    return mock.patch("torch.nn.modules.rnn._VF", SimpleNamespace(**cells, **layers))


def real(overload: Any) -> Any:
    return (
        getattr(torch.ops.aten, overload._opname).input if getattr(overload, "namespace", "") == NAMESPACE else overload
    )
