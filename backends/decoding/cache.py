"""The keys and values of a conversation."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = np.ndarray[Any, np.dtype[np.int64]]

Slots = list[list[list[int]]]
"""For each layer, the heads and the width of its keys and of its values."""


def allocate(slots: Slots, batch: int, capacity: int, dtype: torch.dtype) -> list[Any]:
    """For each layer and side a list: the cache, then its scales if it is int8. Not cleared."""

    def side(heads: int, width: int) -> list[Tensor]:
        cache = torch.empty(batch, heads, capacity, width, dtype=dtype, device="cpu")
        scaled = dtype == torch.int8
        return [cache, cache.new_empty(cache.shape[:3], dtype=torch.float32)][: 1 + scaled]

    with torch.inference_mode(False):  # A later call may write to it in any mode.
        return [[side(*shape) for shape in layer] for layer in slots]


@dataclasses.dataclass
class Past:
    """What a decoder has read, and the state that this left it in."""

    ids: Array
    mask: Array
    owner: Any
    state: Any = None

    def shared_with(self, owner: Any, ids: Array, mask: Array) -> int:
        """How many of the first positions need no second reading. The last always does."""
        if owner != self.owner or len(ids) != len(self.ids):
            return 0
        count = min(self.ids.shape[1], ids.shape[1] - 1)
        same = (ids[:, :count] == self.ids[:, :count]) & (mask[:, :count] == self.mask[:, :count])
        return int(same.all(0).cumprod(0).sum())


class KVCache:
    """Carries a conversation from one call of `fxlathe.generate` or `stream` to the next.

    Pass the whole conversation each time. The tokens that it starts with, as far as they are those
    of the last call, are not read again. A cache serves one call at a time.
    """

    def __init__(self) -> None:
        self._past: Past | None = None

    def __len__(self) -> int:
        """The number of positions held."""
        return 0 if self._past is None else self._past.ids.shape[1]
