"""A model's weights by name, read when they are asked for, wherever they lie.

A plain tensor is a `LazyTensor` too, so a live model's source is `dict(model.named_parameters())`.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor


class LazyTensor(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def __getitem__(self, rows: slice, /) -> Tensor:
        """Reads a range of the first axis."""


WeightSource = Mapping[str, LazyTensor]

# Small enough to stay in cache from the read, through an encoder, to the write.
_PIECE_VALUES = 1 << 20


def pieces_of(tensor: LazyTensor) -> Iterator[Tensor]:
    """All the rows in order, with only a few of them in memory at a time."""
    step = max(_PIECE_VALUES // math.prod(tensor.shape[1:]), 1)
    for first in range(0, tensor.shape[0], step):
        yield tensor[first : first + step]
