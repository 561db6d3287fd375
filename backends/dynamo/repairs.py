"""Changes Dynamo's graph in place, where it differs from eager or would defeat the kernels."""

from torch import fx, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar

from fxlathe.compression.encoders import skipped_padding
from fxlathe.kernels.torch_private import PendingFrame, compiled_modules, fused_encoder_layer

_KEY_PADDING = 1  # The kind of mask, which is a fused layer's last argument.


def fix_floats(gm: fx.GraphModule) -> None:
    """Keeps modules' floats constant under `dynamic=True`, unless they have ever changed.

    Dynamo passes each as a tensor, a norm's epsilon too, and no kernel can take in such a norm.
    """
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


def zero_padding(gm: fx.GraphModule) -> None:
    """Gives `nn.TransformerEncoder`'s padding the zeros that it has in eager inference.

    Eager nests the input, and so skips the padding. torch turns that off for Dynamo, whose graph
    then computes those positions like any other.
    """
    layers = gm.graph.find_nodes(op="call_function", target=fused_encoder_layer)
    layers = [node for node in layers if node.args[-1] == _KEY_PADDING]
    if not layers:
        return
    lasts = {
        str(id(module.layers[-1]))
        for root in compiled_modules()
        for module in root.modules()
        if isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor
        if type(module).forward is nn.TransformerEncoder.forward
    }
    for node in layers:
        # Dynamo keys the stack of modules by `id`, and then the number of the call.
        if lasts.isdisjoint(key.partition("@")[0] for key in node.meta.get("nn_module_stack", ())):
            continue
        users = set(node.users)
        with gm.graph.inserting_before(node.next):
            y, padding = fx.Proxy(node), fx.Proxy(node.args[-2])
            padding.tracer = y.tracer
            zeroed = y.masked_fill(skipped_padding(padding), 0).node
        node.replace_all_uses_with(zeroed, users.__contains__)
    gm.recompile()
