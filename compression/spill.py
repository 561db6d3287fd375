"""Keeps tensors in a file until they are needed, so that memory does not grow with a model's depth.

Reading maps the file, and the mapping goes with the tensor. So what is put aside costs only the
system's cache, which gives way when memory is short.
"""

import contextlib
import ctypes
import dataclasses
import mmap
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from fxlathe.compression.lazy import LazyWeight, Stored
from fxlathe.formats.layout import ALIGNMENT, round_up
from fxlathe.kernels.memory import memory_of

_RELEASE_BYTES = 1 << 24

Kept = Callable[[], Tensor]
"""Gives a tensor that was put aside, on the device that it came from."""


def release_free_memory() -> None:
    """glibc keeps what each thread frees for that thread, which adds up to gigabytes here."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


class WorkFile:
    """An open file of bare values. It closes when nothing refers to it."""

    def __init__(self, file: IO[bytes], folder: Path) -> None:
        self.file, self._folder = file, folder
        self.close = weakref.finalize(self, file.close)

    @contextlib.contextmanager
    def writing(self, offset: int) -> Iterator[Callable[[bytes | memoryview], None]]:
        def write(data: bytes | memoryview) -> None:
            rest = memoryview(data)
            while rest:  # An unbuffered file may take only a part.
                rest = rest[self.file.write(rest) :]

        try:
            self.file.seek(offset)
            yield write
        except OSError as error:
            raise OSError(
                error.errno,
                f"cannot write working files in {self._folder}: {error.strerror}. Make room "
                "there, or put the output on another disk.",
            ) from error


@dataclasses.dataclass(frozen=True)
class Region:
    """A contiguous tensor's place in a file. As a `Kept`, it gives the tensor."""

    source: WorkFile
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def rows(self, start: int, stop: int) -> "Region":
        offset = self.offset + self.nbytes // self.shape[0] * start
        return Region(self.source, offset, (stop - start, *self.shape[1:]), self.dtype, self.device)

    def write(self, tensor: Tensor) -> None:
        values = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        assert values.nbytes == self.nbytes
        with self.source.writing(self.offset) as write:
            write(memory_of(values))

    def on_cpu(self) -> Tensor:
        if not (nbytes := self.nbytes):
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        before, number = self.offset % mmap.ALLOCATIONGRANULARITY, self.source.file.fileno()
        pages = mmap.mmap(
            number, before + nbytes, access=mmap.ACCESS_COPY, offset=self.offset - before
        )
        return torch.frombuffer(pages, dtype=self.dtype, offset=before).view(self.shape)

    def __call__(self) -> Tensor:
        return self.on_cpu().to(self.device)


def as_weight(kept: Kept) -> Tensor:
    """A tensor for a module to hold. If it is in a file, it stays there."""
    if not isinstance(kept, Region):
        return kept()
    *outer, cols = kept.shape
    flat = dataclasses.replace(kept, shape=(torch.Size(outer).numel(), cols))
    stored = Stored(flat.shape[0], cols, lambda start, stop: flat.rows(start, stop).on_cpu())
    return LazyWeight.of(stored, kept.dtype, outer).to(kept.device)


class Spill:
    """Its file has no name, so that a kill leaves nothing. With no folder, tensors stay put."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder, self._end = folder, 0
        if folder is not None:
            file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
            self._file = WorkFile(file, folder)

    def reserve(self, shape: tuple[int, ...], like: Tensor) -> Region:
        region = Region(self._file, self._end, shape, like.dtype, like.device)
        self._end += round_up(region.nbytes, ALIGNMENT)
        return region

    def keep(self, tensor: Tensor) -> Kept:
        """What comes back is contiguous."""
        if self.folder is None:
            return tensor.contiguous
        region = self.reserve(tuple(tensor.shape), tensor)
        region.write(tensor)
        # Small things that last, such as autograd's nodes, keep freed blocks from being used again.
        if region.offset // _RELEASE_BYTES != self._end // _RELEASE_BYTES:
            release_free_memory()
        return region

    def clear(self) -> None:
        """Lets later tensors take the place of all so far, which must not be read again."""
        self._end = 0

    @contextlib.contextmanager
    def saving_for_backward(self) -> Iterator[None]:
        """Puts aside what autograd saves. Parameters are held anyway."""

        def pack(tensor: Tensor) -> Kept:
            plain = type(tensor) is Tensor and tensor.layout == torch.strided
            if not (plain and tensor.numel()):
                return lambda: tensor
            # With its strides, since a backward kernel may rely on those that its forward chose.
            shape, strides = tensor.shape, tensor.stride()
            span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
            kept = self.keep(tensor.detach().as_strided((span,), (1,)))
            return lambda: kept().as_strided(shape, strides)

        hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept())
        with contextlib.nullcontext() if self.folder is None else hooks:
            yield
