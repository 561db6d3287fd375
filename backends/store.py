"""Keeps what is computed from weights for as long as those weights are alive and unchanged."""

import ctypes
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from fxlathe.backends.fold import Recipe

Value = TypeVar("Value")

_SAMPLES = 32
_version = operator.attrgetter("_version")


def _sample(tensor: Tensor) -> Any:
    """A few bytes from all over the tensor. An odd step reaches every byte of a value."""
    if tensor.is_cpu and tensor.is_contiguous() and (address := tensor.data_ptr()):
        size = tensor.nbytes  # Reading them directly is far quicker than with torch's ops.
        return (ctypes.c_char * size).from_address(address)[:: size // _SAMPLES | 1]
    count = tensor.numel()
    places = torch.arange(0, count, count // _SAMPLES | 1, device=tensor.device)
    return tensor.take(places).view(torch.uint8).tolist()


def _stamp(tensors: Sequence[Tensor]) -> tuple[list[int], list[Any]]:
    """Changes with every write that torch records. This runs on each call, hence `map`."""
    try:
        versions = list(map(_version, tensors))
    except RuntimeError:  # Tensors made in inference mode count no writes.
        versions = [_sample(t) if t.is_inference() else _version(t) for t in tensors]
    return list(map(Tensor.data_ptr, tensors)), versions


class _Slot(NamedTuple, Generic[Value]):
    value: Value
    stamp: tuple[Any, ...]
    watchers: list[weakref.ref[Any]]


class WeightCache(Generic[Value]):
    """Maps a key and some tensors to a value, without keeping the tensors alive."""

    def __init__(self) -> None:
        self._slots: dict[tuple[Hashable, tuple[int, ...]], _Slot[Value]] = {}

    def get(
        self, key: Hashable, tensors: Sequence[Tensor], make: Callable[[], Value], state: Any = None
    ) -> Value:
        """The stored value, or else the result of `make`, which only one thread runs.

        A value is stale once a tensor has been written to, or `state` differs.
        """
        address = (key, tuple(map(id, tensors)))
        stamp = _stamp(tensors), state
        slot = self._slots.get(address)
        if slot is not None and slot.stamp == stamp:
            return slot.value
        del slot
        with _lock:
            slot = self._slots.pop(address, None)
            if slot is None or slot.stamp != stamp:
                del slot  # Free the stale value before making the new one.
                slot = _Slot(make(), stamp, self._watch(address, tensors))
            self._slots[address] = slot
            return slot.value

    def forget(self, tensors: Iterable[Tensor]) -> None:
        """Drops every value that was made from one of `tensors`."""
        ids = set(map(id, tensors))
        with _lock:
            for address in self._slots.copy():
                if not ids.isdisjoint(address[1]):
                    self._slots.pop(address, None)

    def values(self, tensors: Iterable[Tensor]) -> list[Value]:
        """The values that were made from one of `tensors`."""
        ids, slots = set(map(id, tensors)), self._slots.copy()
        return [
            slot.value for (_, made_from), slot in slots.items() if not ids.isdisjoint(made_from)
        ]

    def _watch(self, address: Any, tensors: Sequence[Tensor]) -> list[weakref.ref[Any]]:
        # Ids and addresses are reused, so a stamp holds only while tensor and storage both live.
        def drop(_: object) -> None:
            self._slots.pop(address, None)

        return [weakref.ref(owner, drop) for t in tensors for owner in (t, t.untyped_storage())]


_lock = threading.RLock()

folded: WeightCache[Tensor] = WeightCache()
"""One copy of each packed or rotated weight, shared by all graphs."""

bindings: WeightCache[Any] = WeightCache()
"""Each graph's list of values from `folded`, so that a call checks all its weights at once."""


def fetch(recipe: Recipe, tensors: Sequence[Tensor], name: str | None = None) -> Tensor:
    """The value of `recipe` for these parameters. Errors call the weight `name`."""

    def make() -> Tensor:
        bindings.forget(tensors)  # Other graphs may still hold the value that this one replaces.
        return recipe.evaluate(tensors, name)

    # Dynamo's guards cover these within one graph, and this cache spans graphs.
    geometry = [(t.dtype, t.shape, t.stride()) for t in tensors]
    return folded.get(recipe.key, tensors, make, geometry)


def forget(tensors: Sequence[Tensor]) -> None:
    """Drops all that was computed from `tensors`."""
    with _lock:
        bindings.forget(tensors)
        folded.forget(tensors)
