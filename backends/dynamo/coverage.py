"""Warns, once for each model, when weights that were to be compressed run dense."""

import warnings
import weakref
from typing import Any

from torch import nn

from fxlathe.backends import store
from fxlathe.backends.parameters import Roots
from fxlathe.compression.options import Options

TRAINABLE = (
    "fxlathe runs trainable weights uncompressed while gradients are on. Call the model under "
    "torch.no_grad(), or freeze it with requires_grad_(False)."
)
MOSTLY_DENSE = (
    "fxlathe left most of this model's weights uncompressed. "
    "fxlathe.explain(model, *inputs, options=...) gives the reason for each layer."
)

_given: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def warn_once(owner: object, message: str) -> None:
    if message not in _given.setdefault(owner, set()):
        warnings.warn(message, stacklevel=2)
        _given[owner].add(message)


def check_model(model: nn.Module, options: Options) -> None:
    """After a call, also finds the weights that no graph saw because Dynamo skipped their code."""
    if not options.compresses or _given.get(model):
        return
    roots = Roots([model])
    matrices = roots.matrices()
    wanted = [matrix for matrix in matrices if options.format_for(roots.names[id(matrix)])]
    dense = sum(matrix.nbytes for matrix in wanted if not store.folded.values([matrix]))
    if 2 * dense > sum(matrix.nbytes for matrix in matrices):
        warn_once(model, MOSTLY_DENSE)
