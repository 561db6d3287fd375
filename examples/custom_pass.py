"""A pass of your own: factorise the last layer of every FFN into two thin ones.

Like fxlathe's own passes, it never reads a weight. The decomposition is more graph.
"""

import operator

import torch
from torch import fx, nn

import fxlathe
from fxlathe.passes import Declined, apply_rules, find_ffns, find_linears, rule

aten = torch.ops.aten


def factorise_ffns(gm: fx.GraphModule, rank: int) -> fx.GraphModule:
    # `apply_rules` works on a copy of the graph, whose nodes have the same names.
    last_layers = {ffn.down.node.name: ffn.down for ffn in find_ffns(gm)}

    @rule(aten.linear.default)
    def factorise(node: fx.Node) -> fx.Node | Declined | None:
        layer = last_layers.get(node.name)
        if layer is None:
            return None
        rows, cols = layer.out_features, layer.in_features
        if rank * (rows + cols) >= rows * cols:
            return Declined(f"rank {rank} saves nothing on {rows} x {cols}")
        x, weight, bias = node.args
        call = node.graph.call_function
        vectors = call(operator.getitem, (call(aten.linalg_svd.default, (weight, False)), 0))
        left = call(aten.slice.Tensor, (vectors, 1, 0, rank))
        right = call(aten.mm.default, (call(aten.t.default, (left,)), weight))
        return call(aten.linear.default, (call(aten.linear.default, (x, right, None)), left, bias))

    return apply_rules(gm, [factorise])


def ffn(width: int, hidden: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width), nn.LayerNorm(width)
    )


def main() -> None:
    torch.manual_seed(0)
    model, x = nn.Sequential(ffn(64, 256), ffn(64, 16)), torch.randn(8, 64)
    gm = factorise_ffns(fxlathe.trace(model, x), rank=48)
    for layer in find_linears(gm):
        print(f"{layer.name}: {layer.in_features} -> {layer.out_features}")
    record = gm.meta["fxlathe"]
    print(f"rewrites: {dict(record.hits)}", *record.declines, sep="\n")
    print(f"relative error: {(gm(x) - model(x)).norm() / model(x).norm():.2f}")


if __name__ == "__main__":
    main()
