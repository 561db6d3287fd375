"""Picks how a lowered graph runs: on our kernels on the CPU, and through Inductor elsewhere."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import fx

from fxlathe.backends.plan.planner import plan
from fxlathe.compression.readonly import ReadOnly
from fxlathe.formats.linear import packed_linear
from fxlathe.kernels.torch_private import dynamo_can_read, in_forward_mode
from fxlathe.passes.decompose import decompose
from fxlathe.passes.unpacked import views_of_unpacked
from fxlathe.passes.values import tensor_of

NATIVE_DEVICES = frozenset({"cpu", "meta"})


def native_graph(gm: fx.GraphModule, *, gradients: bool) -> fx.GraphModule | None:
    """The graph that runs, unless on another device. Autograd cannot see into a native plan."""
    values = [value for node in gm.graph.nodes if (value := tensor_of(node)) is not None]
    if not all(value.device.type in NATIVE_DEVICES for value in values):
        return None
    packed = gm.graph.find_nodes(op="call_function", target=packed_linear, sort=False)
    negated = any(value.is_neg() for value in values)  # Lazily: its memory holds the opposite.
    return plan(gm) if packed and not (gradients or negated) else gm


def runnable(gm: fx.GraphModule, *, gradients: bool = True) -> Callable[..., Any]:
    """The function to call in place of a lowered graph."""
    weights, results = views_of_unpacked(gm.graph), cast(Any, gm.graph.output_node().args[0])
    names, run = [weights.get(node) for node in results], _runnable(gm, gradients)
    if not any(names):
        return run
    # Code after a graph break may write to a compressed module's weight that it was handed.
    return lambda *inputs: tuple(
        result if name is None else ReadOnly(name, result)
        for name, result in zip(names, run(*inputs), strict=True)
    )


def _runnable(gm: fx.GraphModule, gradients: bool) -> Callable[..., Any]:
    if (native := native_graph(gm, gradients=gradients)) is not None:
        if native is gm:
            return gm.forward
        # A native plan would lose the tangents.
        return lambda *inputs: (gm if in_forward_mode() else native).forward(*inputs)
    plain = decompose(gm)
    if not dynamo_can_read(plain.graph):
        return plain.forward

    @functools.cache
    def compiled() -> Callable[..., Any]:
        # Dynamo never traces code that was generated during its own call of a backend.
        plain.recompile()
        return torch.compile(plain.forward, backend="inductor")

    return lambda *inputs: compiled()(*inputs)
