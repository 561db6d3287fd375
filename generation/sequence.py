"""A sequence owns the tokens that a model has read, and the state that they left."""

import collections
import dataclasses
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = np.ndarray[Any, np.dtype[np.int64]]

Slots = list[list[list[int]]]
"""For each layer, the heads and the width of its keys and of its values."""


class State:
    """Room for the keys and values of `capacity` positions. It is not cleared."""

    def __init__(self, slots: Slots, dtype: torch.dtype, rows: int, capacity: int) -> None:
        self._form, self.capacity = (slots, dtype, rows), capacity
        shapes = collections.Counter((heads, width) for layer in slots for heads, width in layer)
        with torch.inference_mode(False):  # A later call may write to it in any mode.
            # Caches of one shape share a block, so that one look for an overflow covers them all.
            blocks = [
                torch.empty(count, rows, heads, capacity, width, dtype=dtype, device="cpu")
                for (heads, width), count in shapes.items()
            ]
            free = dict(zip(shapes, map(iter, blocks), strict=True))
            self.layers = [[_with_scales(next(free[h, w])) for h, w in layer] for layer in slots]
            """For each layer and side a list: the cache, then its scales if it is int8."""
        self.tensors = [tensor for layer in self.layers for side in layer for tensor in side]
        self._blocks = blocks

    @functools.cached_property
    def _halves(self) -> list[Any]:
        """Made late, because a rank traces its step on fake tensors, which have no bits."""
        return [x.numpy().view(np.uint16) for x in self._blocks if x.dtype == torch.float16]

    def resized(self, keep: int, capacity: int) -> "State":
        """A copy of the first `keep` positions."""
        state = State(*self._form, capacity)
        for new, old in zip(state.tensors, self.tensors, strict=True) if keep else ():
            new[:, :, :keep] = old[:, :, :keep]
        return state

    def overflowed(self, start: int, stop: int) -> bool:
        """Whether float16 made one of these positions infinite. The logits may not show it."""
        entries = (block[:, :, :, start:stop] for block in self._halves)
        return any(((bits & 0x7FFF) == 0x7C00).any() for bits in entries)


def _with_scales(cache: Tensor) -> list[Tensor]:
    scaled = cache.dtype == torch.int8
    return [cache, cache.new_empty(cache.shape[:3], dtype=torch.float32)] if scaled else [cache]


@dataclasses.dataclass(eq=False)
class Sequence:
    """One text, or the rows of one batch, which its logits processors have to see together."""

    ids: Array
    mask: Array
    state: State
    owner: Any
    """Equal for two runners if one can go on from the other's state."""

    def __len__(self) -> int:
        return int(self.ids.shape[1])

    def reserve(self, length: int, spare: int = 256) -> None:
        """Makes room for `length` positions. If it has to grow, then by at least `spare` more."""
        if self.state.capacity < length:
            self.state = self.state.resized(len(self), length + max(length // 4, spare))

    def cut_back(self, length: int) -> "Sequence":
        """The first `length` positions, which take the state over."""
        return dataclasses.replace(self, ids=self.ids[:, :length], mask=self.mask[:, :length])

    def shared_with(self, ids: Array, mask: Array) -> int:
        """How many of the first positions need no second reading. The last always does."""
        if len(ids) != len(self.ids):
            return 0
        count = min(len(self), ids.shape[1] - 1)
        same = (ids[:, :count] == self.ids[:, :count]) & (mask[:, :count] == self.mask[:, :count])
        return int(same.all(0).cumprod(0).sum())


class KVCache:
    """Carries a conversation from one call of `fxlathe.generate` or `stream` to the next.

    Pass the whole conversation each time. The tokens that it starts with, as far as they are those
    of the last call, are not read again. A cache serves one call at a time.
    """

    def __init__(self) -> None:
        self._sequence: Sequence | None = None

    def __copy__(self) -> "KVCache":
        """A branch of the conversation, with keys and values of its own."""
        branch, held = KVCache(), self._sequence
        if held is not None:
            state = held.state.resized(len(held), held.state.capacity)
            branch._sequence = dataclasses.replace(held, state=state)
        return branch

    def __deepcopy__(self, memo: Any) -> "KVCache":
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as an empty one: keys and values hold only for the weights that made them."""
        return KVCache, ()

    def __len__(self) -> int:
        """The number of positions held."""
        return 0 if self._sequence is None else len(self._sequence)
