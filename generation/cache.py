"""The keys and values of a conversation."""

import collections
import dataclasses
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = np.ndarray[Any, np.dtype[np.int64]]

Slots = list[list[list[int]]]
"""For each layer, the heads and the width of its keys and of its values."""


def _blocks(slots: Slots, batch: int, capacity: int, dtype: torch.dtype) -> list[Tensor]:
    """Caches of one shape share a block, so that one look covers them all."""
    shapes = collections.Counter((heads, width) for layer in slots for heads, width in layer)
    return [
        torch.empty(count, batch, heads, capacity, width, dtype=dtype, device="cpu")
        for (heads, width), count in shapes.items()
    ]


def allocate(slots: Slots, batch: int, capacity: int, dtype: torch.dtype) -> list[Any]:
    """For each layer and side a list: the cache, then its scales if it is int8. Not cleared."""

    def side(heads: int, width: int) -> list[Tensor]:
        return _with_scales(torch.empty(batch, heads, capacity, width, dtype=dtype, device="cpu"))

    return [[side(*shape) for shape in layer] for layer in slots]


def _with_scales(cache: Tensor) -> list[Tensor]:
    scaled = cache.dtype == torch.int8
    return [cache, cache.new_empty(cache.shape[:3], dtype=torch.float32)] if scaled else [cache]


class State(list[Tensor]):
    """The tensors of `allocate`, flat."""

    def __init__(self, slots: Slots, batch: int, capacity: int, dtype: torch.dtype) -> None:
        self._form, self.capacity = (slots, batch, dtype), capacity
        with torch.inference_mode(False):  # A later call may write to it in any mode.
            blocks = _blocks(slots, batch, capacity, dtype)
            free = {(block.shape[2], block.shape[4]): iter(block) for block in blocks}
            for heads, width in itertools.chain(*slots):
                self.extend(_with_scales(next(free[heads, width])))
        self._halves = [x.numpy().view(np.uint16) for x in blocks if dtype == torch.float16]

    def resized(self, keep: int, capacity: int) -> "State":
        """A copy of the first `keep` positions."""
        slots, batch, dtype = self._form
        state = State(slots, batch, capacity, dtype)
        for new, old in zip(state, self, strict=True):
            new[:, :, :keep] = old[:, :, :keep]
        return state

    def overflowed(self, start: int, stop: int) -> bool:
        """Whether float16 made one of these positions infinite. The logits may not show it."""
        entries = (block[:, :, :, start:stop] for block in self._halves)
        return any(((bits & 0x7FFF) == 0x7C00).any() for bits in entries)


@dataclasses.dataclass
class Past:
    """What a decoder has read, and the state that this left it in."""

    ids: Array
    mask: Array
    owner: Any
    state: State | None = None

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

    def __copy__(self) -> "KVCache":
        """A branch of the conversation, with keys and values of its own."""
        twin, past = KVCache(), self._past
        if past is not None and past.state is not None:
            state = past.state.resized(len(self), past.state.capacity)
            twin._past = dataclasses.replace(past, state=state)
        return twin

    def __deepcopy__(self, memo: Any) -> "KVCache":
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as an empty one: keys and values hold only for the weights that made them."""
        return KVCache, ()

    def __len__(self) -> int:
        """The number of positions held."""
        return 0 if self._past is None else self._past.ids.shape[1]
