"""A tensor that is still in its file: safetensors, a raw .bin and .sbs files are read this way."""

import dataclasses
import math
from pathlib import Path

import torch
from torch import Tensor

from fxlathe.kernels.memory import memory_of


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A `LazyTensor` whose values lie in row-major order from `offset` on."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.uint8

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, start: int, stop: int) -> "StoredTensor":
        offset = self.offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return StoredTensor(self.path, offset, (stop - start, *self.shape[1:]), self.dtype)

    def read(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self.offset)
            if self.nbytes and file.readinto(memory_of(tensor)) != self.nbytes:
                raise ValueError(f"{self.path} became shorter while it was being read.")
        return tensor

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, step = rows.indices(self.shape[0])
        return self.rows(start, max(start, stop)).read()[::step]

    def __bytes__(self) -> bytes:
        return self.read().flatten().view(torch.uint8).numpy().tobytes()
