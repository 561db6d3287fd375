"""Warns, once for each model, when weights that were to be compressed run dense."""

import warnings
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from fxlathe.backends import store
from fxlathe.backends.parameters import Roots
from fxlathe.compression.options import Options

TRAINABLE = (
    "fxlathe runs trainable weights uncompressed while gradients are on. Call the model under "
    "torch.no_grad(), or freeze it with requires_grad_(False)."
)
_MOSTLY_DENSE = (
    "fxlathe left most of this model's weights uncompressed. "
    "fxlathe.explain(model, *inputs, options=...) gives the reason for each layer."
)

_given: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def warn_once(owner: object, message: str) -> None:
    if message not in _given.setdefault(owner, set()):
        warnings.warn(message, stacklevel=2)
        _given[owner].add(message)


def warn_if_most(owner: object, dense: Iterable[Tensor], *wholes: Iterable[Tensor]) -> None:
    """Warns if `dense` has more than half the bytes of each of `wholes`."""
    part, *totals = (sum(tensor.nbytes for tensor in each) for each in (dense, *wholes))
    if 2 * part > max(totals):
        warn_once(owner, _MOSTLY_DENSE)


def check_model(model: nn.Module, options: Options) -> None:
    """After a call, also finds the weights that no graph saw because Dynamo skipped their code."""
    if options.compresses and not _given.get(model):
        roots = Roots([model])
        wanted = (matrix for matrix in roots.matrices() if roots.format_of(matrix, options))
        warn_if_most(model, (m for m in wanted if not store.folded.values([m])), roots.matrices())
