"""Reads and writes a stopped party's tensors where they lie. Nothing of the arbiter's is ever mapped into a party."""

import ctypes
import os

import psutil
import torch

from apps.benchmarks.judge import driver
from apps.benchmarks.judge.layout import Block, Layout
from apps.benchmarks.judge.sandbox import libc

Span = ctypes.c_size_t * 2
LARGEST_TRANSFER = 1 << 30
LARGEST_BLOCK = psutil.virtual_memory().total // 4


class Unreadable(Exception):
    """A party described memory that it does not have."""


class Remote:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._attached: dict[bytes, torch.Tensor] = {}

    def read(self, block: Block) -> torch.Tensor:
        """A block's bytes: on a GPU the memory itself, on the host a copy."""
        if not block.handle:
            if block.size > LARGEST_BLOCK:
                raise Unreadable(f"a tensor of {block.size:,} bytes is too large to check")
            data = torch.empty(block.size, dtype=torch.uint8)
            self._transfer("process_vm_readv", block, data)
            return data
        try:
            if block.handle not in self._attached:
                self._attached[block.handle] = driver.attach(block.handle)
        except (driver.DriverError, OSError, ValueError) as error:
            raise Unreadable(str(error)) from error
        whole = self._attached[block.handle]
        if block.address + block.size > len(whole):
            raise Unreadable("a tensor reaches past its allocation")
        return driver.at(whole.data_ptr() + block.address, block.size)

    def write(self, block: Block, data: torch.Tensor) -> None:
        if block.size != len(data):
            raise Unreadable("a buffer has the wrong size")
        if not block.handle:
            self._transfer("process_vm_writev", block, data.cpu())
        elif (target := self.read(block)).data_ptr() != data.data_ptr():
            target.copy_(data)

    def tensors(self, layout: Layout) -> dict[str, torch.Tensor]:
        blocks = [self.read(block) for block in layout.blocks]
        try:
            return {path: view.over(blocks[view.block]) for path, view in layout.views.items()}
        except (RuntimeError, LookupError, TypeError) as error:
            raise Unreadable(f"a tensor does not fit its storage: {error}") from error

    def release(self) -> None:
        """Let go of GPU memory, which stays taken for as long as it is attached. Earlier reads are void after this."""
        if self._attached:
            torch.cuda.synchronize()
        while self._attached:
            driver.detach(self._attached.popitem()[1])

    def _transfer(self, call: str, block: Block, data: torch.Tensor) -> None:
        for start in range(0, block.size, LARGEST_TRANSFER):
            size = min(LARGEST_TRANSFER, block.size - start)
            ours, theirs = Span(data.data_ptr() + start, size), Span(block.address + start, size)
            one, none = ctypes.c_ulong(1), ctypes.c_ulong(0)
            if getattr(libc, call)(self.pid, ours, one, theirs, one, none) != size:
                raise Unreadable(os.strerror(ctypes.get_errno()))
