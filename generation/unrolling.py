"""Lets a Python loop over experts be traced, by giving every expert its turn.

Such a loop skips the experts that no token picked, which a trace cannot know. A turn with no rows
changes nothing, so the trace takes them all. The check of its logits then tries turns with none.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxlathe.kernels.torch_private import assume
from fxlathe.passes.reroll import cells_of, experts_behind


class _Hit(int):
    """Stands for one row of `nonzero`'s result."""

    def __getitem__(self, _: int) -> int:
        return int(self)

    def item(self) -> int:
        return int(self)


class EveryExpert(TorchFunctionMode):
    def __init__(self, node_of: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self._node_of = node_of

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.unbind, Tensor.tolist) and args[1:] in ((), (0,)) and not kwargs:
            if (count := experts_behind(self._node_of(args[0]))) is not None:
                return list(map(_Hit, range(count)))
        elif func is Tensor.__getitem__ and isinstance(args[1], _Hit):
            return args[0][int(args[1])].unsqueeze(0)
        elif func is Tensor.__bool__:
            node = self._node_of(args[0])
            if node.target is torch.ops.aten.any.default and cells_of(node.args[0]):
                return True
        result = func(*args, **(kwargs or {}))
        finds = func in (torch.where, torch.nonzero, Tensor.nonzero) and isinstance(result, tuple)
        if finds and cells_of(self._node_of(args[0])):
            assume(result[0].shape[0] > 0)
        return result
