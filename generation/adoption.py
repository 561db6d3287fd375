"""Copies what a model has read from transformers' cache to a `State`, and back."""

import dataclasses
from typing import Any

import torch

from fxlathe.generation.errors import CacheOverflowError, UntraceableError
from fxlathe.generation.paths import value_at
from fxlathe.generation.state import Form, State
from fxlathe.kernels.cache import store_entries

_SPARE = 256
_BLOCK = 64  # Attention sums keys in blocks of this many, so a window starts at one.


def adopted(form: Form, cache: Any, model: Any, rows: int, length: int) -> State:
    """After `length` positions."""
    counts = [min(length, window - 1) if window else length for window in form.windows]
    held = max((n for n, window in zip(counts, form.windows, strict=True) if window), default=0)
    held += (length - held) % _BLOCK if held else 0
    state = State.empty(form, rows, length + _SPARE, held)
    state.recent.first = length - held
    for tensor in state.recent.tensors:
        tensor.zero_()  # A shorter window fills only the end.
    if min(counts, default=held) < held:
        state = dataclasses.replace(state, earliest=length)
    for at, sides in enumerate(state.layers):
        for (into, *scales), name in zip(sides, ("keys", "values"), strict=False):
            new: Any = getattr(cache.layers[at], name, None)
            _require_shape(new, (*into.shape[:2], counts[at], into.shape[3]))
            stop = held if form.windows[at] else length
            store_entries(into, next(iter(scales), None), new, stop, name == "keys")
        indices = cache.layers[at].compressed_states.values() if sides[2:] else ()
        for [into], new in zip(sides[2:], indices, strict=True):
            into[:, 0, : new.shape[1]] = new
    for tensor, (path, *_) in zip(state.carried, form.carried, strict=True):
        _require_shape(new := value_at({"cache": cache, "model": model}, path), tensor.shape)
        tensor.copy_(new)
    if state.overflowed(0, length):
        raise CacheOverflowError
    return state


def _require_shape(tensor: Any, shape: Any) -> None:
    if getattr(tensor, "shape", None) != shape:
        raise UntraceableError("its cache holds other positions than those of its tokens")


def can_fill(cache: Any, form: Form) -> bool:
    """Whether the cache holds nothing but keys and values, and in the same windows."""
    from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

    if type(cache) is not DynamicCache or cache.offloading or form.carried:
        return False
    layers = cache.layers or [DynamicLayer() for _ in form.slots]
    return len(layers) == len(form.slots) and all(
        type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
        and not getattr(layer, "record_past", False)
        and (not slots or getattr(layer, "sliding_window", 0) == window)
        for layer, slots, window in zip(layers, form.slots, form.windows, strict=True)
    )


def fill(cache: Any, state: State, start: int, stop: int, dtype: torch.dtype) -> None:
    """Adds these positions of a state of floats to a cache that holds those before them."""
    for at, (sides, window) in enumerate(zip(state.layers, state.form.windows, strict=True)):
        if sides:
            first = state.recent.first if window else 0
            span = slice(max(start - first, 0), stop - first)
            keys, values = (side[0][:, :, span].to(dtype) for side in sides)
            cache.update(keys, values, at)
            if cache.layers[at].is_sliding:
                cache.layers[at].cumulative_length = stop
