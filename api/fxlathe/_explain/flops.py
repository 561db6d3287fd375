"""Counts the FLOPs of the products, convolutions and attentions that run, inside graphs or not."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from fxlathe.formats.experts import packed_experts
from fxlathe.formats.linear import packed_linear
from fxlathe.kernels.attention import attention
from fxlathe.kernels.torch_private import FakeTensor, TorchDispatchMode
from fxlathe.passes.experts import GROUPED_MATMULS

aten = torch.ops.aten


def _product(result: Tensor, x: Tensor, *rest: Any) -> int:
    return 2 * result.numel() * x.shape[-1]


def _attention(result: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> int:
    return 2 * math.prod(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])


# Ours, and what torch's own table lacks.
_FORMULAS: dict[Any, Callable[..., int]] = {
    packed_linear: _product,
    packed_experts: _product,
    attention: _attention,
    aten.mv.default: _product,
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
}


class FlopCounter(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.total = self.ours = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise Dynamo would compile nothing under this mode.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if args and isinstance(args[0], FakeTensor):  # Dynamo or a pass is working out a shape.
            return result
        if op in _FORMULAS:
            flops = _FORMULAS[op](result, *args)
        elif str(op) in GROUPED_MATMULS:
            flops = _product(result, *args)
        elif formula := flop_registry.get(getattr(op, "overloadpacket", None)):
            flops = formula(*args, **kwargs, out_val=result)
        else:
            return result
        self.total += flops
        self.ours += flops if op.namespace == "fxlathe" else 0
        return result
