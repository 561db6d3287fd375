"""Puts a Hadamard transform in front of linear layers."""

import warnings

from torch import fx

from fxlathe.kernels.hadamard import block_for, group_block, hadamard
from fxlathe.passes.driver import Declined, rewrite, rule
from fxlathe.passes.ffns import ffn_ending_in
from fxlathe.passes.graphs import AnyGraph
from fxlathe.passes.linears import LINEAR_OPS, NOT_A_LAYER, Linear, as_linear
from fxlathe.passes.normalise import normalised
from fxlathe.passes.pieces import CUT, SIGNED, path_to_input, share_prefix, transforms_before
from fxlathe.passes.values import tensor_of


def insert_hadamard(
    gm: AnyGraph, where: str = "ffn", group_size: int | None = None, fold: bool = True
) -> fx.GraphModule:
    """A copy of `gm` with a transform before each FFN's last linear layer, or before `"all"`.

    With `fold`, the weight is rotated too and the model's function stays the same. Without, the
    weight must be rotated already, by the plain transform over its full width or each group.
    """
    copy = normalised(gm, recompile=False)
    if not rotate(copy, where, group_size, fold):
        missing = "FFN" if where == "ffn" else "linear layer"
        warnings.warn(f"insert_hadamard found no {missing}, and rotated nothing.", stacklevel=2)
    copy.recompile()
    return copy


def rotate(
    gm: fx.GraphModule, where: str = "ffn", group_size: int | None = None, fold: bool = True
) -> int:
    """Rotates a normalised graph in place, and counts the layers found. The caller recompiles."""
    if where not in ("ffn", "all"):
        raise ValueError(f"where must be 'ffn' or 'all', not {where!r}.")
    if group_size is not None:
        group_block(0, group_size)
    calls = [node for node in gm.graph.nodes if node.target in LINEAR_OPS]
    if where == "ffn":
        calls = [node for node in calls if (down := as_linear(node)) and ffn_ending_in(down)]
    wanted = set(calls)

    @rule(*LINEAR_OPS, name="insert_hadamard")
    def prefix(node: fx.Node) -> fx.Node | Declined | None:
        if node not in wanted:
            return None
        if (linear := as_linear(node)) is None:
            return NOT_A_LAYER
        return _folded(linear, group_size) if fold else _prerotated(linear, group_size)

    if rewrite(gm, [prefix], recompile=False):
        rewrite(gm, [share_prefix], recompile=False)
    return len(wanted)


def _transform(linear: Linear, x: fx.Node, width: int, block: int, signed: bool) -> fx.Node:
    node = x.graph.call_function(hadamard, (x, block, signed))
    node.meta[CUT] = True
    node.meta.update(width=width, dtype=getattr(tensor_of(linear.weight), "dtype", None))
    node.meta["custom"] = linear.node.meta.get("custom", {}) | {SIGNED: signed}
    return node


def _with_operands(linear: Linear, x: fx.Node, weight: fx.Node) -> fx.Node:
    return x.graph.call_function(linear.node.target, (x, weight, *linear.node.args[2:]))  # type: ignore[arg-type]


def _folded(linear: Linear, group_size: int | None) -> fx.Node | Declined | None:
    if transforms_before(linear.input):
        return None
    if linear.layout is not None:
        return Declined(f"the weight is packed as {linear.layout}: rotate it before packing")
    if not linear.weight.meta["val"].is_floating_point():
        return Declined(f"a weight of {linear.weight.meta['val'].dtype} cannot be rotated")
    # Each piece of a split layer has blocks of its own, so no cut falls inside one.
    width = linear.in_features
    block = group_size if group_size and width % group_size == 0 else block_for(width, group_size)
    if block == 1:
        return Declined("a block of one feature mixes nothing")
    # Signs keep an offset that all features share, as after a ReLU, from gathering in one of them.
    x, weight = (_transform(linear, n, width, block, True) for n in (linear.input, linear.weight))
    return _with_operands(linear, x, weight)


def _prerotated(linear: Linear, group_size: int | None) -> fx.Node | None:
    *prefix, x = path_to_input(linear.input)
    if False in transforms_before(linear.input):
        return None
    if transforms_before(x):
        raise ValueError(
            f"{linear.module or linear.name} has a folded rotation that can no longer be moved. "
            "Call insert_hadamard with fold=False before any other pass."
        )
    width = linear.whole_shape[1]
    if group_size is None and width & (width - 1):
        raise ValueError(
            f"{linear.module or linear.name} has {width} input features, and only a power of two "
            "has a Sylvester transform. Pass the group_size that its weight was rotated with, "
            f"a power of two that divides {width & -width}."
        )
    block = group_block(width, group_size, linear.module or linear.name)
    # The stored weight expects the transform of the whole input, before any cut or other rotation.
    x = _transform(linear, x, width, block, False)
    for step in reversed(prefix):
        x = x.graph.call_function(step.target, (x, *step.args[1:]))  # type: ignore[arg-type]
        x.meta = {key: value for key, value in step.meta.items() if key != "val"} | {CUT: True}
    return _with_operands(linear, x, linear.weight)
