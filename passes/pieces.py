"""The nodes that splitting and rotating put around a linear layer, so that passes see through them.

`meta["cut"]` marks a node between a layer's input and one of its pieces, and `meta["join"]` a node
between the pieces and the layer's result. A transform has the size of the axis that it reads in
`meta["width"]`, which a graph without shapes could not tell.
"""

from typing import Any

import torch
from torch import fx

from fxlathe.kernels.hadamard import hadamard
from fxlathe.passes.driver import rule
from fxlathe.passes.values import argument

aten = torch.ops.aten

CUT, JOIN = "cut", "join"
SIGNED = "signed_hadamard"
"""In `meta["custom"]` of a transform, and so of the aten ops that it decomposes to."""


def marked(graph: fx.Graph, mark: str, op: Any, *args: Any) -> fx.Node:
    node = graph.call_function(op, args)
    node.meta[mark] = True
    return node


def path_to_input(x: Any) -> list[fx.Node]:
    """From what a piece reads, back through cuts and transforms, to the whole layer's input."""
    path = [x]
    while x.meta.get(CUT) or x.target is hadamard:
        path.append(x := x.args[0])
    return path


def transforms_before(x: Any) -> set[bool]:
    """Whether each transform that `x` comes from is signed. Needs no marks, which export drops."""
    found: set[bool] = set()
    while x.target is hadamard or SIGNED not in x.meta.get("custom", {}):
        if x.target is hadamard:
            found.add(argument(x, "signed"))
        elif x.target not in (aten.slice.Tensor, aten.to.dtype):
            return found
        x = x.args[0]
    return {*found, x.meta["custom"][SIGNED]}


def first_piece(result: Any) -> Any:
    """The first linear node behind the result of a layer that may be split."""
    while result.meta.get(JOIN):
        result = result.all_input_nodes[0]
    return result


@rule(hadamard, aten.to.dtype, aten.slice.Tensor)
def share_prefix(node: fx.Node) -> fx.Node | None:
    """Layers with the same input share its transforms, and the casts and cuts before those."""
    if node.target is not hadamard and not any(user.target is hadamard for user in node.users):
        return None
    twins = [
        other
        for other in node.all_input_nodes[0].users
        if other < node
        and (other.target, other.args, other.kwargs) == (node.target, node.args, node.kwargs)
    ]
    return max(twins, default=None)
