"""The memory under tensors."""

import ctypes
import functools
import mmap
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fxlathe.kernels.torch_private import address_of

_WORTH_ASKING = 1 << 19  # Neighbours in the heap share a large page.


@functools.cache
def madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function


def empty_in_large_pages(shape: Sequence[int], dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    """`torch.empty` on the CPU, in large pages if there are any: they spare faults and misses."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if tensor.nbytes >= _WORTH_ASKING and hasattr(mmap, "MADV_HUGEPAGE"):
        before = tensor.data_ptr() % mmap.PAGESIZE
        madvise()(tensor.data_ptr() - before, before + tensor.nbytes, mmap.MADV_HUGEPAGE)
    return tensor


def distinct_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Tied tensors count once."""
    return sum({address_of(tensor): tensor.nbytes for tensor in tensors}.values())


def memory_of(tensor: torch.Tensor) -> memoryview:
    """A contiguous CPU tensor's bytes, while it lives. torch would take `numpy()` for a write."""
    if not tensor.nbytes:
        return memoryview(b"")
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(address_of(tensor))).cast("B")
