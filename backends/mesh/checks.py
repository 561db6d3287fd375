"""Checks before each call that all ranks have the same plan, weights, buffers and inputs."""

import ctypes
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor, fx

from fxlathe.backends import store
from fxlathe.backends.mesh.shard import Sharded
from fxlathe.kernels.mapped import private_mappings, reading
from fxlathe.kernels.torch_private import address_of
from fxlathe.sharding_prop.agreement import agree, differing, disagreement, nearly_equal

_END_BYTES = 1 << 12
# Ranks with different instruction sets compute the same tensor with different last bits. An input
# may have come through many layers, and a buffer comes from a formula.
_TOLERANCES = {"the inputs' values": 1e-2, "the buffers' values": 1e-4}
_PACKED, _MAPPED = "the packed weights", "which weights are mapped"


def _digest(tensors: Iterable[Tensor]) -> bytes:
    total = xxhash.xxh3_128()
    for x in (x for x in tensors if x.numel()):
        plain = x.detach().resolve_conj().resolve_neg().cpu().contiguous()
        # Not through NumPy, which torch would take for a write.
        memory: Any = (ctypes.c_char * plain.nbytes).from_address(address_of(plain))
        total.update(memory)
    return total.digest()


def _ends(data: Tensor) -> Tensor:
    """A packed weight's first codes and last scales."""
    flat = data.reshape(-1)
    with reading(flat, ends := [flat[:_END_BYTES], flat[-_END_BYTES:]]):
        return torch.cat(ends)


def _is_float(x: object) -> bool:
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())


def _held_facts(weights: Sequence[Tensor], buffers: Sequence[Tensor]) -> dict[str, object]:
    """Of every byte, unless packed weights are mapped so that a rank reads only its share."""
    packed = [x for x in weights if x.dtype == torch.uint8]
    files = private_mappings() if packed else []
    mapped = any(address_of(x) in span for x in packed for span in files)
    exact = [x for x in weights if x.dtype != torch.uint8] + [
        x for x in buffers if not _is_float(x)
    ]
    return {
        "the weights": _digest([*exact, *map(_ends, packed)]),
        _PACKED: None if mapped else _digest(packed),
        _MAPPED: mapped,
        "the buffers' values": _digest(filter(_is_float, buffers)),
    }


def check_alike(
    groups: Sequence[str],
    plan: str,
    weights: Sequence[Tensor],
    buffers: Sequence[Tensor],
    inputs: Sequence[Any] = (),
) -> None:
    """Raises on every rank, unless all that differs between them is rounding in floats."""
    # One graph serves every instance of a class, so this goes by the tensors themselves.
    held: Mapping[str, object] = store.bindings.get(
        ("ranks", len(weights)), [*weights, *buffers], lambda: _held_facts(weights, buffers)
    )
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    forms = [x.shape if isinstance(x, Tensor) else x for x in (*inputs, *buffers)]
    given = {
        "the inputs": (forms, _digest(x for x in tensors if not _is_float(x))),
        "the inputs' values": _digest(filter(_is_float, tensors)),
    }
    names = differing(groups, {"the plan": plan, **held, **given})
    if _MAPPED in names:
        names = [name for name in names if name not in (_PACKED, _MAPPED)]
    for name in sorted(names, key=_TOLERANCES.__contains__):
        floats = filter(_is_float, tensors if name in given else buffers)
        tolerance = _TOLERANCES.get(name)
        if tolerance is None or not all(nearly_equal(groups, x, tolerance) for x in floats):
            raise disagreement(name)


class Checks:
    def __init__(self, sharded: Sharded, graph: fx.Graph, groups: Sequence[str]) -> None:
        self._plan, self._groups, self._is_random = sharded.digest, groups, sharded.is_random
        metas = [node.meta for node in graph.find_nodes(op="placeholder")]
        self._places = (
            [at for at, m in enumerate(metas) if m.get("is_parameter") and "placements" not in m],
            [at for at in sharded.alike if metas[at].get("is_held")],
            [at for at in sharded.alike if not metas[at].get("is_held")],
        )
        self._written = [at for at in sharded.written if metas[at].get("is_held")]
        self._seen = weakref.WeakValueDictionary[int, Tensor]()

    def __call__(self, given: Sequence[Any]) -> None:
        weights, buffers, inputs = ([given[at] for at in places] for places in self._places)
        # State such as a cache is large. If it starts alike, the same calls keep it so.
        new = {id(x): x for at in self._written if id(x := given[at]) not in self._seen}
        check_alike(self._groups, self._plan, weights, buffers, [*inputs, *new.values()])
        self._seen.update(new)
        if self._is_random:
            state = _digest([torch.get_rng_state()])
            agree(self._groups, {"the random state, which torch.manual_seed sets": state})
