"""Picks how a lowered graph runs: on our kernels on the CPU, and through Inductor elsewhere."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fxlathe.passes.decompose import decompose
from fxlathe.passes.values import tensor_of

NATIVE_DEVICES = frozenset({"cpu", "meta"})


def runnable(gm: fx.GraphModule) -> Callable[..., Any]:
    values = (tensor_of(node) for node in gm.graph.nodes)
    if all(value is None or value.device.type in NATIVE_DEVICES for value in values):
        return gm.forward
    return torch.compile(decompose(gm).forward, backend="inductor")
