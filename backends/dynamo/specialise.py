"""Keeps modules' floats constant under `dynamic=True`, as they are by default.

Dynamo passes each as a tensor, a norm's epsilon too, and no kernel can take in such a norm.
"""

from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_scalar

from fxlathe.kernels.torch_private import PendingFrame


def fix_floats(gm: fx.GraphModule) -> None:
    """Puts each value into the graph, under a guard. One that has ever changed stays an input."""
    frame = PendingFrame.current()
    inputs = filter(frame.is_settled_float, gm.graph.find_nodes(op="placeholder")) if frame else ()
    reads = [user for node in inputs for user in node.users if user.target == "item"]
    values = {read: guard_scalar(read.meta["example_value"]) for read in reads}
    for user in {user for read in reads for user in read.users}:
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda x: values.get(x, x))
    for read in reads:
        gm.graph.erase_node(read)
    if reads:
        gm.recompile()
