"""Memory for weights: large pages spare the faults at first, and the address translations later."""

import ctypes
import functools
import mmap
from collections.abc import Sequence
from typing import Any

import torch

_WORTH_ASKING = 1 << 19  # Neighbours in the heap share a large page.


@functools.cache
def madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function


def empty_in_large_pages(shape: Sequence[int], dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    """`torch.empty` on the CPU, in large pages where the system offers them."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if tensor.nbytes >= _WORTH_ASKING and hasattr(mmap, "MADV_HUGEPAGE"):
        before = tensor.data_ptr() % mmap.PAGESIZE
        madvise()(tensor.data_ptr() - before, before + tensor.nbytes, mmap.MADV_HUGEPAGE)
    return tensor
