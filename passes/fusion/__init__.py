"""Fusion: rules that replace several nodes by one op, which one kernel computes.

A fused op has no code but its kernel: the nodes that it replaced are its definition. So only a
backend makes one, in a graph of its own, and only where it has a kernel to run it.
"""

from collections.abc import Callable

from torch import fx

from fxlathe.passes.driver import rewrite
from fxlathe.passes.fusion import cache, experts, linears, rowwise
from fxlathe.passes.fusion.nodes import INPUTS, KERNEL_CHECK
from fxlathe.passes.graphs import empty_like, history

STAGES = (
    (*rowwise.RULES, *linears.EPILOGUE_RULES, cache.fuse_cache),
    *experts.STAGES,
    (linears.fuse_siblings,),  # Of the layers that got no epilogue.
    (linears.fuse_prologue,),  # Once for all siblings.
)


def fuse(gm: fx.GraphModule, check: Callable[[fx.Node], object]) -> fx.GraphModule:
    """A fused copy of a lowered graph. `check` raises `Declined` for a node that has no kernel."""
    fused, nodes = empty_like(gm), dict[fx.Node, fx.Node]()
    # The inputs come first, so that a layer can move up to its siblings.
    for node in sorted(gm.graph.nodes, key=lambda node: node.op not in INPUTS):
        # Quicker than `node_copy`, which checks every argument.
        copy = nodes[node] = fused.graph.create_node(node.op, node.target, name=node.name)
        copy.args, copy.kwargs = fx.map_arg((node.args, node.kwargs), nodes.__getitem__)
        copy.meta.update(node.meta)
    fused.meta[KERNEL_CHECK] = check
    history(fused).declines.clear()
    for rules in STAGES:
        rewrite(fused, rules, recompile=False)
    return fused
