"""Gives `nn.TransformerEncoder`'s padding the zeros that it has in eager inference.

Eager nests the input, and so skips the padding. torch turns that off for Dynamo, whose graph then
computes those positions like any other.
"""

from collections.abc import Sequence

import torch
from torch import fx, nn

from fxlathe.compression.encoders import skipped_padding

_KEY_PADDING = 1


def zero_padding(gm: fx.GraphModule, roots: Sequence[nn.Module]) -> None:
    """Changes Dynamo's graph of a call of `roots` in place."""
    layers = gm.graph.find_nodes(op="call_function", target=torch._transformer_encoder_layer_fwd)
    layers = [node for node in layers if node.args[-1] == _KEY_PADDING]
    if not layers:
        return
    lasts = {
        str(id(module.layers[-1]))
        for root in roots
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
