"""Picks how a lowered graph runs: as native plans on the CPU, and elsewhere through Inductor.

On a GPU, Inductor calls our Triton kernels and compiles the rest.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import fx

from fxlathe.backends.plan.planner import plan
from fxlathe.compression.readonly import ReadOnly
from fxlathe.formats.linear import packed_linear
from fxlathe.kernels import torch_private
from fxlathe.kernels.gpu import has_kernels
from fxlathe.kernels.library import DEFINITIONS, ON_GPU
from fxlathe.kernels.torch_private import dynamo_can_read, in_forward_mode
from fxlathe.passes.aten import to_aten
from fxlathe.passes.decompose import decompose
from fxlathe.passes.unpacked import views_of_unpacked
from fxlathe.passes.values import tensor_of

NATIVE_DEVICES = frozenset({"cpu", "meta"})


def native_graph(gm: fx.GraphModule, *, gradients: bool) -> fx.GraphModule | None:
    """The graph that runs, if its device has kernels. Autograd cannot see into a fused one."""
    values = [value for node in gm.graph.nodes if (value := tensor_of(node)) is not None]
    if not all(map(has_kernels, others := _other_devices(gm))):
        return None
    packed = gm.graph.find_nodes(op="call_function", target=packed_linear, sort=False)
    negated = any(value.is_neg() for value in values)  # Lazily: its memory holds the opposite.
    if not packed or gradients or negated:
        return gm
    if not others:
        return plan(gm)
    from fxlathe.backends.gpu.lowering import for_gpu  # Slow to import.

    # Autocast would give the ops around a fused one other types than they were traced with.
    return (
        gm
        if gm.graph.find_nodes(op="call_function", target=torch_private.enter_autocast)
        else for_gpu(gm)
    )


def _other_devices(gm: fx.GraphModule) -> set[torch.device]:
    values = (value for node in gm.graph.nodes if (value := tensor_of(node)) is not None)
    return {value.device for value in values if value.device.type not in NATIVE_DEVICES}


def runnable(
    gm: fx.GraphModule, *, gradients: bool = True, mode: str | None = None
) -> Callable[..., Any]:
    """The function to call in place of a lowered graph. `mode` is Inductor's."""
    weights, results = views_of_unpacked(gm.graph), cast(Any, gm.graph.output_node().args[0])
    names, run = [weights.get(node) for node in results], _runnable(gm, gradients, mode)
    if not any(names):
        return run
    # Code after a graph break may write to a compressed module's weight that it was handed.
    return lambda *inputs: tuple(
        result if name is None else ReadOnly(name, result)
        for name, result in zip(names, run(*inputs), strict=True)
    )


def _runnable(gm: fx.GraphModule, gradients: bool, mode: str | None) -> Callable[..., Any]:
    if (native := native_graph(gm, gradients=gradients)) is None:
        return _through_inductor(decompose(gm), mode)
    run = native.forward
    if _other_devices(gm):
        without_kernels = {op: aten for op, aten in DEFINITIONS.items() if op not in ON_GPU}
        run = _through_inductor(to_aten(native, definitions=without_kernels), mode)
    if native is gm:
        return run
    # A fused op would lose the tangents.
    return lambda *inputs: (gm.forward if in_forward_mode() else run)(*inputs)


def _through_inductor(gm: fx.GraphModule, mode: str | None) -> Callable[..., Any]:
    if not dynamo_can_read(gm.graph):
        gm.recompile()
        return gm.forward
    inputs = enumerate(gm.graph.find_nodes(op="placeholder") if mode else ())
    weights = [at for at, node in inputs if _is_weight(node)]

    @functools.cache
    def compiled() -> Callable[..., Any]:
        # Dynamo never traces code that was generated during its own call of a backend.
        gm.recompile()
        return torch.compile(gm.forward, backend="inductor", mode=mode)

    def run(*inputs: Any) -> Any:
        for at in weights:
            torch_private.mark_static_address(inputs[at])
        torch_private.within_this_step()
        return compiled()(*inputs)

    return run


def _is_weight(node: fx.Node) -> bool:
    return bool(node.meta.get("is_parameter") or node.meta.get("source", "").endswith("_packed"))
