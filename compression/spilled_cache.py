"""Keys and values in a file, for transformers' `generate`. Only one layer's are ever mapped."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from fxlathe.compression.spill import Region, Spill


class _SpilledLayer(DynamicLayer):
    """Stored by position, so that a step appends and all that it reads lies together."""

    def __init__(self, spill: Spill, capacity: int) -> None:
        self._spill, self._capacity, self._length = spill, capacity, 0
        self._regions: list[Region] = []
        self.is_initialized = False

    def _read(self, which: int) -> Tensor | None:
        return self._regions[which].rows(0, self._length)().movedim(0, -2) if self._length else None

    keys = property(lambda self: self._read(0))
    values = property(lambda self: self._read(1))

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        new = [states.movedim(-2, 0) for states in (key_states, value_states)]
        if not self.is_initialized:
            self._regions = [self._spill.reserve((self._capacity, *x.shape[1:]), x) for x in new]
            self.is_initialized, self.device = True, key_states.device
        start, self._length = self._length, self._length + len(new[0])
        if self._length > self._capacity:
            raise ValueError("its cache holds more positions than it was given tokens.")
        for region, states in zip(self._regions, new, strict=True):
            region.rows(start, self._length).write(states)
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self._length


def spill_cache(cache: Any, spill: Spill, capacity: int) -> None:
    """Takes over an empty cache's plain layers, and those whose windows would never slide."""
    layers = getattr(cache, "layers", [])
    for at, layer in enumerate(layers):
        is_wide = type(layer) is DynamicSlidingWindowLayer and layer.sliding_window >= capacity
        if (is_wide or type(layer) is DynamicLayer) and not layer.is_initialized:
            layers[at] = _SpilledLayer(spill, capacity)
