"""Stands in for transformers' cache in a trace. It is a copy whose layers write to a `State`."""

import copy
import functools
import types
from typing import Any

from torch import Tensor
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DummyLayer,
    DynamicCompressedLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionCacheLayerMixin,
)

from fxlathe.generation.errors import UntraceableError
from fxlathe.generation.state import Slots
from fxlathe.kernels.cache import extend_cache

OTHER_STATE = "its state is not keys and values, or tensors of a fixed size"

PARTS = (Cache, CacheLayerMixin, LinearAttentionCacheLayerMixin, DummyLayer)
_APPENDS = (DynamicLayer.update, DynamicSlidingWindowLayer.update)
_UNWRITTEN = types.SimpleNamespace(numel=lambda: 1)
"""Tells only that a layer is not empty."""


class _Layer:
    """Replaces a layer's methods. A window holds some slack, which the model's mask hides."""

    sides: list[list[Tensor]]
    length: Any
    total: Any
    held: Any

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        if self.length is self.total or not self.sides:
            raise UntraceableError("it does not add each token to a layer's cache once")
        self.length = self.total
        self.keys, self.values = self._extend(0, key_states), self._extend(1, value_states)
        return self.keys, self.values

    def _extend(self, side: int, new: Tensor) -> Any:
        cache, *scales = self.sides[side]
        return extend_cache(cache, scales[0] if scales else None, new, self.held, side == 0)

    def update_compressed_states(
        self: Any, states: Tensor, mask: Tensor, tokens: Any, group_size: int, name: str, *rest: Any
    ) -> Tensor:
        """The layer's own method writes a sparse attention's index, into room that is there."""
        room, *scales = self.sides[2 + list(self.compressed_states).index(name)]
        if scales:
            raise UntraceableError("an int8 cache has no place for its attention's index")
        self.compressed_states[name] = room[:, 0, : (self.total + group_size - 1) // group_size]
        update = DynamicCompressedLayer.update_compressed_states
        held = update(self, states.to(room.dtype), mask, tokens, group_size, name, *rest)
        return held.to(states.dtype)

    def get_seq_length(self) -> Any:
        return self.length

    def get_mask_sizes(self, query_length: Any) -> tuple[Any, Any]:
        return self.held + (self.length + query_length - self.total), self.total - self.held


class _Counter:
    """For the tensor in which a recurrent layer counts its tokens."""

    def __init__(self, layer: _Layer) -> None:
        self._layer = layer

    def add_(self, _: Any) -> None:
        if not self._layer.sides:
            self._layer.length = self._layer.total


@functools.cache
def _class_for(kind: type) -> type:
    methods = {name: x for name, x in vars(_Layer).items() if isinstance(x, types.FunctionType)}
    return type(kind.__name__, (kind,), methods)


def layers_of(cache: Any) -> tuple[Slots, list[int]]:
    """The slots and the window of each layer of a cache that has read some tokens."""
    if isinstance(cache, Cache) and type(cache).update is not Cache.update:
        raise UntraceableError(OTHER_STATE)
    slots, windows = Slots(), list[int]()
    for layer in getattr(cache, "layers", ()):
        sides = [] if getattr(layer, "keys", None) is None else [layer.keys, layer.values]
        if sides and (type(layer).update not in _APPENDS or any(x.dim() != 4 for x in sides)):
            raise UntraceableError(OTHER_STATE)
        windows.append(layer.sliding_window if sides and layer.is_sliding else 0)
        indices = [x[:, None] for x in getattr(layer, "compressed_states", {}).values()]
        if indices and (windows[-1] or not sides):
            raise UntraceableError(OTHER_STATE)
        slots.append([[x.shape[1], x.shape[3]] for x in sides + indices])
    return slots, windows


def _copy(value: Any) -> Any:
    """A copy of a cache's objects, but not of its tensors."""
    if not isinstance(value, (list, dict, *PARTS)):
        return value
    new = copy.copy(value)
    if isinstance(new, list):
        new[:] = map(_copy, new)
    else:
        members = new if isinstance(new, dict) else vars(new)
        members.update({key: _copy(item) for key, item in members.items()})
    return new


def stand_in(cache: Any, tokens: Any, total: Any, layers: list[Any], lengths: list[Any]) -> Any:
    """For a step of `tokens` up to position `total`, after which each layer holds its `length`."""
    cache = _copy(cache)
    for layer, sides, held in zip(getattr(cache, "layers", ()), layers, lengths, strict=True):
        counts = isinstance(layer, LinearAttentionCacheLayerMixin)
        if not (sides or counts):
            continue
        layer.__class__ = _class_for(layer.__class__)
        layer.sides, layer.length, layer.total, layer.held = sides, total - tokens, total, held
        # What a step has not written yet must not be read as a constant.
        layer.keys = layer.values = _UNWRITTEN if sides else None
        layer.cumulative_length = None
        if counts:
            layer.cumulative_length_linear = _Counter(layer)
    return cache
