"""Warns, once for each model, when weights that were to be compressed run dense."""

import warnings
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from fxlathe.backends import store
from fxlathe.backends.parameters import NEEDS_GRADIENT, Roots, Treatment
from fxlathe.compression.discover import owned_parameters
from fxlathe.compression.options import Options

_TRAINABLE = (
    "fxlathe runs trainable weights uncompressed while gradients are on. Call the model under "
    "torch.no_grad(), or freeze it with requires_grad_(False)."
)
_MOSTLY_DENSE = (
    "fxlathe left most of this model's weights uncompressed. "
    "fxlathe.explain(model, *inputs, options=...) gives the reason for each layer."
)

_given: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def check_graph(
    graph: object,
    roots: Roots,
    inputs: Mapping[str, Tensor],
    treatments: Mapping[str, Treatment],
    exempt: Collection[object],
) -> None:
    """`exempt` names the inputs that are packed or looked up."""
    owner = roots.modules[0] if roots.modules else graph
    wanted = [name for name, each in treatments.items() if each.format and inputs[name].dim() > 1]
    dense = _size(inputs[name] for name in wanted if name not in exempt)
    if any(treatments[name].live == NEEDS_GRADIENT for name in wanted):
        _warn_once(owner, _TRAINABLE)
    elif 2 * dense > max(_size(_matrices(roots)), _size(inputs[name] for name in treatments)):
        _warn_once(owner, _MOSTLY_DENSE)


def check_model(model: nn.Module, options: Options) -> None:
    """After a call, also finds the weights that no graph saw because Dynamo skipped their code."""
    if options.compresses and not _given.get(model):
        matrices = _matrices(roots := Roots([model]))
        wanted = (matrix for matrix in matrices if roots.format_of(matrix, options))
        if 2 * _size(m for m in wanted if not store.folded.values([m])) > _size(matrices):
            _warn_once(model, _MOSTLY_DENSE)


def _matrices(roots: Roots) -> set[Tensor]:
    """All that a linear layer could read. An embedding table counts only if it is tied."""
    owned = (each for root in roots.modules for each in owned_parameters(root))
    parameters = (p for _, module, _, p in owned if not isinstance(module, nn.Embedding))
    return {p for p in parameters if not nn.parameter.is_lazy(p) and p.dim() > 1}


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _warn_once(owner: object, message: str) -> None:
    if message not in _given.setdefault(owner, set()):
        warnings.warn(message, stacklevel=2)
        _given[owner].add(message)
