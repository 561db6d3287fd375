"""Checks before each call that all ranks have the same plan, weights and inputs."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxlathe.backends import store
from fxlathe.backends.sharding import Sharded
from fxlathe.kernels.mapped import reading
from fxlathe.sharding_prop.agreement import differing, disagreement, nearly_equal

_SAMPLES = 64
_SMALL_BYTES = 1 << 17
_FLOATS = "the inputs' values"


def _digest(tensors: Iterable[Tensor]) -> bytes:
    total = hashlib.sha256()
    for x in tensors:
        plain = x.detach().resolve_conj().resolve_neg().cpu().reshape(-1)
        if plain.stride() != (1,):
            plain = plain.clone(memory_format=torch.contiguous_format)
        total.update(plain.view(torch.uint8).numpy().data)
    return total.digest()


def sample_digest(weights: Iterable[Tensor]) -> bytes:
    """Of the first values of each. A rank may not read more: most of a weight is not its share."""
    return _digest(_sample(weight.detach()) for weight in weights if weight.numel())


def _sample(weight: Tensor) -> Tensor:
    sample = weight[(0,) * (weight.dim() - 1)].reshape(-1)[:_SAMPLES]
    # A small weight is about to be read whole, and a page fault would load its neighbours too.
    loaded = weight if weight.nbytes <= _SMALL_BYTES else sample
    with reading(loaded, [range(loaded.nbytes)]):
        return sample.clone()


def _is_float(x: object) -> bool:
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())


def _describe(inputs: Sequence[Any]) -> tuple[list[Any], bytes]:
    """What has to be equal, and a digest of the floats, which may differ by rounding."""
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    forms = [x.shape if isinstance(x, Tensor) else x for x in inputs]
    exact = _digest(x for x in tensors if not _is_float(x))
    return [forms, exact], _digest(filter(_is_float, tensors))


class Checks:
    def __init__(self, sharded: Sharded, graph: fx.Graph, groups: Sequence[str]) -> None:
        self._plan, self._groups = sharded.digest, groups
        metas = [node.meta for node in graph.find_nodes(op="placeholder")]
        self._weights = [
            at for at, m in enumerate(metas) if m.get("is_parameter") and "placements" not in m
        ]
        self._buffers = [at for at in sharded.alike if metas[at].get("is_held")]
        self._inputs = [at for at in sharded.alike if not metas[at].get("is_held")]

    def __call__(self, given: Sequence[Any]) -> None:
        weights, buffers, inputs = (
            [given[at] for at in places] for places in (self._weights, self._buffers, self._inputs)
        )
        # One graph serves every instance of a class, so this goes by the tensors themselves.
        samples, held = store.bindings.get(
            self, weights + buffers, lambda: (sample_digest(weights), _describe(buffers))
        )
        exact, floats = zip(held, _describe(inputs), strict=True)
        facts = {"the plan": self._plan, "the weights": samples, "the inputs": exact}
        names = differing(self._groups, facts | {_FLOATS: floats})
        if names == [_FLOATS] and all(
            nearly_equal(self._groups, x) for x in filter(_is_float, inputs + buffers)
        ):
            return
        if names:
            raise disagreement(names[0])
