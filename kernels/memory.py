"""Memory for data that is streamed: large pages spare the address translations."""

import contextlib
import mmap

import torch

_LARGE_PAGE = 2 << 20


def empty_bytes(count: int) -> torch.Tensor:
    """An uninitialised uint8 tensor on the CPU, in large pages where the system offers them."""
    if count < _LARGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(count, dtype=torch.uint8, device="cpu")
    region = mmap.mmap(-1, count, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # A kernel built without large pages.
        region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8)
