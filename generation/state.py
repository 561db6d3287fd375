"""What a model keeps of the text that it has read, by kind."""

import collections
import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Slots = list[list[list[int]]]
"""For each layer, the heads and the width of its keys, its values and any index over them."""


class Form(NamedTuple):
    """The layout of a model's state, as plain data."""

    slots: Slots
    kv_dtype: torch.dtype
    windows: list[int]
    """For each layer, how many positions a token sees, or 0 for all."""
    carried: list[Any]
    """For each recurrent tensor: its path in the model or the cache, a row's shape, its type."""
    device: torch.device

    @property
    def forgets(self) -> bool:
        """Whether going back in the text may need a snapshot."""
        return bool(self.carried) or any(self.windows)


class Entries:
    """Room for some layers' keys and values, from position `first` on."""

    def __init__(self, slots: Slots, form: Form, rows: int, first: int, capacity: int) -> None:
        self._slots, self._form, self.rows = slots, form, rows
        self.first, self.capacity = first, capacity
        shapes = collections.Counter((heads, width) for layer in slots for heads, width in layer)
        # An index is read past what a padded row has written.
        make = torch.zeros if any(layer[2:] for layer in slots) else torch.empty
        with torch.inference_mode(False):  # A later call may write to it in any mode.
            # Caches of one shape share a block, so that one look for an overflow covers them all.
            self._blocks = [
                make(count, rows, heads, capacity, width, dtype=form.kv_dtype, device=form.device)
                for (heads, width), count in shapes.items()
            ]
            free = dict(zip(shapes, map(iter, self._blocks), strict=True))
            self.layers = [[_with_scales(next(free[h, w])) for h, w in layer] for layer in slots]
            """For each layer and side a list: the cache, then its scales if it is int8."""
        self.tensors = [tensor for layer in self.layers for side in layer for tensor in side]

    @functools.cached_property
    def _halves(self) -> list[Any]:
        """Made late, because a rank traces its step on fake tensors, which have no bits."""
        halves = (x for x in self._blocks if x.dtype == torch.float16)
        return [x.numpy().view(np.uint16) if x.is_cpu else x for x in halves]

    def copy(self, first: int, stop: int, capacity: int, rows: Tensor | None = None) -> "Entries":
        """Of the positions from `first` to `stop`, and of all rows or those given."""
        count = self.rows if rows is None else len(rows)
        entries = Entries(self._slots, self._form, count, first, capacity)
        for new, old in zip(entries.tensors, self.tensors, strict=True) if stop > first else ():
            kept = old[:, :, first - self.first : stop - self.first]
            new[:, :, : stop - first] = kept if rows is None else kept[rows]
        return entries

    def move_rows(self, sources: Tensor, targets: Tensor, stop: int) -> None:
        sources, targets = sources.to(self._form.device), targets.to(self._form.device)
        scales = (side[1][None] for layer in self.layers for side in layer if side[1:])
        for block in (*self._blocks, *scales):
            held = block[:, :, :, : stop - self.first]
            held.index_copy_(1, targets, held.index_select(1, sources))

    def overflowed(self, start: int, stop: int) -> bool:
        """Whether float16 made one of these positions infinite. The logits may not show it."""
        span = slice(max(start - self.first, 0), stop - self.first)
        return any(_has_infinity(x[:, :, :, span]) for x in self._halves)


def _has_infinity(bits: Any) -> bool:
    """Two maxima need no temporaries, and rule out all but infinity and NaN."""
    if isinstance(bits, Tensor):
        return bool(bits.isinf().any())
    large = bits.view(np.int16).max(initial=0) >= 0x7C00 or bits.max(initial=0) >= 0xFC00
    return bool(large and ((bits & 0x7FFF) == 0x7C00).any())


def _with_scales(cache: Tensor) -> list[Tensor]:
    scaled = cache.dtype == torch.int8
    return [cache, cache.new_empty(cache.shape[:3], dtype=torch.float32)] if scaled else [cache]


def copies(tensors: list[Tensor], rows: Tensor | None = None) -> list[Tensor]:
    with torch.inference_mode(False):
        return [
            x.clone() if rows is None else x.index_select(0, rows.to(x.device)) for x in tensors
        ]


@dataclasses.dataclass(frozen=True, eq=False)
class State:
    """Its tensors never move. When one has to, a new state takes the others over."""

    form: Form
    whole: Entries
    """Of the layers that see all of the text."""
    recent: Entries
    """Of those with a window."""
    carried: list[Tensor]
    given: list[Tensor]
    """Made before the first step and only read, such as the keys of a cross-attention."""
    earliest: int = 0
    """A step from before this position would read slots of `recent` that were never filled."""

    @classmethod
    def empty(cls, form: Form, rows: int, capacity: int = 0, recent: int = 0) -> "State":
        def entries(windowed: bool, capacity: int) -> Entries:
            pairs = zip(form.slots, form.windows, strict=True)
            slots = [layer if bool(window) == windowed else [] for layer, window in pairs]
            return Entries(slots, form, rows, 0, capacity)

        with torch.inference_mode(False):
            carried = [
                torch.zeros(rows, *shape, dtype=dtype, device=form.device)
                for _, shape, dtype in form.carried
            ]
        return cls(form, entries(False, capacity), entries(True, recent), carried, [])

    @property
    def layers(self) -> list[list[list[Tensor]]]:
        return [a or b for a, b in zip(self.whole.layers, self.recent.layers, strict=True)]

    @property
    def tensors(self) -> list[Tensor]:
        """In the order of a plan's inputs."""
        entries = (tensor for layer in self.layers for side in layer for tensor in side)
        return [*entries, *self.carried, *self.given]

    def overflowed(self, start: int, stop: int) -> bool:
        return self.whole.overflowed(start, stop) or self.recent.overflowed(start, stop)
