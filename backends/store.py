"""Keeps what is computed from weights for as long as those weights are alive and unchanged."""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from fxlathe.backends import writes
from fxlathe.backends.fold import evaluate, rounds
from fxlathe.compression.profiles import Profile, matrices_of, measure_profiles
from fxlathe.kernels.torch_private import address_of
from fxlathe.passes.program import Program

Value = TypeVar("Value")


@dataclasses.dataclass
class _Slot(Generic[Value]):
    value: Value
    stamp: tuple[Any, ...]
    checksums: list[Hashable]
    watchers: list[weakref.ref[Any]]
    epoch: int
    """That of `writes` when the checksums were last found to hold."""


def _stamp(tensors: Sequence[Tensor], state: Any) -> tuple[Any, ...]:
    return list(map(address_of, tensors)), state


class WeightCache(Generic[Value]):
    """Maps a key and some tensors to a value, without keeping the tensors alive."""

    def __init__(self) -> None:
        self._slots: dict[tuple[Hashable, tuple[int, ...]], _Slot[Value]] = {}

    def get(
        self,
        key: Hashable,
        tensors: Sequence[Tensor],
        make: Callable[[], Value],
        state: Any = None,
        read: Sequence[Tensor] | None = None,
    ) -> Value:
        """The stored value, or else the result of `make`, which only one thread runs.

        A value is stale once a tensor has moved or has other values, or `state` differs. With
        `read`, only those of the tensors count for that.
        """
        address, read = (key, tuple(map(id, tensors))), tensors if read is None else read
        slot = self._slots.get(address)
        if slot and writes.untouched(read, slot.epoch) and slot.stamp == _stamp(read, state):
            return slot.value
        del slot
        with _lock:
            checksums = writes.checksums(read)  # First, since it may move a tensor.
            stamp, epoch = _stamp(read, state), writes.epoch
            slot = self._slots.pop(address, None)
            if slot is None or (slot.stamp, slot.checksums) != (stamp, checksums):
                del slot  # Free the stale value before making the new one.
                slot = _Slot(make(), stamp, checksums, self._watch(address, tensors), epoch)
            slot.epoch, self._slots[address] = epoch, slot
            return slot.value

    def forget(self, tensors: Iterable[Tensor]) -> None:
        """Drops every value that was made from one of `tensors`."""
        with _lock:
            for address in self._made_from(tensors):
                self._slots.pop(address, None)

    def values(self, tensors: Iterable[Tensor]) -> list[Value]:
        return [slot.value for slot in self._made_from(tensors).values()]

    def _made_from(self, tensors: Iterable[Tensor]) -> dict[Any, _Slot[Value]]:
        ids, slots = set(map(id, tensors)), self._slots.copy()
        return {address: slot for address, slot in slots.items() if not ids.isdisjoint(address[1])}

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

identities: WeightCache[object] = WeightCache()
"""For a model's tensors, an object that stays the same while their values do."""

_profiles: WeightCache[dict[int, Profile]] = WeightCache()


def profiles_for(programs: Iterable[Program], models: Iterable[nn.Module]) -> dict[int, Profile]:
    """The models' profiles by each parameter's `id`, if one of the programs has a use for them."""
    found: dict[int, Profile] = {}
    for model in models if any(rounds(program) for program in programs) else ():
        if matrices := _without_adapters(matrices_of(model)):
            found |= _profiles.get(None, matrices, functools.partial(_measure, model, matrices))
    return found


def _without_adapters(matrices: list[Tensor]) -> list[Tensor]:
    """Each step of training would otherwise make the whole frozen model be packed again."""
    frozen = [matrix for matrix in matrices if not matrix.requires_grad]
    is_most = 2 * sum(m.numel() for m in frozen) > sum(m.numel() for m in matrices)
    return frozen if is_most else matrices


def _measure(model: nn.Module, matrices: list[Tensor]) -> dict[int, Profile]:
    bindings.forget(matrices)
    folded.forget(matrices)  # They were rounded for the profiles that these replace.
    return measure_profiles(model)


def fetch(
    program: Program,
    tensors: Sequence[Tensor],
    name: str | None = None,
    profiles: Mapping[int, Profile] | None = None,
) -> Tensor:
    """The value of `program` for these parameters. Errors call the weight `name`."""
    profile = profiles.get(id(tensors[0])) if profiles and rounds(program) else None

    def make() -> Tensor:
        bindings.forget(tensors)  # Other graphs may still hold the value that this one replaces.
        return evaluate(program, tensors, name, profile)

    # Dynamo's guards cover these within one graph, and this cache spans graphs.
    geometry = [(t.dtype, t.shape, t.stride()) for t in tensors]
    return folded.get((program.key, profile and profile.digest), tensors, make, geometry)


def forget(tensors: Sequence[Tensor]) -> None:
    """Drops all that was computed from `tensors`."""
    with _lock:
        writes.forget(tensors)
        bindings.forget(tensors)
        folded.forget(tensors)
        _profiles.forget(tensors)
