"""Spares the graph for a first decode step, which the second could not use.

Dynamo makes a size symbolic once it has seen it change. A cache is no input of the prompt's call,
so its length would be fixed in one more graph. But that length is the prompt's, which has changed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxlathe.kernels.torch_private import dynamo


class Growth:
    """In one trace, makes symbolic each size of a new input that an old input no longer has."""

    def __init__(self, translator: Any) -> None:
        pgo, self._translator = dynamo().pgo, translator
        frame = pgo.CodeId.make(translator.f_code, translator.closure)
        self._seen = pgo.get_code_state()[frame].automatic_dynamic
        self._outgrown: set[int] = set()

    def input(self, build: Callable[..., Any], builder: Any, value: Any) -> Any:
        is_dense = type(value) is Tensor and value.layout == torch.strided and not value.is_nested
        if is_dense and not builder.source.guard_source.is_unspecialized_nn_module():
            self._note(builder.source.name, value)
        return build(builder, value)

    def _note(self, name: str, tensor: Tensor) -> None:
        if name in self._seen:
            if type(sizes := self._seen[name].size) is tuple and len(sizes) == tensor.dim():
                pairs = zip(sizes, tensor.shape, strict=True)
                self._outgrown |= {old for old, new in pairs if type(old) is int and 1 < old != new}
        elif tensor.is_contiguous() and self._outgrown.intersection(tensor.shape):
            other = [size + (size in self._outgrown) for size in tensor.shape]
            note = dynamo().variables.builder.record_automatic_dynamic
            note(self._translator, name, torch.empty(other, device="meta"))
