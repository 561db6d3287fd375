"""Opens the fused ops behind `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`.

They become linear layers and `scaled_dot_product_attention`, which other passes can then find.
"""

import operator
from typing import Any

import torch
from torch import fx

from fxlathe.passes.driver import Declined, rule
from fxlathe.passes.values import argument, tensor_of

aten = torch.ops.aten

_KEY_PADDING = 1
_NESTED = Declined("its input is a nested tensor")


class _Layer:
    """Builds the parts of a fused op from its arguments."""

    def __init__(self, op: fx.Node, heads: int) -> None:
        self.op, self.heads, self.width = op, heads, argument(op, "embed_dim")

    def __getitem__(self, name: str) -> Any:
        return argument(self.op, name)

    def call(self, op: Any, *args: Any) -> fx.Node:
        return self.op.graph.call_function(op, args)

    def linear(self, x: fx.Node, weight: str, bias: str) -> fx.Node:
        return self.call(aten.linear.default, x, self[weight], self[bias])

    def projections(self, *inputs: fx.Node) -> list[fx.Node]:
        """Queries, keys and values as [batch, heads, length, width]."""

        def third(x: fx.Node, axis: int, index: int) -> fx.Node:
            start = index * self.width
            return self.call(aten.slice.Tensor, x, axis, start, start + self.width)

        if len(set(inputs)) == 1:
            joined = self.linear(inputs[0], "qkv_weight", "qkv_bias")
            parts = [third(joined, -1, index) for index in range(3)]
        else:
            weights = self["qkv_weight"], self["qkv_bias"]
            parts = [
                self.call(aten.linear.default, x, *(third(w, 0, index) for w in weights))
                for index, x in enumerate(inputs)
            ]
        split = [self.call(aten.unflatten.int, part, -1, [self.heads, -1]) for part in parts]
        return [self.call(aten.transpose.int, part, 1, 2) for part in split]

    def shown(self) -> fx.Node | None:
        """These ops hide a key wherever the mask is not zero, whatever its type."""
        if self["mask"] is None:
            return None
        shown = self.call(aten.logical_not.default, self["mask"])
        if self["mask_type"] == _KEY_PADDING:
            for _ in range(2):
                shown = self.call(aten.unsqueeze.default, shown, -2)
        return shown

    def attention(self, *inputs: fx.Node) -> fx.Node:
        sdpa = aten.scaled_dot_product_attention.default
        context = self.call(sdpa, *self.projections(*inputs), self.shown())
        joined = self.call(aten.flatten.using_ints, self.call(aten.transpose.int, context, 1, 2), 2)
        return self.linear(joined, "proj_weight", "proj_bias")

    def weights(self, *inputs: fx.Node) -> fx.Node:
        q, k, _ = self.projections(*inputs)
        q = self.call(aten.mul.Tensor, q, (self.width // self.heads) ** -0.5)
        scores = self.call(aten.matmul.default, q, self.call(aten.transpose.int, k, 2, 3))
        if (shown := self.shown()) is not None:
            scores = self.call(aten.where.ScalarOther, shown, scores, -torch.inf)
        weights = self.call(aten.softmax.int, scores, -1)
        return self.call(aten.mean.dim, weights, [1]) if self["average_attn_weights"] else weights

    def norm(self, x: fx.Node, index: int) -> fx.Node:
        affine = self[f"norm_weight_{index}"], self[f"norm_bias_{index}"]
        return self.call(aten.layer_norm.default, x, [self.width], *affine, self["eps"])

    def feed_forward(self, x: fx.Node) -> fx.Node:
        activation = aten.gelu.default if self["use_gelu"] else aten.relu.default
        hidden = self.call(activation, self.linear(x, "ffn_weight_1", "ffn_bias_1"))
        return self.linear(hidden, "ffn_weight_2", "ffn_bias_2")


def _is_nested(node: object) -> bool:
    value = tensor_of(node)
    return value is not None and value.is_nested


@rule(aten._transformer_encoder_layer_fwd.default)
def open_encoder_layer(node: fx.Node) -> fx.Node | Declined:
    layer = _Layer(node, argument(node, "num_heads"))
    x: fx.Node = layer["src"]
    if _is_nested(x):
        return _NESTED
    for index, block in enumerate((lambda x: layer.attention(x, x, x), layer.feed_forward), 1):
        if layer["norm_first"]:
            x = layer.call(aten.add.Tensor, x, block(layer.norm(x, index)))
        else:
            x = layer.norm(layer.call(aten.add.Tensor, x, block(x)), index)
    return x


@rule(operator.getitem)
def open_multi_head_attention(node: fx.Node) -> fx.Node | Declined | None:
    """The op has two results, and each is replaced where it is picked."""
    op, index = node.args
    if not isinstance(op, fx.Node) or op.target is not aten._native_multi_head_attention.default:
        return None
    layer = _Layer(op, argument(op, "num_head"))
    inputs = [layer[name] for name in ("query", "key", "value")]
    if any(map(_is_nested, inputs)):
        return _NESTED
    if index == 0:
        return layer.attention(*inputs)
    return layer.weights(*inputs) if layer["need_weights"] else None


RULES = (open_encoder_layer, open_multi_head_attention)
