"""Counts the FLOPs of the products, convolutions and attentions that run, inside graphs or not.

The formulas are torch's. Its `FlopCounterMode` cannot serve, as Dynamo compiles nothing under it.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.flop_counter import flop_registry

from fxlathe.kernels.torch_private import FakeTensor, TorchDispatchMode
from fxlathe.passes.products import GROUPED_MATMULS


def _product(x: Tensor, *rest: Any, out_val: Tensor, **named: Any) -> int:
    return 2 * out_val.numel() * x.shape[-1]


def _attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **named: Any) -> int:
    return 2 * math.prod(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])


# Ours, and what torch's own table lacks.
_FORMULAS: dict[str, Callable[..., int]] = {
    "fxlathe.packed_linear.default": _product,
    "fxlathe.packed_experts.default": _product,
    "fxlathe.attention.default": _attention,
    "aten.mv.default": _product,
    "aten._scaled_dot_product_flash_attention_for_cpu.default": _attention,
    **dict.fromkeys(GROUPED_MATMULS, _product),
}


class FlopCounter(TorchDispatchMode):
    supports_higher_order_operators = True
    total = ours = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        formula = _FORMULAS.get(str(op)) or flop_registry.get(getattr(op, "overloadpacket", None))
        # On fake tensors, Dynamo or a pass is working out a shape.
        if formula and not isinstance(args[0], FakeTensor):
            flops = formula(*args, **(kwargs or {}), out_val=result)
            self.total += flops
            self.ours += flops if op.namespace == "fxlathe" else 0
        return result
