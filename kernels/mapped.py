"""Reads parts of a tensor that may be mapped from a file, and neither loads nor keeps the rest.

A page fault reads far around itself, and mapped pages count towards a process's memory until the
system runs short. Only Linux is told better. None of this changes any byte.
"""

import contextlib
import mmap
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from torch import Tensor

from fxlathe.kernels.memory import madvise
from fxlathe.kernels.torch_private import address_of, has_plain_storage

# One request loads no more than the device's read-ahead, which is seldom less than this.
_REQUEST = 1 << 17
# The top three bits of an entry of /proc/self/pagemap: present, swapped, and a file's page.
_FLAGS_SHIFT, _ABSENT, _OF_A_FILE = 61, 0b000, 0b101


def _pages(start: int, size: int) -> tuple[int, int]:
    return start - start % mmap.PAGESIZE, start + size + -(start + size) % mmap.PAGESIZE


def _load(part: Tensor) -> None:
    count, pitch, size = len(part), part.stride(0) * part.itemsize, part[:1].nbytes
    if count and pitch - size < mmap.PAGESIZE:  # No page lies wholly between two rows.
        count, size = 1, (count - 1) * pitch + size
    for row in range(count):
        start, stop = _pages(address_of(part) + row * pitch, size)
        for at in range(start, stop, _REQUEST):
            madvise()(at, min(_REQUEST, stop - at), mmap.MADV_WILLNEED)


def _let_go(start: int, stop: int) -> None:
    """Only if all pages are a file's. Any that was written to, or has no file, would be lost."""
    with contextlib.suppress(OSError), Path("/proc/self/pagemap").open("rb") as file:
        file.seek(start // mmap.PAGESIZE * 8)
        count = (stop - start) // mmap.PAGESIZE
        flags = np.frombuffer(file.read(count * 8), np.uint64) >> np.uint64(_FLAGS_SHIFT)
        if len(flags) == count and set(flags.tolist()) - {_ABSENT} == {_OF_A_FILE}:
            madvise()(start, stop - start, mmap.MADV_DONTNEED)


def private_mappings() -> list[range]:
    """The addresses of files' pages of which a write would change only this process's copy."""
    if sys.platform != "linux":
        return []
    lines = (line.split() for line in Path("/proc/self/maps").read_bytes().splitlines())
    spans = (span for span, mode, _, _, inode, *_ in lines if mode == b"rw-p" and inode != b"0")
    return [range(*(int(bound, 16) for bound in span.split(b"-"))) for span in spans]


@contextlib.contextmanager
def reading(data: Tensor, parts: Iterable[Tensor]) -> Iterator[None]:
    """For code that copies these views of a tensor, whose rows are dense, and needs it no more."""
    advised = sys.platform == "linux" and data.is_cpu and has_plain_storage(data)
    advised = advised and data.is_contiguous()
    for part in parts if advised else ():
        _load(part)
    yield
    if advised:
        _let_go(*_pages(address_of(data), data.nbytes))
