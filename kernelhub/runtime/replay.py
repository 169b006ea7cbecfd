"""Tells a kernel when a CUDA graph of its own must stand aside."""

from contextvars import ContextVar

import torch

IN_OPERATOR = ContextVar("in_operator", default=False)  # A compiled model is calling.


def may_replay() -> bool:
    """False under an outer capture or compile, which must see the launches themselves."""
    if torch.compiler.is_compiling() or IN_OPERATOR.get():
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
