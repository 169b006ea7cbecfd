"""Makes memory behave alike in every party: kept when freed, and poisoned when fresh."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from apps.benchmarks.judge import driver
from apps.benchmarks.judge.sandbox import libc

M_TRIM_THRESHOLD, M_MMAP_MAX, M_PERTURB = -1, -4, -6


def retain_freed_memory() -> None:
    """Left alone, glibc's history decides whether a call pays for page faults, which can double its time."""
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


@contextmanager
def poisoned_host_memory(wanted: bool) -> Iterator[None]:
    """New allocations read as 3.4e38. Filling them takes time, so this is for calls that are not timed."""
    libc.mallopt(M_PERTURB, 0x80 * wanted)
    try:
        yield
    finally:
        libc.mallopt(M_PERTURB, 0)


def poison_free_gpu_memory(most: int = sys.maxsize) -> None:
    """What torch hands out next reads as NaN, for `most` bytes of each free block."""
    for segment in torch.cuda.memory_snapshot():
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "inactive" and not any(segment["segment_pool_id"]):
                driver.at(address, min(block["size"], most)).view(torch.int64).fill_(-1)
            address += block["size"]
